"""Gives a type to text from a file or the command line."""

import math
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NewType

from drydock.db.errors import InvalidInputError
from drydock.durations import parse_duration, spell_duration

Names = NewType("Names", tuple[str, ...])
"""One name or several: a list, or text with commas."""

NO_NAMES = Names(())
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
VARIABLE_REFERENCE = re.compile(rf"\$({VARIABLE_NAME.pattern})|\$\{{({VARIABLE_NAME.pattern})\}}")

_OF_THE_RUN = re.compile(r"DRYDOCK_(DSN|RUN|STEP|ATTEMPT|DATABASES?|VALUE_\d+)")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
MAX_TEXT = 32_000


class CommandText(str):
    """The value of a `command` parameter: the only text that a shell may read as code."""


def check_variable(name: str) -> None:
    """Of a key of `env`, in a step or in drydock.yaml."""
    if not VARIABLE_NAME.fullmatch(name):
        # The key is not shown: NAME=secret is a likely mistake.
        raise InvalidInputError("A key of env is no variable's name.", "Write NAME: value, with letters, digits and _.")
    if _OF_THE_RUN.fullmatch(name):
        raise InvalidInputError(f"Commands get {name} from the run itself.", "Leave it out.")


def as_text(value: object) -> str:
    """How a value reads inside other text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, timedelta):
        return spell_duration(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value))
    return "" if value is None else str(value)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def to_text(value: object) -> str:
    if isinstance(value, dict):
        raise InvalidInputError("A mapping stands where text belongs.", "Put quotes around text that holds a colon.")
    text = as_text(value)
    if _UNSTORABLE.search(text):
        raise InvalidInputError("The text holds a NUL or bytes that are not UTF-8.", "Remove them.")
    if len(text) > MAX_TEXT:
        raise InvalidInputError(f"The text is longer than {MAX_TEXT:,} characters.", "Shorten it.")
    return text


def to_boolean(value: object) -> bool:
    if (boolean := _BOOLEANS.get(as_text(value).strip().lower())) is None:
        raise InvalidInputError(f"{as_text(value)!r} is neither true nor false.", "Write true or false.")
    return boolean


def to_integer(value: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", as_text(value).strip()):
        raise InvalidInputError(f"{as_text(value)!r} is not a whole number.", "Write digits only, such as 500.")
    return int(as_text(value))


def to_number(value: object) -> float:
    """Also reads a percentage: 5% is 0.05."""
    text = as_text(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InvalidInputError(f"{text!r} is not a number.", "Write it like 0.05 or 5%.")
    return number


def to_duration(value: object) -> timedelta:
    return value if isinstance(value, timedelta) else parse_duration(as_text(value))


def to_name(value: object) -> str:
    name = to_text(value).strip()
    if not name or not name.isprintable() or len(name) > 200:
        raise InvalidInputError(f"{name[:200]!r} is not a name.", "A name has 1 to 200 printable characters.")
    return name


def to_names(value: object) -> Names:
    items = value if isinstance(value, list | tuple) else to_text(value).split(",")
    flat = [name for item in items for name in (item if isinstance(item, list | tuple) else [item])]
    return Names(tuple(dict.fromkeys(map(to_name, flat))))


def to_choice(value: object, choices: Sequence[str]) -> str:
    for choice in sorted(choices, key=lambda choice: choice != value):
        if choice.lower() == as_text(value).strip().lower():
            return choice
    raise InvalidInputError(f"{as_text(value)!r} is not allowed here.", f"Choose one of: {', '.join(choices)}.")
