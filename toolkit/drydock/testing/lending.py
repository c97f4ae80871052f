"""What `job.transaction()` lends in a test: the test's own session, as the kind of connection that a worker lends."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import psycopg
from psycopg.pq.abc import PGconn

from drydock.db.drivers.base import AsyncDriver, Block, Driver
from drydock.db.drivers.for_psycopg import AsyncPsycopg, Psycopg
from drydock.db.errors import InvalidInputError


class _Twin(psycopg.Connection[Any]):
    def __del__(self, *_: object) -> None:
        """The session is the test's to close."""


class _AsyncTwin(psycopg.AsyncConnection[Any]):
    def __del__(self, *_: object) -> None:
        """The session is the test's to close."""


class SharedSession:
    # A debugger may stop there for as long as it likes.
    commit_within = 0.0

    def __init__(self, driver: Driver) -> None:
        self._conn = driver.conn

    def transaction(self, block: Block) -> AbstractContextManager[Driver]:
        twin = _Twin(self._session())
        # The names of prepared statements would clash with those of the test's connection.
        twin.prepare_threshold = None
        return Psycopg(twin).transaction(block)

    def async_transaction(self, block: Block) -> AbstractAsyncContextManager[AsyncDriver]:
        twin = _AsyncTwin(self._session())
        twin.prepare_threshold = None
        return AsyncPsycopg(twin).transaction(block)

    def bound_the_rest(self, conn: object) -> None:
        pass

    def _session(self) -> PGconn:
        if not isinstance(self._conn, psycopg.BaseConnection):
            raise InvalidInputError(
                "job.transaction() lends a psycopg 3 connection, but this test's connection has another driver.",
                "Test this handler on a psycopg 3 connection, or have it pass its own to job.transaction().",
            )
        return self._conn.pgconn
