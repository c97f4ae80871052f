"""The connections that a client keeps between calls.

psycopg's pool connects in the background, so that a wrong password or a server that is down shows only as a timeout,
and its threads do not survive a fork. Here the caller connects, and gets the real error at once.
"""

import os
import select
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from psycopg.errors import ReadOnlySqlTransaction
from psycopg.pq import TransactionStatus

from drydock.db.connect import AsyncConnection, Connection
from drydock.db.errors import ConfigurationError, PoolError
from drydock.durations import format_duration

C = TypeVar("C", Connection, AsyncConnection)

# A firewall may have forgotten an older one without telling either end.
_LONGEST_IDLE_SECONDS = 60


class Pool(Generic[C]):
    """Does no I/O that could block. The client bounds how many connections are out, and opens new ones."""

    def __init__(self, size: int, timeout: float) -> None:
        if not isinstance(size, int) or size < 1:
            raise ConfigurationError(f"pool_size is {size!r}.", "Give a whole number of 1 or more.")
        self.size, self.timeout = size, timeout
        self._idle: deque[tuple[C, float, int]] = deque()
        self._inherited: list[C] = []
        self._closed = False

    def take(self) -> C | None:
        """A connection that is still good, if there is one."""
        if self._closed:
            raise PoolError("The client is closed.", "Make a new one, or use it inside its `with` block.")
        while found := self._pop():
            conn, since = found
            if time.monotonic() - since < _LONGEST_IDLE_SECONDS and not _has_said_goodbye(conn):
                return conn
            conn.pgconn.finish()
        return None

    @contextmanager
    def lent(self, conn: C) -> Iterator[None]:
        """Keeps the connection afterwards, unless the call has left it unfit."""
        try:
            yield
        except ReadOnlySqlTransaction:
            # After a failover, the same address may lead a new connection to the new primary.
            conn.pgconn.finish()
            raise
        finally:
            if conn.pgconn.transaction_status == TransactionStatus.IDLE:
                self._idle.append((conn, time.monotonic(), os.getpid()))
            else:
                conn.pgconn.finish()
            if self._closed:
                self.close()

    def close(self) -> None:
        """Connections in use are closed when they come back."""
        self._closed = True
        while found := self._pop():
            found[0].pgconn.finish()

    def exhausted(self) -> PoolError:
        return PoolError(
            f"No connection was free within {format_duration(self.timeout)}; the pool has {self.size}.",
            "Nothing was sent. Raise pool_size or pool_timeout, or look for slow calls in pg_stat_activity.",
        )

    def _pop(self) -> tuple[C, float] | None:
        while True:
            try:
                conn, since, pid = self._idle.pop()
            except IndexError:
                return None
            if pid == os.getpid():
                return conn, since
            # After a fork it is still the parent's, so it may be neither used nor closed.
            self._inherited.append(conn)


def _has_said_goodbye(conn: Connection | AsyncConnection) -> bool:
    """An idle connection has something to read only when the server has ended it. Looking costs no round trip."""
    poller = select.poll()
    poller.register(conn.pgconn.socket, select.POLLIN)
    return bool(poller.poll(0))
