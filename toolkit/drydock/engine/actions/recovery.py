"""Getting jobs back from workers that died or hang."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from drydock.db.errors import InvalidInputError
from drydock.engine.actions.job_kinds import OnJobs
from drydock.engine.actions.state import NO_NAMES
from drydock.engine.language.values import Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.jobs import jobs_of
from drydock.targets.model import Check, SampleData, Verdict
from drydock.wording import count, listing

_IDS_KEPT = 100


@dataclass(frozen=True, kw_only=True)
class RescueJobs(OnJobs):
    """Requeues every job whose lease has run out, in any queue, as a live worker would. Results: `rescued`."""

    sample_data = frozenset({SampleData.LAPSED_JOB})

    def describe(self) -> str:
        return "Requeue the jobs whose lease has run out"

    def describe_check(self) -> str:
        return "Another sweep finds none."

    def describe_undo(self) -> str:
        return "There is nothing to undo: those claims had already lapsed."

    def execute(self, ctx: StepContext) -> None:
        while True:
            with ctx.transaction():
                batch = jobs_of(ctx.target).rescue()
                ctx.remember(rescued=ctx.memo.get("rescued", 0) + batch)
                ctx.underway()
            words = f"Took back {count(ctx.memo['rescued'], 'job')} whose lease had run out."
            if not batch:
                break
            ctx.progress(Check(Verdict.FAIL, words))
        ctx.finish(Result(words, {"rescued": ctx.memo["rescued"]}))


@dataclass(frozen=True, kw_only=True)
class TakeBackJobs(OnJobs):
    """Takes jobs that have run too long away from their workers. Results: `taken`, and `ids`, the first 100.

    The attempt is refunded. The job is due again after its worker's lease, by when the handler has been told to stop.
    """

    sample_data = frozenset({SampleData.HUNG_JOB})
    changeable = frozenset({"running_for"})
    running_for: Annotated[timedelta, "Jobs that were claimed longer ago than this."]
    queue: Annotated[Names, "Only in these queues."] = NO_NAMES

    def __post_init__(self) -> None:
        if not self.running_for:
            raise InvalidInputError("running_for is 0, which is every running job.", "Give a time that no job needs.")

    def describe(self) -> str:
        where = f" in queue {listing(self.queue)}" if self.queue else ""
        return f"Take back the jobs that have run for more than {as_text(self.running_for)}{where}"

    def describe_check(self) -> str:
        return "No claim that old is left."

    def describe_undo(self) -> str:
        return "It cannot be undone: the jobs run again."

    def preflight(self, ctx: Context) -> list[str]:
        if self.queue:
            ctx.target.require_queues(self.queue)
        return []

    def preview(self, ctx: Context) -> str:
        ids = jobs_of(ctx.target).long_running(self.queue, ctx.began_at - self.running_for)
        return count(len(ids), "job") + (f": {listing(ids)}" if ids else "")

    def execute(self, ctx: StepContext) -> None:
        # Fixed once, so that a resume tomorrow does not take jobs that the operator was never shown.
        if "began" not in ctx.memo:
            ctx.remember(began=ctx.began_at.isoformat(), taken=0, ids=[])
        before = datetime.fromisoformat(ctx.memo["began"]) - self.running_for
        while True:
            with ctx.transaction():
                batch = jobs_of(ctx.target).take_back(self.queue, before)
                ctx.remember(taken=ctx.memo["taken"] + len(batch), ids=[*ctx.memo["ids"], *batch][:_IDS_KEPT])
                ctx.underway()
            if not batch:
                break
        if left := jobs_of(ctx.target).long_running(self.queue, before):
            raise StepFailure(f"{self._taken(ctx)} Job {listing(left)} is still running.")
        ctx.finish(Result(self._taken(ctx), {"taken": ctx.memo["taken"], "ids": ctx.memo["ids"]}))

    def undo(self, ctx: StepContext) -> None:
        if ctx.memo.get("taken"):
            ctx.finish_undo(Undone(f"{self._taken(ctx)} They run again.", complete=False))

    def _taken(self, ctx: StepContext) -> str:
        shown = ", ".join(map(str, ctx.memo["ids"][:8])) + (", ..." if ctx.memo["taken"] > 8 else "")
        return f"Took back {count(ctx.memo['taken'], 'job')}" + (f" ({shown})." if shown else ".")
