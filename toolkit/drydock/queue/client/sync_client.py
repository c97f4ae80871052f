"""The client for ordinary code."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import psycopg

from drydock.db.connect import Connection, closed_on_error, connect
from drydock.db.drivers import handle_of
from drydock.db.drivers.base import BlockingDriver, Handle, blocking
from drydock.db.drivers.for_psycopg import Psycopg
from drydock.db.settings import FOR_CLIENTS
from drydock.queue.client import exchange
from drydock.queue.client.base import BaseClient, LentConnection
from drydock.queue.client.call import Call, Rows, Statement, T, lock_of


class Client(BaseClient[Connection]):
    """Threads may share it, and it survives a fork. No call is ever repeated for you."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def transaction(self) -> Iterator[psycopg.Connection[Any]]:
        """Lends a pooled connection in a transaction, which commits unless the block raises. Pass it as `conn`."""
        self._require_unbound()
        turns = self._take_turn()
        try:
            with LentConnection() as lent:
                conn = self._pool.take() or self._connect()
                with self._pool.lent(conn), psycopg.Connection.transaction(conn):
                    if conn.pins.user_settings_sql:
                        conn.execute(conn.pins.user_settings_sql)
                    with lent.block(conn):
                        yield conn
        finally:
            turns.release()

    @staticmethod
    def _method(describe: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: "Client", /, *args: Any, **kwargs: Any) -> Any:
            return self._run(describe(self, *args, **kwargs))

        return method

    def _run(self, call: Call[T]) -> T:
        given = self._conn if call.conn is None else call.conn
        try:
            if given is None:
                return call.decode(self._pooled(call.statement))
            if not isinstance(handle := handle_of(given), Handle):
                raise self._refusal_of(given, "AsyncClient")
            driver = blocking(handle.open())
            steps = exchange.on_callers_connection(driver, call, self._checked_databases)
            with lock_of(driver):
                return call.decode(_run_exchange(driver, steps))
        except psycopg.Error as error:
            raise exchange.typed(error) from error

    def _take_turn(self) -> threading.Semaphore:
        turns = self._pool.turns(threading.Semaphore)
        if not turns.acquire(timeout=self._pool.timeout):
            raise self._pool.exhausted()
        return turns

    def _pooled(self, statement: Statement) -> Rows:
        turns = self._take_turn()
        try:
            conn = self._pool.take() or self._connect()
            with self._pool.lent(conn):
                if statement.answer == "text" and not conn.pins.per_transaction:
                    rows: Rows = []
                    while not rows:
                        rows = conn.wait(exchange.fetch_text(conn, statement))
                    return rows
                statement = statement.spelled_for(driver := Psycopg(conn))
                return driver.fetch(statement.text, statement.params, opening=conn.pins.statements)
        finally:
            turns.release()

    def _connect(self) -> Connection:
        conn = connect(self._dsn, purpose="client", deadline=self._deadline, pin=FOR_CLIENTS)
        with closed_on_error(conn):
            _run_exchange(driver := Psycopg(conn), exchange.check_schema(driver))
        return conn


def _run_exchange(driver: BlockingDriver, steps: exchange.Exchange) -> Rows:
    try:
        statement = next(steps)
        while True:
            try:
                rows = driver.fetch(statement.text, statement.params, statement.answer != "none")
            except psycopg.Error as error:
                statement = steps.throw(error)
            else:
                statement = steps.send(rows)
    except StopIteration as end:
        answer: Rows = end.value
        return answer
