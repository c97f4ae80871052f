"""The worker's side of the protocol, for programs that run jobs without `drydock worker`."""

import os
import socket
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import msgspec

from drydock.queue import codec
from drydock.queue.client.call import (
    AnyConnection,
    Call,
    Operation,
    Rows,
    decoded,
    interval,
    invoke,
    names,
    nothing,
    one,
    shaped,
    value,
)
from drydock.queue.client.operations.jobs import Status
from drydock.queue.job import Duration, aware, stored_reason

WorkerState = Literal["active", "fenced", "deprecated", "retired", "stopped", "unknown"]
ClaimOutcome = Literal["applied", "superseded", "not_found"]


class Registration(msgspec.Struct, frozen=True):
    id: UUID
    state: WorkerState


class ClaimedJob(msgspec.Struct, frozen=True):
    id: int
    token: int
    kind: str
    queue: str
    payload_json: str = msgspec.field(name="payload")
    attempt: int
    max_attempts: int
    claim_number: int
    tags: tuple[str, ...] = ()
    group_key: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    workflow_run: str | None = None
    stage: str | None = None
    parent_id: int | None = None
    children: int = 0
    shard_id: int | None = None
    crashes: int = 0
    postponements: int = 0

    @property
    def payload(self) -> Any:
        """Decoded on request, so that one unreadable payload does not cost the whole claim."""
        return decoded(self.payload_json, f"The payload of job {self.id}")


class Claim(msgspec.Struct, frozen=True):
    state: WorkerState
    jobs: list[ClaimedJob]
    cursor: str | None
    """Pass it to the next claim."""
    wait: float | None
    """Seconds until more work is due, if that is known."""


class Heartbeat(msgspec.Struct, frozen=True):
    state: WorkerState
    answers: list[Literal["held", "cancel", "lost"]]


class Ended(msgspec.Struct, frozen=True):
    outcome: ClaimOutcome
    status: Status | None = None
    """The job's new status, if the outcome was applied."""


Held = ClaimedJob | tuple[Annotated[int, "id"], Annotated[int, "token"]]
"""A claimed job, or its id and token."""


def claimed_job(fields: dict[str, Any], token: int) -> ClaimedJob:
    return shaped({**fields, **(fields["extra"] or {}), "token": token}, ClaimedJob)


def _held(job: Held) -> dict[str, Any]:
    id, token = job if isinstance(job, tuple) else (job.id, job.token)
    return {"id": id, "token": token}


def _all_held(jobs: Iterable[Held]) -> dict[str, Any]:
    claims = [_held(job) for job in jobs]
    return {"ids": [claim["id"] for claim in claims], "tokens": [claim["token"] for claim in claims]}


def _result(result: object, name: str) -> str | None:
    return None if result is None else codec.encode(result, name).decode()


def _put_off(by_delay: str, by_time: str, job: Held, delay: Duration | datetime, reason: str | None) -> Call[Ended]:
    arguments: dict[str, Any] = _held(job) | {"reason": stored_reason(reason)}
    if isinstance(delay, datetime):
        return Call(invoke(by_time, **arguments, run_at=aware(delay, "delay")), one(Ended))
    return Call(invoke(by_delay, **arguments, delay=interval(delay, "delay")), one(Ended))


def _completion(outcome: ClaimOutcome) -> Ended:
    return Ended(outcome, "completed" if outcome == "applied" else None)


class Claims:
    @Operation
    def register_worker(
        self,
        function: str,
        version: str,
        *,
        kinds: Iterable[str],
        queues: Iterable[str] = ("default",),
        name: str | None = None,
        lease: Duration = "30s",
    ) -> Call[Registration]:
        """Register one boot of a worker. Its name is the host's unless one is given."""
        worker = uuid4()
        statement = invoke(
            "register_worker", worker=worker, name=name, function_name=function, version=version, queues=names(queues),
            kinds=names(kinds), lease=interval(lease, "lease"), host=socket.gethostname(), pid=os.getpid(),
        )  # fmt: skip
        return Call(statement, lambda rows: Registration(worker, value(rows)))

    @Operation
    def claim(self, worker: UUID, limit: int = 1, *, cursor: str | None = None) -> Call[Claim]:
        """Claim up to `limit` jobs, in the order they should run. Only an active worker gets any."""

        def decode(rows: Rows) -> Claim:
            [row] = rows
            jobs = [claimed_job(fields, row["token"]) for fields in row["jobs"] or ()]
            return Claim(row["state"], jobs, row["next_cursor"], row["wait"])

        return Call(invoke("claim", worker=worker, max_jobs=limit, cursor=cursor), decode)

    @Operation
    def heartbeat(self, worker: UUID, jobs: Iterable[Held] = ()) -> Call[Heartbeat]:
        """Renew the worker, its shards and these claims. Call it three times in each lease."""
        return Call(invoke("heartbeat", worker=worker, **_all_held(jobs)), one(Heartbeat))

    @Operation
    def stop_worker(self, worker: UUID) -> Call[None]:
        """Say that the worker is exiting. Release its jobs first, or they wait for their leases."""
        return Call(invoke("stop_worker", worker=worker), nothing)

    @Operation
    def worker_died(self, worker: UUID) -> Call[int]:
        """For whoever saw its process end: rescue its jobs at once, and count them."""
        return Call(invoke("worker_died", worker=worker), value)

    @Operation
    def complete(self, job: Held, result: object = None, *, conn: AnyConnection | None = None) -> Call[Ended]:
        """With `conn`, roll back unless the outcome is applied: your own writes are then made exactly once."""
        statement = invoke("complete", **_held(job), result=_result(result, "result"))
        return Call(statement, lambda rows: _completion(value(rows)), conn)

    @Operation
    def complete_many(self, jobs: Iterable[Held], results: Sequence[object] | None = None) -> Call[list[Ended]]:
        """`complete` for several, answering in order."""
        texts = None if results is None else [_result(each, f"results[{at}]") for at, each in enumerate(results)]
        statement = invoke("complete_many", **_all_held(jobs), results=texts)
        return Call(statement, lambda rows: list(map(_completion, value(rows))))

    @Operation
    def fail(
        self, job: Held, error: str | BaseException, *, retry: bool = True, delay: Duration | None = None
    ) -> Call[Ended]:
        """Use up the attempt. The job runs again after `delay` or its backoff, or is dead. Any error can be stored."""
        text = codec.describe_exception(error) if isinstance(error, BaseException) else stored_reason(error)
        return Call(invoke("fail", **_held(job), error=text, retry=retry, delay=interval(delay, "delay")), one(Ended))

    @Operation
    def defer(self, job: Held, delay: Duration | datetime, reason: str) -> Call[Ended]:
        """Not now: run again after a delay or at a time, with the attempt refunded."""
        return _put_off("defer", "defer_until", job, delay, reason)

    @Operation
    def suspend(self, job: Held, until: datetime | None = None, reason: str | None = None) -> Call[Ended]:
        """Set the job aside until `wake`, or at most `until`, with the attempt refunded."""
        return Call(invoke("suspend", **_held(job), poll_at=until, reason=stored_reason(reason)), one(Ended))

    @Operation
    def retry_later(self, job: Held, delay: Duration | datetime, reason: str | None = None) -> Call[Ended]:
        """Run again after a delay or at a time. The attempt count is kept, and no failure is recorded."""
        return _put_off("retry_later", "retry_at", job, delay, reason)

    @Operation
    def reschedule(self, job: Held, run_at: datetime) -> Call[Ended]:
        """This run succeeded; run again at `run_at`, with the attempt count reset."""
        return Call(invoke("reschedule", **_held(job), run_at=run_at), one(Ended))

    @Operation
    def touch(self, job: Held, lease: Duration | None = None) -> Call[ClaimOutcome]:
        """Extend one claim's lease, by default by its worker's. The absolute cap still holds."""
        return Call(invoke("touch", **_held(job), lease=interval(lease, "lease")), value)

    @Operation
    def release(
        self, jobs: Iterable[Held], *, started: bool = False, delay: Duration | None = None
    ) -> Call[list[ClaimOutcome]]:
        """Give jobs back with the attempt refunded. If `started`, each counts an interruption."""
        return Call(invoke("release", **_all_held(jobs), started=started, delay=interval(delay, "delay")), value)

    @Operation
    def release_unheld(self, worker: UUID, held: Iterable[Held | int]) -> Call[int]:
        """After a claim whose reply was lost: give back the worker's jobs other than these, and count them.

        Claimed jobs are safer than their ids, which a failover may give to other jobs.
        """
        given = list(held)
        claims = [each for each in given if isinstance(each, ClaimedJob | tuple)]
        keys = _all_held(claims)
        ids = [*keys["ids"], *(each for each in given if not isinstance(each, ClaimedJob | tuple))]
        tokens = keys["tokens"] if len(claims) == len(given) else None
        return Call(invoke("release_unheld", worker=worker, held=ids, tokens=tokens), value)
