"""Whether the native queue's waiting jobs have a worker."""

from collections.abc import Iterator
from dataclasses import dataclass

from psycopg.rows import class_row

from drydock.checks.invariants.model import ROWS_SHOWN, Violation
from drydock.engine.journal.session import Session
from drydock.targets.model import function_subject
from drydock.wording import count

_UNSERVED = """
    with waiting as (
        select queue collate "default", kind collate "default", count(*) as jobs, min(id) as first_job,
            count(*) filter (where state <> 'waiting' and run_at <= now()) as due
        from drydock.live_job where state <> 'running' group by 1, 2
    ),
    functions as (
        select function_name, enabled, exists (
            select from drydock.workers where workers.function_name = worker_functions.function_name and alive
        ) as has_workers
        from drydock.worker_functions
    )
    select waiting.*, coalesce(servers.disabled, '{}') as disabled, coalesce(servers.down, '{}') as down,
        coalesce(servers.all_of_them, '{}') as functions
    from waiting, lateral (
        select array_agg(distinct function_name) filter (where not enabled) as disabled,
            array_agg(distinct function_name) filter (where enabled and not has_workers) as down,
            array_agg(distinct function_name) as all_of_them
        from drydock.function_versions join functions using (function_name)
        where waiting.queue = any(queues) and waiting.kind = any(kinds)
    ) as servers
    where not exists (
            select from drydock.workers where alive and waiting.queue = any(queues) and waiting.kind = any(kinds))
        and not exists (select from drydock.queues where queues.queue = waiting.queue and paused)
    order by queue, kind
"""


@dataclass(frozen=True)
class _Unserved:
    """Waiting jobs of one queue and kind that no live worker takes."""

    queue: str
    kind: str
    jobs: int
    first_job: int
    due: int
    functions: list[str]
    """All that ever took them."""
    disabled: list[str]
    down: list[str]
    """Enabled, with no live worker."""

    def __str__(self) -> str:
        jobs = f"{count(self.jobs, 'job')} ({self.due:,} due)"
        return f"queue {self.queue}, kind {self.kind}: {jobs}, from id {self.first_job}"


def _unserved(session: Session) -> list[_Unserved]:
    """But for those of a function in mid-rollout, whose executor is the judge of that."""
    held = {subject for run in session.history.runs(only_open=True) if run.executor for subject in run.subjects}
    with session.conn.cursor(row_factory=class_row(_Unserved)) as cursor:
        return [each for each in cursor.execute(_UNSERVED) if held.isdisjoint(map(function_subject, each.functions))]


def functions_without_workers(session: Session) -> Iterator[Violation]:
    unserved = [each for each in _unserved(session) if each.due]
    for function in sorted({name for each in unserved for name in each.down}):
        yield Violation(
            f"Function {function} is enabled and has work waiting, but no live worker.",
            f"Start its workers or their supervisor. If it is meant to be off: drydock function disable {function}",
            tuple(str(each) for each in unserved if function in each.down)[:ROWS_SHOWN],
        )


def jobs_without_workers(session: Session) -> Iterator[Violation]:
    if stranded := [each for each in _unserved(session) if not each.disabled and not each.down]:
        yield Violation(
            f"No live worker can run {count(sum(each.jobs for each in stranded), 'waiting job')}.",
            "Start a worker with that queue and kind, move the jobs (drydock run move-queue), or cancel them.",
            tuple(map(str, stranded[:ROWS_SHOWN])),
        )


def stuck_workers(session: Session) -> Iterator[Violation]:
    for stall in session.target.stalls():
        yield Violation(stall.message, stall.remedy, stall.workers[:ROWS_SHOWN])
