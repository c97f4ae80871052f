"""Durations as operators type and read them: 250ms, 30s, 1h30m."""

import re
from datetime import timedelta

from drydock.db.errors import InvalidInputError

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,6})?) ?(ms|s|m|h|d) ?")
_LONGEST_SECONDS = 3650 * 86400


def parse_duration(text: str) -> timedelta:
    """A bare number is refused, because its unit would be a guess."""
    spelled = text.strip().lower()
    if spelled == "0":
        return timedelta(0)
    if not spelled or _PART.sub("", spelled):
        raise InvalidInputError(f"{text!r} is not a duration.", "Give a number and a unit: 500ms, 30s, 10m, 1h30m, 2d.")
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _PART.findall(spelled))
    if seconds > _LONGEST_SECONDS:
        raise InvalidInputError(f"{text!r} is too long a duration.", "The limit is 3650d.")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta | float) -> str:
    """Round to the two largest units, in a form that `parse_duration` reads."""
    seconds = max(duration.total_seconds() if isinstance(duration, timedelta) else duration, 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms" if seconds else "0s"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for large, small in (("d", "h"), ("h", "m"), ("m", "s")):
        count, rest = divmod(whole, int(_SECONDS_PER_UNIT[large]))
        if count:
            smaller = rest // int(_SECONDS_PER_UNIT[small])
            return f"{count}{large}{smaller}{small}" if smaller else f"{count}{large}"
    return f"{whole}s"


def spell_duration(duration: timedelta) -> str:
    """Exactly, and as briefly as that allows."""
    short = format_duration(duration)
    return short if parse_duration(short) == duration else f"{duration.total_seconds():f}".rstrip("0").rstrip(".") + "s"
