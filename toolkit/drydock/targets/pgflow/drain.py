"""Whether old code has stopped, and can no longer start."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from drydock.db.connect import Connection
from drydock.phrases import count, listing
from drydock.targets.model import Check, Verdict
from drydock.targets.pgflow.fleet import Fleet, FunctionRow, WorkerRow
from drydock.targets.pgflow.schema import Schema
from drydock.targets.pgflow.work import Work, claimed_work, detached_work

_BLOCKERS_SHOWN = 20


def check_drained(conn: Connection, schema: Schema, fleet: Fleet, told: Collection[str] | None) -> Check:
    """`told` are the workers that the run deprecated, if it has. `fleet` was read first, so no claim slips between."""
    fenced = [function for function in fleet.functions.values() if not function.enabled]
    stopping = [w for w in fleet.workers if w.deprecated_at or not fleet.functions[w.function].enabled]
    watched = fleet.workers if told is None else stopping
    checks = [
        _check_work(fleet, claimed_work(conn, schema, fleet, watched), "still running"),
        _check_answers(fleet, stopping, told or ()),
        _check_starts(fleet, schema, fenced),
    ]
    if all(check.passed or check.doubts for check in checks):
        checks.append(
            _check_work(fleet, detached_work(conn, schema, fleet, watched), "that pgflow gave up may still run")
        )
    check = Check.worst(checks)
    return Check(Verdict.PASS, "No job is running, and no worker is polling.", remaining=0) if check.passed else check


def check_fence_held(schema: Schema, fleet: Fleet, since: datetime) -> Check:
    """The deploy starts a process's workers, so those are left to `confirm`."""
    functions = [function for function in fleet.functions.values() if not function.bounds.is_process]
    late = [
        f"worker {worker.name} of {worker.function} registered {fleet.ago(worker.started_at)}"
        for function in functions
        for worker in fleet.workers_of(function.name)
        if worker.started_at > since or fleet.may_claim(worker)
    ]
    if late:
        summary = f"{count(len(late), 'worker')} got past the fence after the drain, and may have run old code."
        return Check(Verdict.FAIL, summary, tuple(late[:_BLOCKERS_SHOWN]))
    return _check_starts(fleet, schema, functions)


def _check_work(fleet: Fleet, work: Sequence[Work], state: str) -> Check:
    if not work:
        return Check(Verdict.PASS, "")
    details = [
        f"{each.what}, on worker {listing((w.name for w in each.holders), most=3)}; it counts {fleet.left(each.until)}"
        for each in work[:_BLOCKERS_SHOWN]
    ]
    details += [f"and {count(len(work) - _BLOCKERS_SHOWN, 'more job')}"] if len(work) > _BLOCKERS_SHOWN else []
    holders = {worker for each in work for worker in each.holders}
    return _blocked(fleet, f"{count(len(work), 'job')} {state}.", details, holders, len(work))


def _check_answers(fleet: Fleet, workers: Sequence[WorkerRow], told: Collection[str]) -> Check:
    # Someone else may have stamped deprecated_at with their transaction's start, before a heartbeat that missed it.
    polling = [
        worker
        for worker in workers
        if fleet.is_present(worker) and not (worker.has_answered and (worker.id in told or not fleet.is_heard(worker)))
    ]
    if not polling:
        return Check(Verdict.PASS, "")
    details = [
        f"worker {worker.name} was last heard {fleet.ago(worker.heard_at)}; "
        f"unless it answers, it counts {fleet.left(worker.heard_at + fleet.bounds(worker).silence)}"
        for worker in polling[:_BLOCKERS_SHOWN]
    ]
    return _blocked(fleet, f"{count(len(polling), 'worker')} may still be polling.", details, polling)


def _blocked(
    fleet: Fleet, summary: str, details: Sequence[str], workers: Collection[WorkerRow], jobs: int | None = None
) -> Check:
    """A silent worker may be dead or slow. Only an operator can know."""
    if any(fleet.is_heard(worker) for worker in workers):
        return Check(Verdict.FAIL, summary, tuple(details), jobs)
    return Check(Verdict.UNKNOWN, summary, tuple(details), jobs, doubts=tuple(sorted(w.name for w in workers)))


def _check_starts(fleet: Fleet, schema: Schema, functions: Sequence[FunctionRow]) -> Check:
    details = tuple(line for function in functions for line in _starts(fleet, schema, function))
    return Check(Verdict.UNKNOWN, "A worker may be starting.", details) if details else Check(Verdict.PASS, "")


def _starts(fleet: Fleet, schema: Schema, function: FunctionRow) -> Iterator[str]:
    bounds, invoked_at = function.bounds, function.last_invoked_at
    latest = next(reversed(fleet.workers_of(function.name)), None)
    if schema.has_handshake and latest and latest.shakes_hands and not bounds.is_process:
        return
    if invoked_at and not (latest and latest.started_at >= invoked_at) and fleet.now < invoked_at + bounds.start:
        yield (
            f"{function.name} was invoked {fleet.ago(invoked_at)} and no worker has registered since; "
            f"it counts {fleet.left(invoked_at + bounds.start)}"
        )
    # A slow start is invoked twice, and whatever started one worker behind the fence may start the next.
    if latest and fleet.now < latest.started_at + bounds.round_trip:
        yield (
            f"worker {latest.name} of {function.name} registered {fleet.ago(latest.started_at)}, "
            f"so another may follow {fleet.left(latest.started_at + bounds.round_trip)}"
        )
