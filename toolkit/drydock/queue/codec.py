"""Payloads, results and exceptions on their way into PostgreSQL.

A value comes back equal to what went in, or is refused here, before it can abort anyone's transaction.
"""

import dataclasses
import gc
import math
import re
from typing import Any

import msgspec

from drydock.db.errors import InvalidInputError, InvalidLimitError
from drydock.db.redaction import redact
from drydock.queue.tracebacks import format_traceback

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 100
MAX_ERROR_CHARACTERS = 8000

# Python refuses to read a longer number.
_LARGE_INT = 10**4000
# One byte is found many times faster than several.
_BACKSLASH = ord("\\")
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_PLAIN_VALUES = "Use dicts, lists, strings, numbers, booleans and None, or a dataclass or msgspec.Struct."

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def encode(value: object, name: str = "payload") -> bytes:
    """UTF-8 JSON. `name` starts the path in a refusal, such as `payload.items[2].note`."""
    try:
        encoded = _encode(value)
        # One round trip in C proves the common case; only a doubtful value is walked in Python.
        plain = len(encoded) > MAX_BYTES or (
            (_BACKSLASH not in encoded or b"\\u0000" not in encoded)
            and (copy := _decode(encoded)) == value
            and (len(encoded) <= 2 * MAX_DEPTH or _is_shallow(copy))
        )
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        plain = False
    if not plain:
        encoded = _encode(_checked(value, (name,), declared=False))
    if len(encoded) > MAX_BYTES:
        raise InvalidLimitError(
            f"{name} is {len(encoded):,} bytes of JSON; the limit is {MAX_BYTES:,}.",
            "Store the data elsewhere and pass a reference to it.",
        )
    return encoded


def _is_shallow(decoded: object) -> bool:
    """The collector lists what a whole level of dicts and lists holds in one call."""
    level = [decoded]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)
        if not level:
            return True
    return False


def check_text(text: str, name: str) -> str:
    """Refuse a string that PostgreSQL cannot store."""
    if found := _UNSTORABLE.search(text):
        what = "a NUL character" if found[0] == "\x00" else f"a lone surrogate ({found[0]!a})"
        raise InvalidInputError(
            f"{name} has {what} at position {found.start()}, which PostgreSQL cannot store.",
            "Remove it, or encode binary data as base64.",
        )
    return text


_Path = tuple[str | int, ...]


def _spell(path: _Path) -> str:
    steps = (f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!a}]" for step in path[1:])
    return f"{path[0]}{''.join(steps)}"[:300]


def _checked(value: Any, path: _Path, declared: bool) -> object:
    """A copy that is safe to encode. Inside a `declared` type, whose reader restores them, tuples may be lists."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return check_text(value, _spell(path)) if _UNSTORABLE.search(value) else str.__str__(value)
    if isinstance(value, int | float):
        return _checked_number(value, path)
    if len(path) > MAX_DEPTH:
        raise InvalidLimitError(f"{_spell(path[:6])}... is nested more than {MAX_DEPTH} deep, or contains itself.")
    if isinstance(value, list) or (declared and isinstance(value, tuple)):
        return [_checked(item, (*path, index), declared) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {_checked_key(key, path): _checked(item, (*path, key), declared) for key, item in value.items()}
    if hasattr(value, "model_dump") and not isinstance(value, type):  # a pydantic model
        return _checked(value.model_dump(mode="json", by_alias=True), path, declared=True)
    if isinstance(value, msgspec.Struct) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        try:
            fields = msgspec.to_builtins(value, str_keys=True)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"{_spell(path)} cannot be written as JSON: {error}.", _PLAIN_VALUES) from None
        return _checked(fields, path, declared=True)
    raise InvalidInputError(
        f"{_spell(path)} is of type {type(value).__name__}, which would not come back from JSON as it is.",
        _PLAIN_VALUES,
    )


def _checked_number(number: int | float, path: _Path) -> object:
    if isinstance(number, int):
        if abs(number) >= _LARGE_INT:
            raise InvalidLimitError(f"{_spell(path)} is a number of more than 4,000 digits.", "Pass it as a string.")
        return int(number)
    if not math.isfinite(number):
        raise InvalidInputError(f"{_spell(path)} is {number}, which JSON cannot hold.", "Use None or a string.")
    return float(number)


def _checked_key(key: object, path: _Path) -> str:
    if not isinstance(key, str):
        raise InvalidInputError(
            f"{_spell(path)} has a key of type {type(key).__name__}; JSON keys are strings.", "Convert it with str()."
        )
    return check_text(key, f"A key of {_spell(path)}") if _UNSTORABLE.search(key) else str.__str__(key)


def storable_text(text: str, most: int = MAX_ERROR_CHARACTERS) -> str:
    """Any text made fit to store: secrets hidden, NUL and lone surrogates spelled out, the middle cut if too long."""
    # Redact before the final cut, which could leave half of a secret; the first cut only bounds the work.
    text = redact(_without_middle(text, most + 100_000))
    return _without_middle(_UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], text), most)


def _without_middle(text: str, most: int) -> str:
    gap = " [...] "
    kept = (most - len(gap)) // 2
    return text if len(text) <= most else f"{text[:kept]}{gap}{text[-kept:]}"


def describe_exception(error: BaseException) -> str:
    """`Type: message`, then the traceback. Never raises, whatever the exception does."""
    name = type(error).__name__
    try:
        message = str(error)
    except BaseException:
        message = "(its __str__ failed)"
    try:
        trace = format_traceback(error) if error.__traceback__ else ""
    except BaseException:
        trace = ""
    headline = storable_text(f"{name}: {message}" if message else name, MAX_ERROR_CHARACTERS // 4)
    return f"{headline}\n{storable_text(trace, MAX_ERROR_CHARACTERS - len(headline) - 1)}".rstrip()
