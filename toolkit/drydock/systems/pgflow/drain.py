"""Whether old code has stopped, and can no longer start. The queries decide; this puts their rows into words."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from drydock.db.connect import Connection
from drydock.durations import format_duration
from drydock.systems.pgflow.queries import compose
from drydock.systems.pgflow.snapshot import Fleet
from drydock.targets.model import Check, Verdict
from drydock.wording import count, listing

_SHOWN = 20

_WAIT = "what, now() - since, max(until) - now()"
_WORKERS = (
    "array_remove(array_agg(left(worker_id::text, 8) order by worker_id), null), coalesce(bool_or(is_heard), false)"
)
_STARTS = f"select function_name, {_WAIT}, '{{}}'::text[], false from start group by 1, 2, since order by 1, 2"
_BLOCKERS = f"""
    select kind, {_WAIT}, {_WORKERS}, bool_and(has_left) from blocker join stopping using (worker_id)
    group by 1, 2, since order by since, 2
"""
_DELAYS = f"select '', {_WAIT}, {_WORKERS} from delay group by 2, since order by 4 desc"
_RUNNING = """
    select distinct on (what) worker_id::text from blocker join worker using (worker_id)
    where kind in ('task', 'message') order by what, is_heard desc, until desc
"""


@dataclass(frozen=True)
class Wait:
    """One thing that may still be going on."""

    kind: str
    what: str
    age: timedelta
    left: timedelta
    workers: list[str]
    """The one that it concerns, or every one that it could."""
    is_heard: bool
    has_left: bool = False

    def __str__(self) -> str:
        who = f"worker {listing(self.workers, most=3)}: " if self.workers else ""
        answered = "; the worker polls no more, which does not show that this has ended" if self.has_left else ""
        ago, left = format_duration(self.age), format_duration(self.left)
        return f"{who}{self.what} {ago} ago{answered}; it counts for {left} more"


def starts(conn: Connection, functions: Sequence[str], quiet: Mapping[str, str]) -> list[Wait]:
    """Each one's `kind` is its function."""
    query = compose("fleet", "starts", then=_STARTS, functions=list(functions), quiet=json.dumps(quiet))
    return [Wait(*row) for row in conn.execute(query)]


def running_jobs(conn: Connection, functions: Sequence[str]) -> Counter[str]:
    """By worker id."""
    return Counter(worker for (worker,) in _look(conn, ("fleet", "blockers"), _RUNNING, functions, told="null"))


def check_ready(conn: Connection, functions: Sequence[str], quiet: Mapping[str, str], began: datetime) -> Check:
    """Whether deprecating the workers now would stop claims for no longer than their own handlers take."""
    parts = ("fleet", "starts", "blockers", "delays")
    values = {"told": "[]", "quiet": json.dumps(quiet), "began": began.isoformat()}
    delays = [Wait(*row) for row in _look(conn, parts, _DELAYS, functions, **values)]
    if not delays:
        return Check(Verdict.PASS, "")
    minutes = timedelta(minutes=math.ceil(delays[0].left / timedelta(minutes=1)))  # Logs get a line for each change.
    why = "A job may still be running" if delays[0].workers else "A worker may be starting"
    return _blocked(f"{why}. Any live worker goes on claiming meanwhile, for up to {format_duration(minutes)}.", delays)


def check_drained(
    conn: Connection, functions: Sequence[str], told: Collection[str] | None, quiet: Mapping[str, str]
) -> Check:
    """`told` are the workers that the run deprecated, if it has."""
    # Starts come first, so that a worker which registers between the two looks is seen by one of them.
    starting = _check_starts(starts(conn, functions, quiet))
    rows = _look(conn, ("fleet", "blockers"), _BLOCKERS, functions, told=json.dumps(None if told is None else [*told]))
    waits = [Wait(*row) for row in rows]
    running = [wait for wait in waits if wait.kind in ("task", "message")]
    given_up = [wait for wait in waits if wait.kind == "given up"]
    polling = [wait for wait in waits if wait.kind == "polling"]
    check = Check.worst(
        [
            _blocked(f"{count(len(running), 'job')} still running.", running, len(running)),
            _blocked(f"{count(len(given_up), 'job')} that pgflow gave up may still run.", given_up, len(given_up)),
            _blocked(f"{count(sum(len(wait.workers) for wait in polling), 'worker')} may still be polling.", polling),
            starting,
        ]
    )
    return Check(Verdict.PASS, "No job is running, and no worker is polling.", remaining=0) if check.passed else check


def check_fence_held(conn: Connection, fleet: Fleet, since: datetime, quiet: Mapping[str, str]) -> Check:
    """The deploy starts a process's workers, so those are left to `confirm`."""
    functions = [name for name, function in fleet.functions.items() if not function.bounds.is_process]
    late = [
        f"worker {worker.name} of {worker.function} registered {fleet.ago(worker.started_at)}"
        for function in functions
        for worker in fleet.workers_of(function)
        if worker.started_at > since or fleet.may_claim(worker)
    ]
    if late:
        summary = f"{count(len(late), 'worker')} got past the fence after the drain, and may have run old code."
        return Check(Verdict.FAIL, summary, tuple(late[:_SHOWN]))
    return _check_starts(starts(conn, functions, quiet))


def _look(conn: Connection, parts: Sequence[str], then: str, functions: Sequence[str], **values: str) -> list[Any]:
    requeued_at, stalled_at, messages = conn.execute(compose("columns", functions=list(functions))).fetchall()[0]
    pieces = {"requeued_at": requeued_at, "stalled_at": stalled_at, "messages": messages}
    return conn.execute(compose(*parts, then=then, functions=list(functions), **pieces, **values)).fetchall()


def _check_starts(waits: Sequence[Wait]) -> Check:
    return _blocked("A worker may be starting.", waits)


def _blocked(summary: str, waits: Sequence[Wait], jobs: int | None = None) -> Check:
    """A silent worker may be dead or slow. Only an operator can know, and none can know of a start."""
    if not waits:
        return Check(Verdict.PASS, "")
    details = [*map(str, waits[:_SHOWN]), *([f"and {len(waits) - _SHOWN} more"] if len(waits) > _SHOWN else [])]
    if any(wait.is_heard for wait in waits):
        return Check(Verdict.FAIL, summary, tuple(details), jobs)
    doubts = {name for wait in waits for name in wait.workers} if all(wait.workers for wait in waits) else ()
    return Check(Verdict.UNKNOWN, summary, tuple(details), jobs, doubts=tuple(sorted(doubts)))
