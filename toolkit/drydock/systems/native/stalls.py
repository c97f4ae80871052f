"""Workers whose heartbeats say that they are well, and that do no work."""

import shlex
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby

from psycopg.rows import class_row

from drydock.db.connect import Connection
from drydock.durations import format_duration
from drydock.targets.model import Stall
from drydock.wording import count

_STUCK = """
    select function_name as function, name, version, host, pid, running, running_for, usual, waiting, stuck.queues
    from drydock.stuck_workers() as stuck join drydock.worker on worker.id = worker_id
    order by function_name, waiting is null, started_at
"""
_TROUBLED = """
    select function_name, array_agg(
        format('worker %s (%s%s): %s', name, version, ', pid ' || pid || ' on ' || host, trouble) order by started_at)
    from drydock.workers where alive and trouble is not null group by 1 order by 1
"""


@dataclass(frozen=True)
class _Stuck:
    function: str
    name: str
    version: str
    host: str | None
    pid: int | None
    running: int
    running_for: timedelta
    usual: timedelta | None
    waiting: int | None
    """None if its version is retired, so that it would claim nothing anyway."""
    queues: list[str] | None

    def __str__(self) -> str:
        process = f", pid {self.pid} on {self.host}" if self.pid and self.host else ""
        usual = "none has ever finished" if self.usual is None else f"they take up to {format_duration(self.usual)}"
        waiting = f"; {self.waiting:,} waiting" if self.waiting else ""
        return (
            f"worker {self.name} ({self.version}{process}) has held {count(self.running, 'job')} for "
            f"{format_duration(self.running_for)}, where {usual}{waiting}"
        )


def find_stalls(conn: Connection) -> list[Stall]:
    with conn.cursor(row_factory=class_row(_Stuck)) as cursor:
        stuck = cursor.execute(_STUCK).fetchall()
    groups = groupby(stuck, lambda each: (each.function, each.waiting is None))
    stalls = [_stall(function, list(workers), is_retired) for (function, is_retired), workers in groups]
    for function, workers in conn.execute(_TROUBLED):
        message = f"Claiming has stopped in {count(len(workers), 'worker')} of {function}."
        remedy = "Mend that cause; the workers' logs say more. They go on by themselves."
        stalls.append(Stall(function, message, remedy, tuple(workers)))
    return stalls


def _stall(function: str, workers: list[_Stuck], is_retired: bool) -> Stall:
    those, lines = count(len(workers), "worker"), tuple(map(str, workers))
    if is_retired:
        remedy = "Send SIGTERM to each. Its jobs go back at no cost when its grace period ends."
        return Stall(function, f"Jobs hang in {those} of a retired version of {function}.", remedy, lines)
    seconds = int(min(each.running_for for each in workers).total_seconds())
    queues = shlex.quote("queue=" + ",".join(sorted({queue for each in workers for queue in each.queues or ()})))
    remedy = (
        "See what they run with: drydock jobs list --status running\n"
        f"Restart them, or take their jobs back: drydock run recover-stuck-jobs -p running_for={seconds}s -p {queues}\n"
        "If a new version brought this on: drydock run rollback"
    )
    return Stall(function, f"Every slot of {those} of {function} is stuck, and jobs are waiting.", remedy, lines)
