"""`job.transaction()`: the handler's writes and the job's outcome in one commit."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

import psycopg
from psycopg.errors import SerializationFailure
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from drydock.db.adapters import read_text_as_text, spell_what_is_lacking
from drydock.db.errors import InvalidInputError
from drydock.queue.job import COMPLETED, ClaimLostError
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.recording.outcomes import Statement, statement
from drydock.queue.worker.recording.pools import Pools


@contextmanager
def _only_block(job: Claim) -> Iterator[None]:
    """An inner block would complete the job, and the outer one's writes would then be rolled back."""
    if job.recorded_status or job.in_block:
        state = "outcome is already written" if job.recorded_status else "transaction is already open"
        raise InvalidInputError(f"This job's {state}.", "Use job.transaction() once, last.")
    job.in_block, job.transaction_cut_short = True, False
    try:
        yield
    finally:
        job.in_block = False


class JobTransaction:
    """Which kind of block it is shows only once it is entered."""

    def __init__(self, pools: Pools, job: Claim, conn: Any) -> None:
        if conn is None:
            raise InvalidInputError(
                "job.transaction() was given None, so the block's writes would not be in its transaction.",
                "Open the connection first (in Django, call connection.ensure_connection()), or pass nothing to use "
                "the worker's pool.",
            )
        if conn is not ... and not isinstance(conn, psycopg.Connection | psycopg.AsyncConnection):
            raise InvalidInputError(
                f"job.transaction() was given a {type(conn).__module__}.{type(conn).__qualname__}.",
                "Pass the psycopg 3 connection that the block writes on, or nothing to use the worker's pool.",
            )
        given: Any = None if conn is ... else conn
        self._sync, self._async = _transaction(pools, job, given), _async_transaction(pools, job, given)

    def __enter__(self) -> psycopg.Connection[Any]:
        return self._sync.__enter__()

    def __exit__(self, *exc_info: Any) -> bool | None:
        return self._sync.__exit__(*exc_info)

    async def __aenter__(self) -> psycopg.AsyncConnection[Any]:
        return await self._async.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._async.__aexit__(*exc_info)


@contextmanager
def _transaction(pools: Pools, job: Claim, given: psycopg.Connection[Any] | None) -> Iterator[psycopg.Connection[Any]]:
    if isinstance(given, psycopg.AsyncConnection):
        raise InvalidInputError("job.transaction() was given an async connection.", "Use `async with`.")
    with _only_block(job), ExitStack() as stack:
        conn = given or stack.enter_context(pools.connection())
        with _OutcomeWrite(job, conn, pools.commit_within) as write, conn.transaction():
            yield conn
            if not given:
                pools.bound_the_rest(conn)
            with psycopg.Cursor(conn, row_factory=tuple_row) as cursor:
                write.check(cursor.execute(*write.statement(cursor)).fetchall())


@asynccontextmanager
async def _async_transaction(
    pools: Pools, job: Claim, given: psycopg.AsyncConnection[Any] | None
) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
    if isinstance(given, psycopg.Connection):
        raise InvalidInputError("job.transaction() was given a blocking connection.", "Use `with`, not `async with`.")
    async with AsyncExitStack() as stack:
        stack.enter_context(_only_block(job))
        conn = given or await stack.enter_async_context(pools.async_connection())
        with _OutcomeWrite(job, conn, pools.commit_within) as write:
            async with conn.transaction():
                yield conn
                if not given:
                    pools.bound_the_rest(conn)
                async with psycopg.AsyncCursor(conn, row_factory=tuple_row) as cursor:
                    write.check(await (await cursor.execute(*write.statement(cursor))).fetchall())


class _OutcomeWrite(AbstractContextManager["_OutcomeWrite"]):
    """Keeps the job's record of whether its outcome is written."""

    def __init__(self, job: Claim, conn: psycopg.BaseConnection[Any], commit_within: float) -> None:
        self._job, self._conn, self._commit_within = job, conn, commit_within
        # Inside a transaction of the handler's, ours is a savepoint, and the commit is not ours to see.
        self._is_outermost = conn.info.transaction_status == TransactionStatus.IDLE
        self._status: str | None = None

    def statement(self, cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any]) -> Statement:
        """Also fits the cursor for it, since the connection has the handler's settings."""
        read_text_as_text(cursor)
        spell_what_is_lacking(cursor)
        self._job.in_transaction = True
        query, params = statement((self._job.outcome or COMPLETED).action, [self._job])
        if not self._is_outermost:
            return query, params
        # The outcome locks the job, and no sweep takes a locked job. If the commit never comes, the server must end it.
        bounded = f"select o.* from set_config('idle_in_transaction_session_timeout', %s, true), ({query}) o"
        return bounded, (f"{self._commit_within * 1000:.0f}", *params)

    def check(self, rows: list[tuple[Any, ...]]) -> None:
        [(answer, self._status, *retry_delay)] = rows
        self._job.retry_delay = retry_delay[0] if retry_delay else None
        if answer != "applied":
            raise self._lost()

    def _lost(self) -> ClaimLostError:
        self._job.stop_request = "lost"
        return ClaimLostError(f"Job {self._job.id} is no longer this worker's, so its writes were rolled back.")

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if kind:
            clash = error if self._job.in_transaction and isinstance(error, SerializationFailure) else None
            self._job.in_transaction, self._job.retry_delay = False, None
            # Above READ COMMITTED, this is how the job's row is found changed. Other clashes come with a reason code.
            if clash and not self._status and not clash.diag.message_detail:
                raise self._lost() from clash
            self._job.transaction_cut_short = bool(clash) or (
                self._conn.closed and isinstance(error, psycopg.OperationalError)
            )
        elif self._is_outermost:
            self._job.recorded_status = self._status
        elif self._status:
            self._job.outcome = self._job.outcome or COMPLETED
            self._job.joined = self._job.outcome, self._status
