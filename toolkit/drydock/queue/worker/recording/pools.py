"""The connections that `job.transaction()` lends: a pool for `def` handlers and one for `async def`."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any

import psycopg

from drydock.db.connect import AsyncConnection, Connection, connect, connect_async
from drydock.db.drivers.base import AsyncDriver, Driver
from drydock.db.drivers.for_psycopg import AsyncPsycopg, Psycopg
from drydock.db.errors import DrydockError, translated_errors
from drydock.db.settings import FOR_HANDLERS
from drydock.queue.worker.recording.loans import Demand, LentBlock, Loan
from drydock.queue.worker.settings import Settings

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

# The pool may be smaller than the number of handlers, and waiting for a turn should not cost an attempt.
_LONGEST_WAIT = 86400
# Where connections are scarce, one that idles in this pool is missed in the other.
_LONGEST_IDLE = 5
_DEMAND_CHECK = 0.1


class _StoppedError(psycopg.OperationalError):
    """Ends a pool's wait for a connection when the worker stops. The pool would log that as a failure to connect."""


logging.getLogger("psycopg.pool").addFilter(
    lambda record: not any(isinstance(each, _StoppedError) for each in record.args or ())
)


class Pools:
    """Each is opened by its first use. They connect through this class, so that a refusal is acted on and reported."""

    def __init__(self, dsn: str, settings: Settings, make_room: Callable[[DrydockError], None]) -> None:
        self._dsn, self._settings, self._make_room = dsn, settings, make_room
        self.commit_within = max(settings.lease, settings.call_timeout)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._sync: ConnectionPool[Connection] | None = None
        self._async: AsyncConnectionPool[AsyncConnection] | None = None
        self._sync_demand, self._async_demand = Demand(), Demand()

    @property
    def problem(self) -> str:
        """Why handlers are waiting for a connection with none to take turns on, if they are."""
        for demand in (self._sync_demand, self._async_demand):
            if demand.waiting and not demand.served and demand.trouble.problem:
                return demand.trouble.problem
        return ""

    @contextmanager
    def transaction(self, block: LentBlock) -> Iterator[Driver]:
        pool = self._sync or self._open()
        with Loan(block, self._sync_demand, self._settings) as loan:
            while not loan.has_begun:
                with pool.connection() as conn, loan.of(conn):
                    conn.wait(loan.begin(conn))
                    yield Psycopg(conn)
                    with conn.lock:
                        conn.wait(loan.commit(conn))

    @asynccontextmanager
    async def async_transaction(self, block: LentBlock) -> AsyncIterator[AsyncDriver]:
        pool = await self._open_async()
        with Loan(block, self._async_demand, self._settings) as loan:
            while not loan.has_begun:
                async with pool.connection() as conn:
                    with loan.of(conn):
                        await conn.wait(loan.begin(conn))
                        yield AsyncPsycopg(conn)
                        async with conn.lock:
                            await conn.wait(loan.commit(conn))

    def bound_the_rest(self, conn: object) -> None:
        """The handler's own queries may take as long as they like; the outcome and the commit may not."""
        if isinstance(conn, Connection | AsyncConnection) and conn.deadline is None:
            conn.deadline = self._settings.call_timeout

    def close(self) -> None:
        self._closed.set()
        if self._sync:
            self._sync.close(timeout=0.5)

    async def close_async(self) -> None:
        self._closed.set()
        if self._async:
            await self._async.close(timeout=0.5)

    def _open(self) -> "ConnectionPool[Connection]":
        from psycopg_pool import ConnectionPool

        with self._lock:
            self._sync = self._sync or ConnectionPool(open=True, **self._options(self._connect))
            return self._sync

    async def _open_async(self) -> "AsyncConnectionPool[AsyncConnection]":
        if self._async is None:
            from psycopg_pool import AsyncConnectionPool

            self._async = AsyncConnectionPool(open=False, **self._options(self._connect_async))
        if self._async.closed:
            await self._async.open()
        return self._async

    def _connect(self, *_: object, **__: object) -> Connection:
        demand, pause = self._sync_demand, 0.0
        while not self._closed.wait(pause):
            pause = _DEMAND_CHECK
            if not demand.waiting:
                continue
            try:
                conn = connect(self._dsn, purpose="handler", deadline=self._settings.call_timeout, pin=FOR_HANDLERS)
                with translated_errors():
                    conn.execute("")  # A full pooler lets a client in, and then keeps it waiting.
            except DrydockError as refusal:
                pause = self._after_refusal(demand, refusal)
            else:
                demand.trouble.over()
                return conn
        raise _StoppedError

    async def _connect_async(self, *_: object, **__: object) -> AsyncConnection:
        demand, pause = self._async_demand, 0.0
        while not self._closed.is_set():
            await asyncio.sleep(pause)
            pause = _DEMAND_CHECK
            if not demand.waiting:
                continue
            try:
                conn = await connect_async(
                    self._dsn, purpose="handler", deadline=self._settings.call_timeout, pin=FOR_HANDLERS
                )
                with translated_errors():
                    await conn.execute("")
            except DrydockError as refusal:
                pause = await asyncio.to_thread(self._after_refusal, demand, refusal)
            else:
                demand.trouble.over()
                return conn
        raise _StoppedError

    def _after_refusal(self, demand: Demand, refusal: DrydockError) -> float:
        self._make_room(refusal)
        return demand.trouble.pause_after(refusal)

    def _options(self, connect: Callable[..., object]) -> dict[str, Any]:
        return {
            "connection_class": type("Source", (), {"connect": connect}),
            "min_size": 0,
            "max_size": self._settings.pool_size,
            "max_idle": _LONGEST_IDLE,
            "timeout": _LONGEST_WAIT,
            "name": "drydock",
        }
