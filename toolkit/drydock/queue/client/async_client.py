"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Self

import psycopg

from drydock.db.connect import AsyncConnection, closed_on_error, connect_async
from drydock.db.drivers import handle_of
from drydock.db.drivers.base import AsyncDriver
from drydock.db.drivers.for_psycopg import AsyncPsycopg
from drydock.queue.client import exchange
from drydock.queue.client.base import BaseClient, LentConnection
from drydock.queue.client.call import Call, Rows, Statement, T, async_lock_of


class AsyncClient(BaseClient[AsyncConnection]):
    """`Client`'s methods, awaited. The tasks of one event loop may share it. No call is ever repeated for you."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._pool.close()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
        """Lends a pooled connection in a transaction, which commits unless the block raises. Pass it as `conn`."""
        self._require_unbound()
        turns = await self._take_turn()
        try:
            with LentConnection() as lent:
                conn = self._pool.take() or await self._connect()
                with self._pool.lent(conn):
                    async with conn.transaction():
                        if conn.pins.user_settings_sql:
                            await conn.execute(conn.pins.user_settings_sql)
                        with lent.block(conn):
                            yield conn
        finally:
            turns.release()

    @staticmethod
    def _method(describe: Callable[..., Any]) -> Callable[..., Any]:
        async def method(self: "AsyncClient", /, *args: Any, **kwargs: Any) -> Any:
            return await self._run(describe(self, *args, **kwargs))

        return method

    async def _run(self, call: Call[T]) -> T:
        given = self._conn if call.conn is None else call.conn
        try:
            if given is None:
                return call.decode(await self._pooled(call.statement))
            if not ((found := handle_of(given)) and (handle := found.awaitable())):
                raise self._refusal_of(given, "Client")
            driver = await handle.open()
            steps = exchange.on_callers_connection(driver, call, self._checked_databases)
            async with async_lock_of(driver):
                return call.decode(await _run_exchange(driver, steps))
        except psycopg.Error as error:
            raise exchange.typed(error) from error

    async def _take_turn(self) -> asyncio.Semaphore:
        turns = self._pool.turns(asyncio.Semaphore, asyncio.get_running_loop())
        try:
            async with asyncio.timeout(self._pool.timeout) if turns.locked() else nullcontext():
                await turns.acquire()
        except TimeoutError:
            raise self._pool.exhausted() from None
        return turns

    async def _pooled(self, statement: Statement) -> Rows:
        turns = await self._take_turn()
        try:
            conn = self._pool.take() or await self._connect()
            with self._pool.lent(conn):
                if statement.answer == "text" and not conn.pins.per_transaction:
                    rows: Rows = []
                    while not rows:
                        rows = await conn.wait(exchange.fetch_text(conn, statement))
                    return rows
                statement = statement.spelled_for(driver := AsyncPsycopg(conn))
                return await driver.fetch(statement.text, statement.params, opening=conn.pins.statements)
        finally:
            turns.release()

    async def _connect(self) -> AsyncConnection:
        conn = await connect_async(self._dsn, purpose="client", deadline=self._deadline)
        with closed_on_error(conn):
            await _run_exchange(driver := AsyncPsycopg(conn), exchange.check_schema(driver))
        return conn


async def _run_exchange(driver: AsyncDriver, steps: exchange.Exchange) -> Rows:
    try:
        statement = next(steps)
        while True:
            try:
                rows = await driver.fetch(statement.text, statement.params, statement.answer != "none")
            except psycopg.Error as error:
                statement = steps.throw(error)
            else:
                statement = steps.send(rows)
    except StopIteration as end:
        answer: Rows = end.value
        return answer
