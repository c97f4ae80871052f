"""Connections that work through a transaction pooler and under any server settings, and never wait for ever."""

import os
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import TupleRow

from drydock.db import adapters, settings
from drydock.db.dsn import HOW_TO_CONNECT, effective_settings
from drydock.db.dsn import resolve_dsn as resolve_dsn
from drydock.db.errors import UnreachableError
from drydock.db.interrupts import InterruptibleThread

DEFAULT_DEADLINE = 30.0
_CANCEL_WITHIN = 0.5
# A failure to connect comes with no SQLSTATE, so its words have to tell.
_ADVICE = {
    "unsupported startup parameter": "A pooler does not pass on PGOPTIONS, or the options, schema or currentSchema of "
    "DRYDOCK_DSN or DATABASE_URL. Leave that part out, and set it on the role "
    "(alter role NAME set search_path = SCHEMA).",
    "root certificate|certificate verify": "Name the file of the authority that signed the server's certificate, with "
    "sslrootcert=FILE in the connection string or with PGSSLROOTCERT.",
    "does not match host name": "Connect by a name that the server's certificate has.",
    "authentication failed|no password supplied|role .* does not exist": "Check the user and password.",
    "database .* does not exist": "Check the database's name, or make it with createdb.",
    "too many|connection slots": "The server has no connection to spare: close some, or raise its limit.",
}


class _Base:
    pins = settings.Pins()
    deadline: float | None = DEFAULT_DEADLINE
    """Seconds that one call may take. Keepalives are not enough: a stuck proxy goes on acknowledging them."""

    is_lent = False
    """A handler has it, inside a transaction that only the worker may end."""

    pgconn: psycopg.pq.abc.PGconn

    def _refuse_if_lent(self, call: str) -> None:
        if self.is_lent:
            raise psycopg.ProgrammingError(
                f"{call}() is forbidden inside job.transaction(). Leave the block to commit, or raise to roll back."
            )

    def _give_up_if_unanswered(self) -> None:
        if self.pgconn.transaction_status == TransactionStatus.ACTIVE:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no answer within {self.deadline:g}s") from None


class Connection(_Base, psycopg.Connection[TupleRow]):
    """Closes itself and raises OperationalError when a call outlasts `deadline`."""

    cancels_late_calls = False
    """Closing is not enough to end a call that waits for a lock: it keeps its session, and the locks that it has."""

    def commit(self) -> None:
        self._refuse_if_lent("commit")
        super().commit()

    def rollback(self) -> None:
        self._refuse_if_lent("rollback")
        super().rollback()

    @contextmanager
    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Iterator[psycopg.Transaction]:
        opening = self.pins.per_transaction if self.pgconn.transaction_status == TransactionStatus.IDLE else None
        with super().transaction(savepoint_name, force_rollback) as transaction:
            if opening:
                self.execute("; ".join(self.pins.statements).encode())
            yield transaction

    @contextmanager
    def users_cursor(self) -> Iterator[psycopg.RawCursor[TupleRow]]:
        """Inside a transaction: for a user's own SQL, which means what it would mean in their own session."""
        theirs = {name: value for name, value in self.pins.configured.items() if name in settings.MEANING}
        if theirs:
            self.execute(settings.local_values(theirs).encode())
        with psycopg.RawCursor(self) as cursor:
            adapters.keep_values_as_they_are(cursor.adapters)
            if theirs.keys() & {"datestyle", "intervalstyle", "timezone", "extra_float_digits"}:
                # A binary answer is the same in every style.
                cursor.format = Format.BINARY
            yield cursor
        self.execute(settings.for_this_transaction([*theirs, *settings.DURABLE]).encode())

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        with thread.waiting_on(self) if isinstance(thread, InterruptibleThread) else nullcontext():
            return self._wait_until_deadline(gen, *args, **kwargs)

    def _wait_until_deadline(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if "timeout" in kwargs or self.deadline is None:
            return super().wait(gen, *args, **kwargs)
        try:
            return super().wait(gen, *args, **kwargs | {"timeout": self.deadline})
        except psycopg.errors._WaitTimeout:
            # With an older libpq, cancelling has no timeout.
            if self.cancels_late_calls and psycopg.capabilities.has_cancel_safe():
                with suppress(psycopg.Error):
                    self.cancel_safe(timeout=_CANCEL_WITHIN)
            self._give_up_if_unanswered()
            raise


class AsyncConnection(_Base, psycopg.AsyncConnection[TupleRow]):
    """Closes itself and raises OperationalError when a call outlasts `deadline`."""

    async def commit(self) -> None:
        self._refuse_if_lent("commit")
        await super().commit()

    async def rollback(self) -> None:
        self._refuse_if_lent("rollback")
        await super().rollback()

    async def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if "timeout" in kwargs or self.deadline is None:
            return await super().wait(gen, *args, **kwargs)
        try:
            return await super().wait(gen, *args, **kwargs | {"timeout": self.deadline})
        except psycopg.errors._WaitTimeout:
            self._give_up_if_unanswered()
            raise


class _PooledCursor(psycopg.Cursor[Any]):
    """Gives our settings to a statement that is a transaction by itself.

    All goes in one message, which costs no round trip, and in which a client cannot freeze while it holds locks.
    """

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        conn = self.connection
        assert isinstance(conn, Connection)
        if conn.pgconn.transaction_status != TransactionStatus.IDLE or not conn.autocommit:
            return super().execute(query, params, **options)
        merging = psycopg.ClientCursor(conn)
        if options.get("binary") or conn.pins.misreads(merging.mogrify(query)):
            with conn.transaction():
                return super().execute(query, params, **options)
        opening = conn.pins.statements
        try:
            super().execute("; ".join([*opening, merging.mogrify(query, params)]).encode())
        except (psycopg.errors.ActiveSqlTransaction, psycopg.errors.InvalidTransactionTermination):
            # VACUUM, CREATE DATABASE and their like must be alone in their message. Nothing has taken effect.
            conn.rollback()
            return super().execute(query, params, **options)
        for _ in opening:
            self.nextset()
        return self


def connection_options(dsn: str, purpose: str) -> dict[str, Any]:
    """Keyword arguments for psycopg's `connect`, also for a pool's `kwargs`."""
    given: dict[str, Any] = conninfo_to_dict(dsn)
    options: dict[str, Any] = {
        "fallback_application_name": given.get("fallback_application_name", f"drydock {purpose}"),
        "connect_timeout": given.get("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT", "10")),
    }
    if "service" in given or "PGSERVICE" in os.environ:
        # psycopg acts on these itself without reading the service file, so it would take them from PG* variables.
        found = effective_settings(dsn)
        options |= {name: found[name] for name in ("connect_timeout", "host", "hostaddr", "port") if name in found}
    # Server-side prepared statements do not survive every transaction pooler.
    return options | {"client_encoding": "utf8", "autocommit": True, "prepare_threshold": None}


def connect(
    dsn: str | None = None,
    *,
    purpose: str = "cli",
    deadline: float | None = DEFAULT_DEADLINE,
    pin: Collection[str] = settings.EVERYTHING,
) -> Connection:
    """An autocommit connection. `purpose` shows in pg_stat_activity, and `pin` names the settings to make ours."""
    resolved = resolve_dsn(dsn)
    with _reaching():
        conn = Connection.connect(resolved, **connection_options(resolved, purpose))
        conn.deadline = deadline
        if pin:
            with closed_on_error(conn):
                _adopt(conn, pin, conn.execute(settings.opening_query(pin, conn.info.backend_pid)).fetchall())
    if conn.pins.per_transaction:
        conn.cursor_factory = _PooledCursor
    return conn


async def connect_async(
    dsn: str | None = None,
    *,
    purpose: str,
    deadline: float | None = DEFAULT_DEADLINE,
    pin: Collection[str] = settings.FOR_CLIENTS,
) -> AsyncConnection:
    """As `connect`, but behind a pooler the caller sends `pins.statements` itself."""
    resolved = resolve_dsn(dsn)
    with _reaching():
        conn = await AsyncConnection.connect(resolved, **connection_options(resolved, purpose))
        conn.deadline = deadline
        if pin:
            with closed_on_error(conn):
                cursor = await conn.execute(settings.opening_query(pin, conn.info.backend_pid))
                _adopt(conn, pin, await cursor.fetchall())
    return conn


@contextmanager
def closed_on_error(conn: Connection | AsyncConnection) -> Iterator[None]:
    """For the work on a new connection before anyone else has it."""
    try:
        yield
    except BaseException:
        conn.pgconn.finish()
        raise


def _adopt(conn: Connection | AsyncConnection, pin: Collection[str], rows: list[TupleRow]) -> None:
    conn.pins = settings.Pins.read(rows)
    adapters.spell_what_is_lacking(conn, reading_only=settings.ENCODING not in pin)
    adapters.read_our_styles(conn.adapters, conn.pins.per_transaction)


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        reason = " ".join(str(error).partition("\n")[0].split()).removeprefix("connection failed: ").rstrip(".")
        fitting = (advice for sign, advice in _ADVICE.items() if re.search(sign, reason))
        advice = next(fitting, "Check that the server is up.")
        raise UnreachableError(f"Cannot connect to the database: {reason}.", f"{advice} {HOW_TO_CONNECT}") from None
