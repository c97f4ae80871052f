"""Waiting for a function's or a shard's jobs to be done, and saying so when they never will be."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Annotated

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.durations import format_duration
from drydock.engine.actions.base import Checking, DatabaseAction
from drydock.engine.actions.job_kinds import ABANDON_HELP, Handover, OnJobs, by_kind, stalled, total
from drydock.engine.actions.state import NO_NAMES
from drydock.engine.actions.workers import OnFunctions
from drydock.engine.language.values import Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, Undone
from drydock.targets.jobs import Backlog, Shard, jobs_of
from drydock.targets.model import Check, SampleData, Verdict
from drydock.wording import count, listing


@dataclass(frozen=True, kw_only=True)
class _AwaitJobs(OnJobs, Checking):
    timeout: Annotated[timedelta, "How long to wait. With 0 it only looks."] = timedelta(minutes=10)

    @abstractmethod
    def backlog(self, ctx: Context) -> list[Backlog]: ...

    def describe_check(self) -> str:
        return (
            "None of those jobs is unfinished. It gives up at once if one has no worker, or is due after the timeout."
        )

    def patience(self) -> timedelta:
        return self.timeout

    def preflight(self, ctx: Context) -> list[str]:
        warnings = super().preflight(ctx)
        if (check := self.check(ctx)).final:
            raise DrydockError(
                "\n  ".join((check.summary, *check.details)),
                "Nothing was changed. Get a worker to claim those jobs, cancel them, or allow a longer timeout.",
            )
        return warnings

    def preview(self, ctx: Context) -> str:
        return f"{count(total(self.backlog(ctx)), 'job')} unfinished"

    def check(self, ctx: Context) -> Check:
        backlog = self.backlog(ctx)
        if not backlog:
            return Check(Verdict.PASS, "No job is left.", remaining=0)
        left = f"{count(total(backlog), 'job')} unfinished"
        if self.timeout and (obstacles := (*stalled(ctx, backlog), *self._due_too_late(ctx, backlog))):
            return Check(Verdict.FAIL, f"This cannot drain: {left}.", obstacles, total(backlog), final=True)
        return Check(Verdict.FAIL, f"{left}.", by_kind(backlog), total(backlog))

    def _due_too_late(self, ctx: Context, backlog: list[Backlog]) -> list[str]:
        return [
            f"{by_kind([jobs])[0]}; the last is due in {format_duration(jobs.last_due - ctx.began_at)}"
            for jobs in backlog
            if jobs.last_due and jobs.last_due - ctx.began_at > self.timeout
        ]


@dataclass(frozen=True, kw_only=True)
class AwaitBacklog(_AwaitJobs, OnFunctions):
    """Waits until no job is left that only these functions can run: ready, running, scheduled or retrying."""

    sample_data = frozenset({SampleData.FINITE_BACKLOG})
    abandon: Annotated[Names, ABANDON_HELP] = NO_NAMES

    def describe(self) -> str:
        lead = f"Wait up to {as_text(self.timeout)} until" if self.timeout else "Check that"
        return f"{lead} no job depends on {listing(self.function)}"

    def backlog(self, ctx: Context) -> list[Backlog]:
        handover = Handover.read(ctx, self.function, None)
        # A fenced function is no heir: another run may be retiring it in favour of this one.
        heirs = [each for each in handover.others if each.claiming]
        return replace(handover, others=heirs).dependants(ctx, self.abandon)


@dataclass(frozen=True, kw_only=True)
class _OnShard(OnJobs):
    sample_data = frozenset({SampleData.SHARD})
    shard: Annotated[int, "The shard's id."]

    def subjects(self) -> list[str]:
        return [f"shard {self.shard}"]

    def preflight(self, ctx: Context) -> list[str]:
        self._find(ctx)
        return []

    def _find(self, ctx: Context) -> Shard:
        if not (found := jobs_of(ctx.target).shard(self.shard)):
            raise InvalidInputError(f"There is no shard {self.shard}.", "List them with: select * from drydock.shards")
        return found


@dataclass(frozen=True, kw_only=True)
class CloseShard(_OnShard, DatabaseAction):
    """Stops a shard taking jobs, once those being added have committed. Its jobs still run."""

    def describe(self) -> str:
        return f"Close shard {self.shard} to new jobs"

    def describe_check(self) -> str:
        return "Read back, the shard is closed."

    def describe_undo(self) -> str:
        return "It cannot be undone: producers have been told that the shard is closed."

    def preview(self, ctx: Context) -> str:
        found = self._find(ctx)
        return f"{'closed' if found.closed else 'open'}, on queue {found.queue}"

    def apply(self, ctx: StepContext) -> Result:
        was_closed = self._find(ctx).closed
        jobs_of(ctx.target).close_shard(self.shard)
        return Result(f"Shard {self.shard} {'was already' if was_closed else 'is now'} closed.", skipped=was_closed)

    def verify(self, ctx: StepContext, result: Result) -> Check:
        return Check.that(self._find(ctx).closed, "It is closed.", f"Shard {self.shard} is still open.")

    def revert(self, ctx: StepContext) -> Undone:
        return Undone(f"Shard {self.shard} stays closed, and its jobs still run. Create another for new jobs.", False)


@dataclass(frozen=True, kw_only=True)
class AwaitShard(_AwaitJobs, _OnShard):
    """Waits until every job of a shard has finished."""

    def describe(self) -> str:
        return f"Wait up to {as_text(self.timeout)} until shard {self.shard} is empty"

    def backlog(self, ctx: Context) -> list[Backlog]:
        return jobs_of(ctx.target).shard_backlog(self.shard)
