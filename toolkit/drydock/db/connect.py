"""Connections that work through a transaction pooler and never wait for ever."""

import os
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from drydock.db.errors import ConfigurationError, UnreachableError

DEFAULT_DEADLINE = 30.0
_HOW_TO_CONNECT = "Set --dsn or DRYDOCK_DSN to something like postgresql://user@host:5432/database."


class _Deadline:
    deadline: float | None = DEFAULT_DEADLINE
    """Seconds that one call may take. Keepalives are not enough: a stuck proxy goes on acknowledging them."""

    pgconn: psycopg.pq.abc.PGconn

    def _give_up_if_unanswered(self) -> None:
        if self.pgconn.transaction_status == TransactionStatus.ACTIVE:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no answer within {self.deadline:g}s") from None


class Connection(_Deadline, psycopg.Connection[TupleRow]):
    """Closes itself and raises OperationalError when a call outlasts `deadline`."""

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if "timeout" in kwargs or self.deadline is None:
            return super().wait(gen, *args, **kwargs)
        try:
            return super().wait(gen, *args, **kwargs | {"timeout": self.deadline})
        except psycopg.errors._WaitTimeout:
            self._give_up_if_unanswered()
            raise


class AsyncConnection(_Deadline, psycopg.AsyncConnection[TupleRow]):
    """Closes itself and raises OperationalError when a call outlasts `deadline`."""

    async def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if "timeout" in kwargs or self.deadline is None:
            return await super().wait(gen, *args, **kwargs)
        try:
            return await super().wait(gen, *args, **kwargs | {"timeout": self.deadline})
        except psycopg.errors._WaitTimeout:
            self._give_up_if_unanswered()
            raise


def resolve_dsn(dsn: str | None = None) -> str:
    """The argument, else DRYDOCK_DSN, else DATABASE_URL, else the empty string, which leaves it to libpq."""
    chosen = (dsn or os.environ.get("DRYDOCK_DSN") or os.environ.get("DATABASE_URL") or "").strip()
    try:
        settings = conninfo_to_dict(chosen)
    except (psycopg.ProgrammingError, UnicodeError):
        # libpq's message quotes the part that it could not read, which may be the password.
        raise ConfigurationError("The connection string is malformed.", _HOW_TO_CONNECT) from None
    host, port, database = (str(settings.get(key, "")) for key in ("host", "port", "dbname"))
    # An unescaped @ or / in a password spills its rest into these, and connection errors quote them.
    spilled = "://" in chosen and ("@" in host[1:] or "@" in database)
    if spilled or port.strip("0123456789,"):
        raise ConfigurationError(
            "The connection string is malformed: its host, port or database cannot be right.",
            "In a URL's password, write @ as %40 and / as %2F. " + _HOW_TO_CONNECT,
        )
    return chosen


def connection_options(dsn: str, purpose: str) -> dict[str, Any]:
    """Keyword arguments for psycopg's `connect`, also for a pool's `kwargs`. The connection string overrides them."""
    defaults = {
        "fallback_application_name": f"drydock {purpose}",
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "10"),
        "client_encoding": "utf8",
    }
    given = conninfo_to_dict(dsn)
    # Server-side prepared statements do not survive every transaction pooler.
    return {"autocommit": True, "prepare_threshold": None} | {k: v for k, v in defaults.items() if k not in given}


def connect(dsn: str | None = None, *, purpose: str = "cli", deadline: float | None = DEFAULT_DEADLINE) -> Connection:
    """An autocommit connection. `purpose` shows in pg_stat_activity."""
    resolved = resolve_dsn(dsn)
    try:
        conn = Connection.connect(resolved, **connection_options(resolved, purpose))
    except psycopg.Error as error:
        raise unreachable(error) from None
    conn.deadline = deadline
    return conn


async def connect_async(
    dsn: str | None = None, *, purpose: str, deadline: float | None = DEFAULT_DEADLINE
) -> AsyncConnection:
    resolved = resolve_dsn(dsn)
    try:
        conn = await AsyncConnection.connect(resolved, **connection_options(resolved, purpose))
    except psycopg.Error as error:
        raise unreachable(error) from None
    conn.deadline = deadline
    return conn


def unreachable(error: psycopg.Error) -> UnreachableError:
    reason = " ".join(str(error).partition("\n")[0].split()).removeprefix("connection failed: ").rstrip(".")
    return UnreachableError(
        f"Cannot connect to the database: {reason}.", "Check that the server is up. " + _HOW_TO_CONNECT
    )
