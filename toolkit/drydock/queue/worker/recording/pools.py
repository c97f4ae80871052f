"""The connections that `job.transaction()` lends: a pool for `def` handlers and one for `async def`."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any

import psycopg

from drydock.db.connect import AsyncConnection, Connection, connect, connect_async
from drydock.db.errors import DrydockError, translated_errors
from drydock.db.settings import FOR_HANDLERS
from drydock.queue.link import RetryPacer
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


class _Demand:
    """Who is waiting for one pool, and what keeps it from growing."""

    def __init__(self) -> None:
        self.waiting: set[object] = set()
        self.served: set[object] = set()
        self.trouble = RetryPacer("open a connection for job.transaction()", longest_pause=2)

    @contextmanager
    def turn(self) -> Iterator[Callable[[], None]]:
        """Yields what to call once the connection is in hand."""
        ticket = object()

        def serve() -> None:
            self.served.add(ticket)
            self.waiting.discard(ticket)

        self.waiting.add(ticket)
        try:
            yield serve
        finally:
            self.waiting.discard(ticket)
            self.served.discard(ticket)


class Pools:
    """Each is opened by its first use. They connect through this class, so that a refusal is acted on and reported."""

    def __init__(self, dsn: str, settings: Settings, make_room: Callable[[DrydockError], None]) -> None:
        self._dsn, self._settings, self._make_room = dsn, settings, make_room
        self.commit_within = max(settings.lease, settings.call_timeout)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._sync: ConnectionPool[Connection] | None = None
        self._async: AsyncConnectionPool[AsyncConnection] | None = None
        self._sync_demand, self._async_demand = _Demand(), _Demand()

    @property
    def problem(self) -> str:
        """Why handlers are waiting for a connection with none to take turns on, if they are."""
        for demand in (self._sync_demand, self._async_demand):
            if demand.waiting and not demand.served and demand.trouble.problem:
                return demand.trouble.problem
        return ""

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        from psycopg_pool import ConnectionPool

        with self._lock:
            if self._sync is None:
                self._sync = ConnectionPool(check=self._check, open=True, **self._options(self._connect))
        with self._sync_demand.turn() as serve, self._sync.connection() as conn:
            serve()
            yield conn

    @asynccontextmanager
    async def async_connection(self) -> AsyncIterator[AsyncConnection]:
        from psycopg_pool import AsyncConnectionPool

        if self._async is None:
            self._async = AsyncConnectionPool(check=self._check_async, open=False, **self._options(self._connect_async))
        await self._async.open()
        with self._async_demand.turn() as serve:
            async with self._async.connection() as conn:
                serve()
                yield conn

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

    def _check(self, conn: Connection) -> None:
        conn.deadline = self._settings.call_timeout
        conn.execute("")
        conn.deadline = None

    async def _check_async(self, conn: AsyncConnection) -> None:
        conn.deadline = self._settings.call_timeout
        await conn.execute("")
        conn.deadline = None

    def _connect(self, *_: object, **__: object) -> Connection:
        demand, pause = self._sync_demand, 0.0
        while not self._closed.wait(pause):
            pause = _DEMAND_CHECK
            if not demand.waiting:
                continue
            try:
                conn = connect(self._dsn, purpose="handler", deadline=self._settings.call_timeout, pin=FOR_HANDLERS)
                with translated_errors():
                    self._check(conn)  # A full pooler lets a client in, and then keeps it waiting.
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
                    await self._check_async(conn)
            except DrydockError as refusal:
                pause = await asyncio.to_thread(self._after_refusal, demand, refusal)
            else:
                demand.trouble.over()
                return conn
        raise _StoppedError

    def _after_refusal(self, demand: _Demand, refusal: DrydockError) -> float:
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
