"""When a cron expression falls due. The cursor and the catch-up rule live in SQL."""

import itertools
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from drydock.db.errors import ConfigurationError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_MOST_COUNTED = 100_000

CatchUp = Literal["skip", "latest", "all"]


class Due(NamedTuple):
    instants: list[datetime]
    omitted: int
    """Earlier instants that were due too. Counting stops at 100,000."""
    next_at: datetime | None


class Cron:
    def __init__(self, expression: str, timezone: str) -> None:
        self._expression = _NICKNAMES.get(expression.strip().lower(), expression)
        try:
            self._zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ConfigurationError(f"There is no time zone {timezone!r}.", "Use a name like Europe/Paris.") from None
        try:
            CronSim(self._expression, datetime.now(self._zone))
        except CronSimError as error:
            raise ConfigurationError(
                f"{expression!r} is not a cron expression: {str(error).lower()}.",
                'Give minute, hour, day, month and weekday, as in "30 2 * * mon-fri".',
            ) from None

    def after(self, moment: datetime) -> Iterator[datetime]:
        """Instants in UTC, strictly rising."""
        for local in CronSim(self._expression, moment.astimezone(self._zone)):
            # From within a repeated hour, a fixed time is given at its first occurrence, which has passed.
            if (instant := local.astimezone(UTC)) > moment:
                yield (moment := instant)

    def due(self, cursor: datetime, now: datetime, most: int) -> Due:
        """The last `most` instants after `cursor`, up to and including `now`."""
        start = cursor
        while len(instants := self._between(start, now)) == _MOST_COUNTED:
            # Months of a schedule that ticks every second: close in on the end rather than walk all of it.
            start = max(instants[-most - 1], now - (instants[-1] - instants[0]) / 2)
        omitted = max(len(instants) - most, 0) if start == cursor else _MOST_COUNTED
        return Due(instants[-most:], omitted, next(self.after(max(now, cursor)), None))

    def _between(self, start: datetime, end: datetime) -> list[datetime]:
        return list(itertools.islice(itertools.takewhile(lambda at: at <= end, self.after(start)), _MOST_COUNTED))
