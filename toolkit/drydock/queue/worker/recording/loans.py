"""The transaction on a connection that the worker lends. Round trips are most of its cost, so it saves two.

BEGIN is also the check of a connection that has idled, and a plain completion travels with the COMMIT.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import psycopg
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus

from drydock.db.connect import AsyncConnection, Connection
from drydock.db.drivers.base import Block
from drydock.queue.link import RetryPacer
from drydock.queue.wire import require_status
from drydock.queue.worker.settings import Settings


class LentBlock(Block):
    takes_last_statement = False
    last_statement = ""
    """Sent in one message with the commit. To prevent the commit, it must raise."""
    has_run_last_statement = False


class Demand:
    """Who is waiting for one pool, and what keeps it from growing."""

    def __init__(self) -> None:
        self.waiting: set[Loan] = set()
        self.served: set[Loan] = set()
        self.trouble = RetryPacer("open a connection for job.transaction()", longest_pause=2)


class Loan(AbstractContextManager["Loan"]):
    """One handler's turn. Its generators do no I/O of their own, so that both kinds of connection can run them."""

    def __init__(self, block: LentBlock, demand: Demand, settings: Settings) -> None:
        self._block, self._demand, self._deadline = block, demand, settings.call_timeout
        # After a restart, every connection in the pool is dead.
        self._tries_left = settings.pool_size + 1
        self.has_begun = False
        block.is_outermost = block.takes_last_statement = True
        demand.waiting.add(self)

    @contextmanager
    def of(self, conn: Connection | AsyncConnection) -> Iterator[None]:
        """Swallows the error of a connection that turns out to be dead, so that the next can be tried."""
        conn.deadline, conn.is_lent = self._deadline, True
        try:
            yield
        except psycopg.Error:
            if self.has_begun or not self._tries_left:
                raise
            self._tries_left -= 1
            conn.pgconn.finish()
        finally:
            conn.deadline, conn.is_lent = self._deadline, False

    def begin(self, conn: Connection | AsyncConnection) -> PQGen[None]:
        conn.pgconn.send_query(b"begin")
        require_status((yield from generators.execute(conn.pgconn)), conn.info.encoding, ExecStatus.COMMAND_OK)
        # The handler's own queries may take as long as they like.
        self.has_begun, conn.deadline = True, None
        self._demand.served.add(self)
        self._demand.waiting.discard(self)

    def commit(self, conn: Connection | AsyncConnection) -> PQGen[None]:
        conn.pgconn.send_query(f"{self._block.last_statement}; commit".encode())
        results = yield from generators.execute(conn.pgconn)
        self._block.has_run_last_statement = results[0].status == ExecStatus.TUPLES_OK
        require_status(results, conn.info.encoding, ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)
        self._block.has_committed = True

    def __exit__(self, kind: object, raised: BaseException | None, *_: object) -> bool:
        self._demand.waiting.discard(self)
        self._demand.served.discard(self)
        # As in psycopg's own transaction().
        return isinstance(raised, psycopg.Rollback) and not raised.transaction
