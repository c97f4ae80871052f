"""Waiting for a function's or a shard's jobs to be done, and saying so when they never will be."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from drydock.engine.actions.job_kinds import ABANDON_HELP, OnBacklog
from drydock.engine.actions.sql_actions import SqlAction, SqlChange, SqlCheck
from drydock.engine.actions.statements import SQL, Ask, Statements, Write
from drydock.engine.actions.workers import OnFunctions
from drydock.engine.language.values import NO_NAMES, Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, Undone
from drydock.targets.model import Feature, SampleData
from drydock.targets.queries import Query
from drydock.wording import count, listing


def _awaiting(exists: Query, watched: str) -> Statements:
    can_finish, are_finished = (
        SQL[name].over(watched=watched, other_workers="claiming_workers").given(version=None)
        for name in ("can_finish", "are_finished")
    )
    return Statements(requires=(exists, can_finish), checks=(Ask(can_finish), Ask(are_finished)), patience=("timeout",))


@dataclass(frozen=True, kw_only=True)
class _AwaitJobs(SqlCheck):
    timeout: Annotated[timedelta, "How long to wait. With 0, the step checks once."] = timedelta(minutes=10)

    def describe_check(self) -> str:
        return (
            "None of those jobs is unfinished. It gives up at once if one has no worker, or is due after the timeout."
        )

    def preview(self, ctx: Context) -> str:
        return f"{count(self.check(ctx).remaining or 0, 'job')} unfinished"


@dataclass(frozen=True, kw_only=True)
class AwaitBacklog(OnBacklog, _AwaitJobs, OnFunctions):
    """Waits until no job is left that only these functions can run.

    Jobs count whether they are ready, running, scheduled or waiting for a retry.
    """

    sample_data = frozenset({SampleData.FINITE_BACKLOG})
    abandon: Annotated[Names, ABANDON_HELP] = NO_NAMES
    statements = _awaiting(SQL["functions_exist"], "dependants")

    def describe(self) -> str:
        lead = f"Wait up to {as_text(self.timeout)} until" if self.timeout else "Check that"
        return f"{lead} no job depends on {listing(self.function)}"


@dataclass(frozen=True, kw_only=True)
class _OnShard(SqlAction):
    holds = (("shard", "shard"),)
    sample_data = frozenset({SampleData.SHARD})
    shard: Annotated[int, "The shard's id."]

    def needs(self) -> set[Feature]:
        return {Feature.SHARDS}


@dataclass(frozen=True, kw_only=True)
class CloseShard(_OnShard, SqlChange):
    """Closes a shard to new jobs. The jobs that it already has still run.

    The step first waits for transactions that are adding jobs to the shard.
    """

    statements = Statements(
        requires=(SQL["shard_exists"],), closing=(Write(SQL["close_shard"]), Ask(SQL["shard_is_closed"]))
    )

    def describe(self) -> str:
        return f"Close shard {self.shard} to new jobs"

    def describe_check(self) -> str:
        return "Read back, the shard is closed."

    def describe_undo(self) -> str:
        return "It cannot be undone: producers have been told that the shard is closed."

    def preview(self, ctx: Context) -> str:
        [shard] = self.rows(ctx, SQL["shard"])
        return f"{'closed' if shard['is_closed'] else 'open'}, on queue {shard['queue']}"

    def apply(self, ctx: StepContext) -> Result:
        self.preflight(ctx)
        was_closed = self.rows(ctx, SQL["shard"])[0]["is_closed"]
        self.perform(ctx, self.statements.closing)
        return Result(f"Shard {self.shard} {'was already' if was_closed else 'is now'} closed.", skipped=was_closed)

    def revert(self, ctx: StepContext) -> Undone:
        return Undone(f"Shard {self.shard} stays closed, and its jobs still run. Create another for new jobs.", False)


@dataclass(frozen=True, kw_only=True)
class AwaitShard(_AwaitJobs, _OnShard):
    """Waits until every job of a shard has finished."""

    statements = _awaiting(SQL["shard_exists"], "shard_backlog")

    def describe(self) -> str:
        return f"Wait up to {as_text(self.timeout)} until shard {self.shard} is empty"
