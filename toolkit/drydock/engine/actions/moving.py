"""Moving waiting jobs to another queue."""

import time
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.engine.actions.job_kinds import OnJobs, beyond, by_kind, stalled, total
from drydock.engine.actions.state import NO_NAMES
from drydock.engine.language.values import Names
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.jobs import jobs_of
from drydock.targets.model import Check, SampleData, Verdict, queue_subject
from drydock.wording import count, listing, suggest


def require_batch(size: int) -> None:
    if not 1 <= size <= 5000:
        raise InvalidInputError(f"A batch of {size:,} is out of range.", "Use 1 to 5000.")


@dataclass(frozen=True, kw_only=True)
class MoveJobs(OnJobs):
    """Moves the jobs that are waiting in a queue when it starts. Results: `found`, `moved` and `left`.

    Each batch commits with its count in the journal. A job keeps its id, time, attempts and place in its group. Jobs
    of a shard stay.
    """

    relies_on_fence = True
    sample_data = frozenset({SampleData.SCHEDULED_JOBS})
    queue: Annotated[str, "The queue to take them from."]
    to: Annotated[str, "The queue to put them in."]
    kind: Annotated[Names, "Only jobs of these kinds."] = NO_NAMES
    batch: Annotated[int, "Jobs in one transaction."] = 1000
    park: Annotated[bool, "Move them even though no live worker would run them there."] = False
    timeout: Annotated[timedelta, "How long to wait for jobs that are running or locked."] = timedelta(minutes=1)

    def __post_init__(self) -> None:
        require_batch(self.batch)
        if self.queue == self.to:
            raise InvalidInputError(f"The jobs are already in {self.to}.", "Name two different queues.")

    def describe(self) -> str:
        return f"Move the waiting {listing(self.kind)}{' ' * bool(self.kind)}jobs of queue {self.queue} to {self.to}"

    def describe_check(self) -> str:
        return "None of the jobs that it found is left, and each was either moved or has ended."

    def describe_undo(self) -> str:
        return "It is not undone: moved jobs may have run by then. Abort says how many were moved."

    def subjects(self) -> list[str]:
        return [queue_subject(self.queue), queue_subject(self.to)]

    def preflight(self, ctx: Context) -> list[str]:
        ctx.target.require_queues([self.queue])
        jobs = jobs_of(ctx.target)
        jobs.require_queue_name(self.to)
        if self.park:
            return []
        if self.to not in (known := ctx.target.queue_names()):
            remedy = f"{suggest(self.to, known, 'queue')} For a new one, start its worker first, or set park=true."
            raise InvalidInputError(f"There is no queue named {self.to}.", remedy)
        arriving = [replace(each, queue=self.to) for each in jobs.movable(self.queue, self.kind)]
        if stranded := beyond((each for each in jobs.capabilities() if each.alive), arriving):
            raise DrydockError(
                "\n  ".join((f"No live worker would run {count(total(stranded), 'job')} there.", *by_kind(stranded))),
                f"Nothing was changed. Start a worker with --queue {self.to}, or set park=true to let them wait.",
            )
        return [f"After the move these will wait: {line}." for line in stalled(ctx, arriving)]

    def preview(self, ctx: Context) -> str:
        return count(total(jobs_of(ctx.target).movable(self.queue, self.kind)), "job")

    def execute(self, ctx: StepContext) -> None:
        if "found" not in ctx.memo:
            self._count(ctx)
        deadline = None
        while True:
            self._sweep(ctx)
            # A job that was locked has been passed over, and so has one that a producer committed late.
            if not (missed := jobs_of(ctx.target).movable(self.queue, self.kind, ctx.memo["up_to"])):
                break
            deadline = deadline or time.monotonic() + self.timeout.total_seconds()
            words = f"Moved {ctx.memo['moved']:,}; {count(total(missed), 'job')} running or locked by a transaction."
            if time.monotonic() >= deadline:
                raise StepFailure(words, by_kind(missed))
            ctx.progress(Check(Verdict.FAIL, words, remaining=total(missed)))
            time.sleep(ctx.options.poll_interval)
            ctx.remember(after=0)
        ctx.finish(self._reconciled(ctx))

    def undo(self, ctx: StepContext) -> None:
        if moved := ctx.memo.get("moved"):
            ctx.finish_undo(Undone(f"Moved {count(moved, 'job')} to queue {self.to}, where they stay.", False))

    def _count(self, ctx: StepContext) -> None:
        since = ctx.session.now().isoformat()
        found = jobs_of(ctx.target).movable(self.queue, self.kind)
        up_to = max((each.last_id for each in found), default=0)
        ctx.remember(since=since, found=total(found), up_to=up_to, after=0, moved=0)

    def _sweep(self, ctx: StepContext) -> None:
        while True:
            with ctx.transaction():
                after, up_to = ctx.memo["after"], ctx.memo["up_to"]
                moved, last_id = jobs_of(ctx.target).move(self.queue, self.to, self.kind, after, up_to, self.batch)
                ctx.remember(after=max(after, last_id), moved=ctx.memo["moved"] + moved)
                ctx.underway()
            if not moved:
                return
            done, found = ctx.memo["moved"], ctx.memo["found"]
            ctx.progress(Check(Verdict.FAIL, f"Moved {done:,} of {found:,}.", remaining=max(found - done, 0)))

    def _reconciled(self, ctx: StepContext) -> Result:
        jobs, found, moved = jobs_of(ctx.target), ctx.memo["found"], ctx.memo["moved"]
        words = f"Found {count(found, 'job')} and moved {moved:,} to {self.to}"
        if moved < found:
            since = datetime.fromisoformat(ctx.memo["since"])
            ended = jobs.finished_since(self.queue, self.kind, since, ctx.memo["up_to"])
            words += f"; {ended:,} ended or were cancelled first"
            if (missing := found - moved - ended) > 0:
                words += f". Something else has moved or deleted the other {missing:,}"
                # Nothing can bring them back, so stopping every time would leave no way to finish.
                if missing > ctx.memo.get("missing", 0):
                    ctx.remember(missing=missing)
                    raise StepFailure(f"{words}.", remedy="If that was meant, resume: nothing is left to move.")
        left = total(each for each in jobs.backlog([self.queue]) if not self.kind or each.kind in self.kind)
        stay = f" Still in {self.queue}: {count(left, 'job')}, enqueued since or in a shard." if left else ""
        return Result(f"{words}.{stay}", {"found": found, "moved": moved, "left": left})
