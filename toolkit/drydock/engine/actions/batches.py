"""Moving, rescuing and replaying jobs, a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

import msgspec

from drydock.db.redaction import redact
from drydock.engine.actions.sql_actions import Batched
from drydock.engine.actions.statements import SQL, Ask, Note, Progress, Statements
from drydock.engine.language.arguments import FRACTION, Range
from drydock.engine.language.values import NO_NAMES, Names, as_text
from drydock.engine.steps.context import Context, StepContext, Undone
from drydock.targets.model import Feature, SampleData
from drydock.wording import count, listing

JobId = int | str
_BATCH = Range(1, 5000, "Use 1 to 5000.")


class _Moving(Progress, kw_only=True):
    since: datetime
    found: int
    up_to: int
    after: int = 0
    moved: int = 0
    ended: int = 0
    missing: int = 0
    left: int = 0


@dataclass(frozen=True, kw_only=True)
class MoveJobs(Batched):
    """Moves the jobs that are waiting in a queue when the step starts to another queue.

    A job keeps its id, its due time, its attempts and its place in its group. Jobs that belong to a shard are not
    moved. Each batch commits together with its count in the journal.

    Results: `found`, `moved` and `left` are counts of jobs.
    """

    relies_on_fence = True
    holds = (("queue", "queue"), ("queue", "to"))
    sample_data = frozenset({SampleData.SCHEDULED_JOBS})
    queue: Annotated[str, "The queue to take the jobs from."]
    to: Annotated[str, "The queue to put them in."]
    kind: Annotated[Names, "Only jobs of these kinds."] = NO_NAMES
    batch: Annotated[int, "How many jobs to move in one transaction.", _BATCH] = 1000
    park: Annotated[bool, "Move the jobs even if no live worker would run them in the new queue."] = False
    timeout: Annotated[timedelta, "How long to wait for jobs that are running or locked."] = timedelta(minutes=1)
    statements = Statements(
        requires=(
            *(SQL["queues_differ"], SQL["queues_exist"]),
            *(SQL["destination_is_valid"], SQL["destination_exists"], SQL["destination_has_workers"]),
        ),
        warns=(SQL["destination_is_open"].over(watched="arriving"),),
        opening=(Note(SQL["count_movable"]),),
        turn=(Note(SQL["move_batch"]),),
        checks=(Ask(SQL["are_moved"]),),
        patience=("timeout",),
        closing=(Note(SQL["reconcile_move"]),),
        progress=_Moving,
        results=("found", "moved", "left"),
    )

    def describe(self) -> str:
        return f"Move the waiting {listing(self.kind)}{' ' * bool(self.kind)}jobs of queue {self.queue} to {self.to}"

    def describe_check(self) -> str:
        return "None of the jobs that it found is left, and each was either moved or has ended."

    def describe_undo(self) -> str:
        return "It is not undone: moved jobs may have run by then. Abort says how many were moved."

    def needs(self) -> set[Feature]:
        return {Feature.MOVING}

    def preview(self, ctx: Context) -> str:
        return count(self.rows(ctx, SQL["count_movable"])[0]["found"], "job")

    def tally(self, progress: _Moving) -> str:
        words = f"Found {count(progress.found, 'job')} and moved {progress.moved:,} to {self.to}"
        words += f"; {progress.ended:,} ended or were cancelled first" * bool(progress.ended)
        words += f". Something else has moved or deleted the other {progress.missing:,}" * bool(progress.missing)
        stay = f" Still in {self.queue}: {count(progress.left, 'job')}, enqueued since or in a shard."
        return f"{words}.{stay * bool(progress.left)}"

    def left_to_do(self, progress: _Moving) -> int:
        return max(progress.found - progress.moved, 0)

    def undo(self, ctx: StepContext) -> None:
        if (progress := self.progress(ctx)) and progress.moved:
            ctx.finish_undo(Undone(f"Moved {count(progress.moved, 'job')} to queue {self.to}, where they stay.", False))


class _Rescuing(Progress, kw_only=True):
    rescued: int = 0


@dataclass(frozen=True, kw_only=True)
class RescueJobs(Batched):
    """Requeues every job whose lease has expired, in any queue, as a live worker would.

    Results: `rescued` is the number of jobs.
    """

    sample_data = frozenset({SampleData.LAPSED_JOB})
    statements = Statements(
        warns=(SQL["rescue_is_whole"],), turn=(Note(SQL["rescue_batch"]),), progress=_Rescuing, results=("rescued",)
    )

    def describe(self) -> str:
        return "Requeue the jobs whose lease has run out"

    def describe_check(self) -> str:
        return "Another sweep finds none."

    def describe_undo(self) -> str:
        return "There is nothing to undo: those claims had already lapsed."

    def needs(self) -> set[Feature]:
        return {Feature.RESCUING}

    def tally(self, progress: _Rescuing) -> str:
        return f"Took back {count(progress.rescued, 'job')} whose lease had run out."


class _TakingBack(Progress, kw_only=True):
    began: datetime
    """Fixed once, so that a resume tomorrow does not take jobs that the operator was never shown."""
    taken: int = 0
    ids: list[JobId] = []  # noqa: RUF012  (msgspec copies it)


@dataclass(frozen=True, kw_only=True)
class TakeBackJobs(Batched):
    """Takes jobs that have run for too long away from their workers, and requeues them.

    This does not use up an attempt. The job is due again after its worker's lease. By then, its handler has been told
    to stop.

    Results: `taken` is the number of jobs, and `ids` lists the first 100.
    """

    changeable = frozenset({"running_for"})
    sample_data = frozenset({SampleData.HUNG_JOB})
    running_for: Annotated[
        timedelta,
        "Take the jobs that were claimed longer ago than this.",
        Range(timedelta(0), None, "That is every running job. Give a time that no job needs.", is_open=True),
    ]
    queue: Annotated[Names, "Take jobs only from these queues."] = NO_NAMES
    statements = Statements(
        requires=(SQL["queues_exist"],),
        opening=(Note(SQL["note_start"]),),
        turn=(Note(SQL["take_back_batch"]),),
        checks=(Ask(SQL["are_taken_back"]),),
        progress=_TakingBack,
        results=("taken", "ids"),
    )

    def describe(self) -> str:
        where = f" in queue {listing(self.queue)}" if self.queue else ""
        return f"Take back the jobs that have run for more than {as_text(self.running_for)}{where}"

    def describe_check(self) -> str:
        return "No claim that old is left."

    def describe_undo(self) -> str:
        return "It cannot be undone: the jobs run again."

    def needs(self) -> set[Feature]:
        return {Feature.RESCUING}

    def preview(self, ctx: Context) -> str:
        ids = [job for row in self.rows(ctx, SQL["are_taken_back"]) for job in row["ids"]]
        return count(len(ids), "job") + (f": {listing(ids)}" if ids else "")

    def tally(self, progress: _TakingBack) -> str:
        shown = ", ".join(map(str, progress.ids[:8])) + (", ..." if progress.taken > 8 else "")
        return f"Took back {count(progress.taken, 'job')}" + (f" ({shown})." if shown else ".")

    def undo(self, ctx: StepContext) -> None:
        if (progress := self.progress(ctx)) and progress.taken:
            ctx.finish_undo(Undone(f"{self.tally(progress)} They run again.", complete=False))


class _Replaying(Progress, kw_only=True):
    began: datetime
    found: int
    size: int = 5
    after: JobId | None = None
    ids: list[JobId] = msgspec.field(default_factory=list, name="batch")
    """The batch that is being tried."""
    since: datetime | None = None
    replayed: int = 0
    failed: int = 0
    reported: int = 0
    passed_over: int = 0


@dataclass(frozen=True, kw_only=True)
class ReplayJobs(Batched):
    """Runs the dead jobs that match again, in batches, starting with the lowest id.

    The first batch has 5 jobs, and the size then doubles up to `batch`. A batch starts only when every job of the
    previous batch has been tried. The step stops if too many of those failed again.

    Each batch commits together with its position in the journal, so no job is replayed twice. A job is skipped if an
    unfinished job now has its key.

    Results: `replayed`, `failed` and `passed_over` (skipped) are counts of jobs.
    """

    holds = (("queue", "queue"),)
    sample_data = frozenset({SampleData.DEAD_JOBS})
    queue: Annotated[str, "The queue."]
    kind: Annotated[str | None, "Only jobs of this kind."] = None
    error: Annotated[str | None, "Only jobs whose last error has this text in its type or message."] = None
    died_within: Annotated[timedelta | None, "Only jobs that died at most this long ago."] = None
    batch: Annotated[int, "The size of the largest batch.", _BATCH] = 100
    pause: Annotated[timedelta, "How long to wait between two batches."] = timedelta(seconds=1)
    tolerance: Annotated[float, "The fraction of a batch that may fail again.", FRACTION] = 0.1
    timeout: Annotated[timedelta, "How long a batch may take."] = timedelta(minutes=5)
    statements = Statements(
        requires=(SQL["queues_exist"], SQL["replay_would_run"].over(watched="dead_backlog")),
        warns=(SQL["some_are_dead"],),
        opening=(Note(SQL["count_dead"]),),
        turn=(Note(SQL["judge_batch"]), Note(SQL["revive_batch"])),
        checks=(Ask(SQL["batch_has_run"]),),
        patience=("timeout",),
        progress=_Replaying,
        results=("replayed", "failed", "passed_over"),
    )

    def describe(self) -> str:
        filters = [
            f" of kind {self.kind}" if self.kind else "",
            f" whose error contains {self.error!r}" if self.error else "",
            "" if self.died_within is None else f" that died in the last {as_text(self.died_within)}",
        ]
        return f"Replay the dead jobs in queue {self.queue}{''.join(filters)}, at most {self.batch:,} at a time"

    def describe_check(self) -> str:
        return f"Every job of a batch has been tried, and at most {self.tolerance:.0%} of them failed again."

    def describe_undo(self) -> str:
        return "It cannot be undone: replayed jobs run. Those not yet reached stay dead."

    def needs(self) -> set[Feature]:
        return {Feature.DEAD_JOBS}

    def preview(self, ctx: Context) -> str:
        examples = "; ".join(f"job {row['id']}: {redact(row['error'])}" for row in self.rows(ctx, SQL["dead_examples"]))
        found = self.rows(ctx, SQL["count_dead"])[0]["found"]
        return count(found, "dead job") + (f", such as {examples}" if examples else "")

    def diagnose(self, ctx: Context) -> Sequence[str]:
        if Feature.BACKLOG not in ctx.target.features:
            return ()
        return ctx.target.ask(SQL["are_served"].over(watched="queue_backlog"), self.values(ctx)).details

    def tally(self, progress: _Replaying) -> str:
        passed = f"; passed over {progress.passed_over:,} that a live job has replaced" * bool(progress.passed_over)
        found = count(progress.found, "dead job")
        return f"Replayed {progress.replayed:,} of {found}; {progress.failed:,} failed{passed}."

    def left_to_do(self, progress: _Replaying) -> int:
        return max(progress.found - progress.replayed - progress.passed_over, 0) + len(progress.ids)

    def undo(self, ctx: StepContext) -> None:
        if (progress := self.progress(ctx)) and progress.replayed:
            ctx.finish_undo(Undone(f"{self.tally(progress)} The rest stay dead.", complete=False))
