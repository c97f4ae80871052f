"""The statements that one call sends, as generators that do no I/O, so that both clients share them."""

import itertools
from collections.abc import Generator, Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

import psycopg
from psycopg import errors, generators
from psycopg.abc import PQGen
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from drydock.db.connect import AsyncConnection, Connection
from drydock.db.drivers.base import Driver
from drydock.db.errors import (
    DrydockError,
    IncompatibleSchemaError,
    InvalidInputError,
    InvalidWorkerNameError,
    translate,
)
from drydock.db.schema import QUEUE, Installed
from drydock.queue.client.call import Call, Rows, Statement, T
from drydock.queue.wire import as_bytes, first_row, send_as_text

Exchange = Generator[Statement, Rows, Rows]
"""Yields statements, and is sent their rows or thrown their errors."""

_MOST_REMEMBERED = 10_000
_VERSION = Statement("select version, oldest_client from drydock.schema_version")
_prepared: WeakKeyDictionary[object, dict[str, bytes | None]] = WeakKeyDictionary()
_numbers = itertools.count()


def check_schema(driver: Driver) -> Exchange:
    try:
        rows = yield from _sparing_the_transaction(driver, _VERSION)
    except (errors.UndefinedTable, errors.InvalidSchemaName):
        rows = []
    QUEUE.check(Installed(**rows[0]) if rows else None)
    return rows


def on_callers_connection(driver: Driver, call: Call[T], checked: set[object]) -> Exchange:
    """Never commits, and leaves the caller's transaction usable when the call is refused."""
    statement = call.statement.spelled_for(driver)
    if codec := driver.narrow_codec:
        _require_sendable(statement.params, codec)
    if (database := driver.database) not in checked:
        yield from check_schema(driver)
        if len(checked) >= _MOST_REMEMBERED:
            checked.clear()
        checked.add(database)
    if call.payload_bytes is not None and _is_stored_as_sent(driver, statement):
        # Spares the common case a savepoint: more than 64 of those in one transaction slow the whole server.
        text, params = statement.text, statement.params
        fits = f"(select max_payload_bytes from drydock.settings) >= ${len(params) + 1}"
        if rows := (yield Statement(f"{text} where {fits}", (*params, str(call.payload_bytes)))):
            return rows
    return (yield from _sparing_the_transaction(driver, statement))


def _is_stored_as_sent(driver: Driver, statement: Statement) -> bool:
    """Another encoding may lack a character, or count it as several."""
    return driver.setting("server_encoding") == "UTF8" or all(str(param).isascii() for param in statement.params)


def _require_sendable(params: Iterable[object], encoding: str) -> None:
    try:
        for text in (each for param in params for each in (param if isinstance(param, list) else [param])):
            str(text).encode(encoding)
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"The connection's encoding, {encoding}, has no {error.object[error.start]!a}.",
            "Nothing was sent. Leave the character out or, if the database has it, connect with client_encoding=utf8.",
        ) from None


def _sparing_the_transaction(driver: Driver, statement: Statement) -> Exchange:
    if driver.autocommits:
        try:
            return (yield statement)
        except errors.InvalidTransactionState:
            # The connection's default level does not suit the call, and no transaction of the caller's is open.
            return (yield from _between("begin isolation level read committed", statement, "commit", "rollback"))
    # Not conn.transaction(), which would commit if the caller's transaction has not sent anything yet.
    release = "release savepoint drydock"
    return (yield from _between("savepoint drydock", statement, release, "rollback to savepoint drydock", release))


def _between(begin: str, statement: Statement, end: str, *on_error: str) -> Exchange:
    yield Statement(begin, answer="none")
    try:
        rows = yield statement
    except psycopg.Error:
        with suppress(psycopg.Error):
            for text in on_error:
                yield Statement(text, answer="none")
        raise
    yield Statement(end, answer="none")
    return rows


def fetch_text(conn: Connection | AsyncConnection, statement: Statement) -> PQGen[Rows]:
    """For `conn.wait`. On a session of our own the statement is prepared, which saves a fifth of an enqueue.

    No rows mean that it has not run yet, so call again. psycopg runs a generator to its end after a cancellation, and
    would let a second message through.
    """
    pgconn, text, names = conn.pgconn, statement.text, _prepared.setdefault(conn, {})
    results: list[PGresult]
    if name := names.get(text):
        pgconn.send_query_prepared(name, as_bytes(statement.params))
        results = yield from generators.execute(pgconn)
        if results[0].error_field(DiagnosticField.SQLSTATE) == b"26000":
            # Someone who was lent the connection has deallocated it. One plain try comes before the next preparation.
            names[text] = None
            return []
    elif conn.pins.is_own_session and text not in names:
        pgconn.send_prepare(name := b"drydock_%d" % next(_numbers), text.encode())
        results = yield from generators.execute(pgconn)
        if results[0].status == ExecStatus.COMMAND_OK:
            names[text] = name
            return []
    else:
        names.pop(text, None)
        results = yield from send_as_text(conn, text, statement.params)
    return [{"text": first_row(results)[0]}]


def typed(error: psycopg.Error) -> DrydockError:
    translated = translate(error)
    if isinstance(translated, InvalidInputError):
        if translated.message.endswith("is not a valid worker name."):
            return InvalidWorkerNameError(translated.message, translated.remedy)
    elif isinstance(error, psycopg.DataError):
        return InvalidInputError(translated.message, translated.remedy)
    elif isinstance(error, errors.InvalidSchemaName | errors.UndefinedTable | errors.UndefinedFunction):
        return IncompatibleSchemaError(translated.message, "Run: drydock install --repair")
    elif isinstance(error, errors.InsufficientPrivilege):
        translated.remedy = "As the schema's owner, run: drydock grant producer|worker|operator ROLE"
    return translated
