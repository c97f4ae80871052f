"""`job.transaction()`: the handler's writes and the job's outcome in one commit."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any, Protocol

import psycopg
from psycopg.errors import SerializationFailure

from drydock.db.drivers import KINDS, handle_of
from drydock.db.drivers.base import AsyncDriver, AsyncHandle, Driver, Rows, blocking
from drydock.db.drivers.errors import driver_error
from drydock.db.errors import InvalidInputError, is_connection_loss
from drydock.queue.job import COMPLETED, ClaimLostError
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.recording.loans import LentBlock
from drydock.queue.worker.recording.outcomes import NOT_APPLIED, completion_or_error, for_any_driver


class Lender(Protocol):
    """Where the connection comes from when the handler gives none."""

    commit_within: float

    def transaction(self, block: LentBlock) -> AbstractContextManager[Driver]: ...
    def async_transaction(self, block: LentBlock) -> AbstractAsyncContextManager[AsyncDriver]: ...
    def bound_the_rest(self, conn: object) -> None: ...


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

    def __init__(self, pools: Lender, job: Claim, conn: Any) -> None:
        if conn is None:
            raise InvalidInputError(
                "job.transaction() was given None, so the block's writes would not be in its transaction.",
                "Pass the connection that the block writes on (in Django, django.db.connection itself), or nothing to "
                "use the worker's pool.",
            )
        self._pools, self._job, self._conn = pools, job, conn
        self._handle = None if conn is ... else handle_of(conn)
        if conn is not ... and not self._handle:
            raise InvalidInputError(
                f"job.transaction() was given a {type(conn).__module__}.{type(conn).__qualname__}.",
                f"Pass what the block writes on ({KINDS}), or nothing to use the worker's pool.",
            )

    def __enter__(self) -> Any:
        self._sync = self._block()
        return self._sync.__enter__()

    def __exit__(self, *exc_info: Any) -> bool | None:
        return self._sync.__exit__(*exc_info)

    async def __aenter__(self) -> Any:
        self._async = self._async_block()
        return await self._async.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._async.__aexit__(*exc_info)

    @contextmanager
    def _block(self) -> Iterator[Any]:
        pools, conn, given = self._pools, self._conn, self._handle
        if isinstance(given, AsyncHandle):
            raise InvalidInputError("job.transaction() was given an async connection.", "Use `async with`.")
        begin = given.transaction if given else pools.transaction
        with _only_block(self._job), _OutcomeWrite(self._job, pools.commit_within) as write, begin(write) as opened:
            write.driver = driver = blocking(opened)
            yield conn if given else driver.conn
            given.flush() if given else pools.bound_the_rest(driver.conn)
            if statement := write.statement(driver):
                write.check(driver.fetch(*statement))

    @asynccontextmanager
    async def _async_block(self) -> AsyncIterator[Any]:
        pools, conn, given = self._pools, self._conn, self._handle.awaitable() if self._handle else None
        if self._handle and not given:
            raise InvalidInputError(
                "job.transaction() was given a blocking connection.", "Use `with`, not `async with`."
            )
        begin = given.transaction if given else pools.async_transaction
        with _only_block(self._job), _OutcomeWrite(self._job, pools.commit_within) as write:
            async with begin(write) as driver:
                write.driver = driver
                yield conn if given else driver.conn
                await given.flush() if given else pools.bound_the_rest(driver.conn)
                if statement := write.statement(driver):
                    write.check(await driver.fetch(*statement))


class _OutcomeWrite(LentBlock, AbstractContextManager["_OutcomeWrite"]):
    """Keeps the job's record of whether its outcome is written."""

    driver: Driver | None = None

    def __init__(self, job: Claim, commit_within: float) -> None:
        self._job, self._commit_within = job, commit_within
        self._status: str | None = None

    def statement(self, driver: Driver) -> tuple[str, tuple[object, ...]] | None:
        """None if the outcome goes with the commit."""
        if self._job.was_told and self._job.outcome is None:
            # As after a plain return, the work may be partial.
            raise ClaimLostError(
                f"Job {self._job.id} was told to stop ({self._job.stop_request}), so its writes were rolled back.",
                "If its work is whole, call job.complete() before the block ends.",
            )
        self._job.in_transaction = True
        if self.takes_last_statement and (self._job.outcome or COMPLETED) is COMPLETED:
            self.last_statement = completion_or_error(self._job)
            return None
        return for_any_driver(self._job, self._commit_within if self.is_outermost else None).spelled_for(driver)[:2]

    def check(self, rows: Rows) -> None:
        [row] = rows
        self._status = row["status"]
        self._job.retry_delay = row["retry_delay"] if (self._job.outcome or COMPLETED).action == "fail" else None
        if row["outcome"] != "applied":
            raise self._lost()

    def _lost(self) -> ClaimLostError:
        self._job.stop_request = "lost"
        return ClaimLostError(f"Job {self._job.id} is no longer this worker's, so its writes were rolled back.")

    def __exit__(self, kind: type[BaseException] | None, raised: BaseException | None, *_: object) -> None:
        if self.last_statement and self.has_run_last_statement:
            self._status = "completed"
        if kind and not self.has_committed:
            is_closed = not self.driver or self.driver.closed
            error = driver_error(raised, is_closed)
            clash = error if self._job.in_transaction and isinstance(error, SerializationFailure) else None
            self._job.in_transaction, self._job.retry_delay = False, None
            if self.last_statement and getattr(error, "sqlstate", None) == NOT_APPLIED:
                raise self._lost() from None
            # Above READ COMMITTED, this is how the job's row is found changed. Other clashes come with a reason code.
            if clash and not self._status and not clash.diag.message_detail:
                raise self._lost() from clash
            self._job.transaction_cut_short = bool(clash) or (
                is_closed and isinstance(error, psycopg.OperationalError) and is_connection_loss(error)
            )
        elif self.is_outermost:
            self._job.recorded_status = self._status
        elif self._status:
            self._job.outcome = self._job.outcome or COMPLETED
            self._job.joined = self._job.outcome, self._status
