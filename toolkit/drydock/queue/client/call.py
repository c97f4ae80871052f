"""An operation is described once, as a statement with its parameters and its decoder. The two clients only run it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, NamedTuple, ParamSpec, TypeVar, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec

from drydock.db.adapters import WIDE_ENCODINGS, Spelling
from drydock.db.drivers.base import Driver
from drydock.db.errors import DecodingError
from drydock.queue import codec
from drydock.queue.client.arguments import checked
from drydock.queue.job import Duration, aware, to_seconds

if TYPE_CHECKING:
    from drydock.queue.client import AsyncClient, Client

P = ParamSpec("P")
T = TypeVar("T")
Rows = list[dict[str, Any]]
AnyConnection = object
"""Whatever `drydock.db.drivers` knows. Naming the types would mean importing their libraries."""

_ARRAYS_WITH_GAPS = {"revisions": "integer[]", "results": "json[]"}
_SPELLED = frozenset({"error", "error_contains", "reason", "result", "results"})
"""What a worker stores in any encoding. A payload or a name is stored as given, or refused."""

# Calls on a caller's connection take turns: rolling back a refused one would take along any sent meanwhile.
_locks: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
_async_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


def lock_of(driver: Driver) -> Any:
    return _locks.get(driver.conn) or _locks.setdefault(driver.conn, threading.RLock())


def async_lock_of(driver: Driver) -> asyncio.Lock:
    """It lasts while it is in use, since asyncpg's pooled connections cannot be weak keys."""
    return _async_locks.setdefault(id(driver.conn), asyncio.Lock())


class Statement(NamedTuple):
    text: str
    params: tuple[object, ...] = ()
    answer: Literal["rows", "text", "none"] = "rows"
    """One text is read without a cursor, which would cost a third of a single enqueue's time in this process."""
    names: tuple[str, ...] = ()

    def spelled_for(self, driver: Driver) -> "Statement":
        if _SPELLED.isdisjoint(self.names) or (encoding := driver.setting("server_encoding")) in WIDE_ENCODINGS:
            return self
        spelling, named = Spelling(encoding), zip(self.names, self.params, strict=True)
        return self._replace(params=tuple(_spell(spelling, each) if name in _SPELLED else each for name, each in named))


def _spell(spelling: Spelling, param: object) -> object:
    if isinstance(param, list):
        return [_spell(spelling, item) for item in param]
    return spelling.spell(param) if isinstance(param, str) else param


class Call(msgspec.Struct, Generic[T]):
    statement: Statement
    decode: Callable[[Rows], T]
    conn: AnyConnection | None = None
    payload_bytes: int | None = None
    """Set when the payload's size is all that SQL could still refuse."""


class Operation(Generic[P, T]):
    """Marks a method that returns a Call. `Client` gets it as a function, and `AsyncClient` as a coroutine function."""

    def __init__(self, describe: Callable[Concatenate[Any, P], Call[T]]) -> None:
        self.describe = checked(describe)

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: "Client", owner: type) -> Callable[P, T]: ...
        @overload
        def __get__(self, client: "AsyncClient", owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
        @overload
        def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...
        def __get__(self, client: object, owner: type) -> Any: ...


class SelfCheckingOperation(Operation[P, T]):
    """For one that checks its own arguments, more closely and more quickly than its annotations could."""

    def __init__(self, describe: Callable[Concatenate[Any, P], Call[T]]) -> None:
        self.describe = describe


def invoke(function: str, /, *, select: str = "*", **arguments: object) -> Statement:
    """Call a function of the schema by named arguments, whose types PostgreSQL then infers."""
    named = []
    for place, (name, given) in enumerate(list(arguments.items()), start=1):
        if name in _ARRAYS_WITH_GAPS and isinstance(given, list):
            # A caller's connection may have array_nulls off, and would then read a null as the word NULL.
            arguments[name] = ["" if item is None else item for item in given]
            with_nulls = f"pg_catalog.array_replace(${place}::text[], '', null)::{_ARRAYS_WITH_GAPS[name]}"
            named.append(f'"{name}" => {with_nulls}')
        else:
            named.append(f'"{name}" => ${place}')
    return query(f"select {select} from drydock.{function}({', '.join(named)})", **arguments)


def query(text: str, /, **params: object) -> Statement:
    """`params` are $1, $2 and so on. Their names are for refusals, and say which are spelled."""
    return Statement(text, tuple(as_text(value, name) for name, value in params.items()), names=tuple(params))


def as_text(value: object, name: str) -> object:
    """Text has no type on the wire, and is spared whatever adapters the caller's connection has."""
    if value is None:
        return None
    if isinstance(value, list):
        return [as_text(item, name) for item in value]
    if isinstance(value, datetime):
        return aware(value, name).isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f} seconds"
    return codec.check_text(value if isinstance(value, str) else str(value), name)


def interval(duration: Duration | None, name: str) -> timedelta | None:
    return None if duration is None else timedelta(seconds=to_seconds(duration, name))


def names(given: str | Iterable[str] | None) -> list[str] | None:
    """One name or several. A string is never taken for its letters."""
    return None if given is None else [given] if isinstance(given, str) else list(given)


def shaped(found: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(found, shape)
    except msgspec.ValidationError as error:
        raise DecodingError(f"The database's answer has an unexpected shape: {error}.", "Run: drydock verify") from None


def decoded(text: str | None, what: str) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DecodingError(f"{what} cannot be read: {error}.") from None


def value(rows: Rows) -> Any:
    """The only column of the only row."""
    return next(iter(rows[0].values()))


def column(rows: Rows) -> list[Any]:
    """The only column of every row."""
    return [next(iter(row.values())) for row in rows]


def nothing(rows: Rows) -> None:
    return None


def one(shape: type[T]) -> Callable[[Rows], T]:
    return lambda rows: shaped(rows[0], shape)


def maybe(shape: type[T]) -> Callable[[Rows], T | None]:
    return lambda rows: shaped(rows[0], shape) if rows else None


def each(shape: type[T]) -> Callable[[Rows], list[T]]:
    return lambda rows: [shaped(row, shape) for row in rows]
