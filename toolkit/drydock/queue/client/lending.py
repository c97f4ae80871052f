"""Lending a pooled connection for a caller's transaction: the checks that both clients make around the block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import psycopg
from psycopg.pq import TransactionStatus

from drydock.db.errors import DriverError
from drydock.queue.client import exchange
from drydock.queue.client.call import AnyConnection


class LentConnection:
    """Errors of beginning and committing become Drydock's. Those of the caller's own block stay as they are."""

    def __init__(self) -> None:
        self._callers_error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, psycopg.Error) and error is not self._callers_error:
            raise exchange.typed(error) from error

    @contextmanager
    def block(self, conn: AnyConnection) -> Iterator[None]:
        factories = {"row_factory": conn.row_factory, "cursor_factory": conn.cursor_factory}
        try:
            yield
        except BaseException as error:
            self._callers_error = error
            raise
        finally:
            for name, factory in factories.items():
                setattr(conn, name, factory)
        # COMMIT would roll back, and say nothing.
        if conn.pgconn.transaction_status not in (TransactionStatus.INTRANS, TransactionStatus.IDLE):
            raise DriverError(
                "A statement in the block failed or lost the connection, so nothing was committed.",
                "Let its error leave the block, or put the statement in a conn.transaction() of its own.",
            )
