"""A job as its worker holds it, from the claim until its outcome is in the database."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from drydock.queue.job import Extra, Job, Outcome, StopReason, Transaction
from drydock.queue.wire import int_array
from drydock.queue.worker.running.deputy_program import STARTED_AT

GIVEN_BACK = Outcome("give_back")
INTERRUPTED = Outcome("interrupt")
UNCOMMITTED = Outcome(
    "fail",
    "job.transaction(conn) joined a transaction that was rolled back or never committed, so its writes are gone. "
    "Commit it before the handler returns.",
)
_MOST_REFUNDS = 10


@dataclass(frozen=True, slots=True)
class Batch:
    """What the jobs of one claim call share."""

    token: int
    claimed_at: float
    """By the monotonic clock, like every time in the worker."""
    epoch: int
    """The runner's epoch when the call was made. A job from an earlier epoch may be from before a fence."""
    beat_now: Callable[[], None]
    open_transaction: Callable[["Claim", Any], Transaction]
    payload_bytes: float = 0
    """The mean size."""


class Claim(Job[Any], kw_only=True):
    """`payload` is text until the handler is about to start."""

    batch: Batch
    task: Any = None
    started_at: float = 0.0
    """Zero until the handler starts, and moved on by `touch`."""
    began_at: float = 0.0
    ended_at: float = 0.0
    retry_delay: float | None = None
    """These three are for hooks. Unlike `started_at`, `began_at` stays put."""
    stop_by: float = 0.0
    """When a handler that has timed out is given up on."""
    timer: Any = None
    """Its place in the memory that the deputy reads, while a handler with a timeout runs."""
    stop_request: StopReason | None = None
    was_told: bool = False
    """The handler knows that it should stop, so a plain return no longer means that its work is done."""
    in_block: bool = False
    """The handler is inside `with job.transaction()`."""
    in_transaction: bool = False
    """The outcome has been written in the handler's transaction, so the claim may rightly be gone."""
    transaction_cut_short: bool = False
    """Its last transaction lost its connection, or clashed with another as it was ending."""
    joined: Any = None
    """The outcome and status that were written in a transaction whose commit is the handler's business."""
    recorded_status: str | None = None
    """The job's status once that transaction is known to have committed."""

    @property
    def stop_reason(self) -> StopReason | None:
        if reason := self.stop_request:
            self.was_told = True
        return reason

    @property
    def may_be_refunded(self) -> bool:
        """A failure that looks like bad luck is refunded, but not for ever: the job may be what brings it on."""
        return not self.extra or self.extra.interruptions < _MOST_REFUNDS

    def touch(self) -> None:
        self.started_at = time.monotonic()
        if timer := self.timer:
            timer[STARTED_AT] = self.started_at
        self.batch.beat_now()

    def transaction(self, conn: object = ...) -> Any:
        return self.batch.open_transaction(self, conn)


_Columns = tuple[list[int], list[str], list[str], list[int], list[int], list[int], list[Extra | None]]
_decode_columns = msgspec.json.Decoder(_Columns).decode


def unpack_claims(columns: str, payloads: list[str], batch: Batch) -> list[Claim]:
    """From the answer of drydock.claim_packed."""
    return [
        Claim(
            id=id, kind=kind, queue=queue, attempt=attempt, max_attempts=max_attempts, claim_number=claim_number,
            extra=extra, payload=payload, batch=batch,
        )
        for id, kind, queue, attempt, max_attempts, claim_number, extra, payload
        in zip(*_decode_columns(columns), payloads, strict=True)
    ]  # fmt: skip


def ids_and_tokens(jobs: list[Claim]) -> tuple[str, str]:
    return int_array([job.id for job in jobs]), int_array([job.batch.token for job in jobs])
