"""Deprecating, draining and confirming workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from drydock.engine.actions.base import Labels, Role
from drydock.engine.actions.sql_actions import SqlAction, SqlChange, SqlCheck, run_facts
from drydock.engine.actions.statements import SQL, Ask, Statements, Write
from drydock.engine.language.values import NO_NAMES, Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, Undone
from drydock.targets.base import Deprecation
from drydock.targets.model import Check, Feature, Verdict, spell_workers
from drydock.wording import count, listing


@dataclass(frozen=True, kw_only=True)
class OnFunctions(SqlAction):
    holds = (("function", "function"),)
    function: Annotated[Names, "The functions."]


@dataclass(frozen=True, kw_only=True)
class Deprecate(OnFunctions, SqlChange):
    """Tells the workers that are running now to finish their jobs and exit.

    On pgflow, a fence does not stop running workers from claiming. There the step first lets them work on, for up to
    `patience`, while a drain could not finish anyway. This shortens the time in which no job is claimed.

    Results: `workers` lists the ids of the deprecated workers.
    """

    role = Role.DEPRECATE
    version: Annotated[str | None, "Deprecate only the workers of this version."] = None
    keep: Annotated[str | None, "Leave the workers of this version running."] = None
    patience_: Annotated[timedelta, "On pgflow, how long the old workers may go on claiming first."] = timedelta(
        minutes=2
    )

    def _is_ready(self, ctx: Context) -> Check:
        return ctx.target.ready_to_deprecate(self.function, ctx.began_at)

    def _tell(self, ctx: Context) -> Deprecation:
        return ctx.target.deprecate(self.function, only=self.version, spare=self.keep)

    # The wait only shortens the stop in claims. The drain is what makes it safe.
    statements = Statements(
        requires=(SQL["functions_exist"],),
        only_with=frozenset({Feature.DEPRECATING}),
        checks=(Ask(SQL["ready_to_deprecate"], _is_ready),),
        patience=("patience",),
        only_delays=True,
        closing=(Write(SQL["deprecate"], _tell, gives="workers"), Ask(SQL["are_deprecated"])),
    )

    def describe(self) -> str:
        which = f"the {self.version} workers" if self.version else "the workers"
        spared = f", but for those of {self.keep}" if self.keep else ""
        return f"Tell {which} of {listing(self.function)} to finish and exit{spared}"

    def describe_check(self) -> str:
        return "None of those workers counts as alive."

    def describe_undo(self) -> str:
        return "It cannot be undone: the workers exit, and whatever supervises them starts new ones."

    def labels(self) -> Labels:
        return Labels(self.version, self.keep)

    def needs(self) -> set[Feature]:
        return {Feature.VERSIONS} if self.version or self.keep else set()

    def preview(self, ctx: Context) -> str:
        told = (worker for worker in ctx.target.workers(self.function) if worker.alive or worker.state == "retired")
        meant = (w for w in told if self.version in (None, w.version) and (w.version or "") != self.keep)
        return self.not_applicable(ctx) or spell_workers(meant)

    def apply(self, ctx: StepContext) -> Result:
        present = self.preview(ctx)
        return Result(f"Deprecated {present}.", self.perform(ctx, self.statements.closing).results)

    def revert(self, ctx: StepContext) -> Undone | None:
        if ctx.record.output["workers"]:
            renewal = ctx.target.after_deprecation(self.function)
            words = f". {renewal}" if renewal else "; whatever supervises them must start new ones."
            return Undone(f"Deprecated workers exit for good{words}", False)
        return None


@dataclass(frozen=True, kw_only=True)
class Drain(SqlCheck):
    """Waits until no job is running.

    Jobs that are ready or scheduled do not count, because they wait for the next worker. If a function is not fenced,
    the step waits only for the workers that this run has deprecated.

    With `hand_back_after`, a slow job is stopped and later runs again from its start. That does not use up an attempt.
    The drain still waits until the job's handler has stopped or its worker has exited.
    """

    role = Role.DRAIN
    holds = (("function", "function"), ("queue", "queue"))
    one_of = ("function", "queue")
    function: Annotated[Names, "Wait for the jobs that these functions' workers hold."] = NO_NAMES
    queue: Annotated[Names, "Wait for the running jobs of these queues."] = NO_NAMES
    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=10)
    hand_back_after: Annotated[
        timedelta | None, "Hand back the jobs that still run this long after the fence, pause or deprecation."
    ] = None

    def _assist(self, ctx: Context) -> None:
        ctx.target.assist_drain(self.function, self.queue)

    def _functions_drained(self, ctx: Context) -> Check:
        deprecations = [step.output for step in ctx.done_steps(Role.DEPRECATE, or_passed_over=True) if step.output]
        return ctx.target.drained(self.function, deprecations) if self.function else _NOTHING_RUNS

    def _queues_drained(self, ctx: Context) -> Check:
        return ctx.target.queues_drained(self.queue) if self.queue else _NOTHING_RUNS

    statements = Statements(
        requires=(SQL["functions_exist"], SQL["queues_exist"], SQL["can_hand_back"]),
        turn=(Write(SQL["assist_drain"], _assist), Write(SQL["hand_back"])),
        checks=(Ask(SQL["drained"], _functions_drained), Ask(SQL["queues_drained"], _queues_drained)),
        patience=("timeout",),
    )

    def describe(self) -> str:
        then = "" if self.hand_back_after is None else f", handing them back after {as_text(self.hand_back_after)}"
        return f"Wait up to {as_text(self.timeout)} for the running jobs of {listing(self.subjects())}{then}"

    def describe_check(self) -> str:
        return "No job is running. A job whose worker has gone silent counts until its lease has expired."

    def needs(self) -> set[Feature]:
        wanted = {Feature.PAUSING: bool(self.queue), Feature.HANDING_BACK: self.hand_back_after is not None}
        return {feature for feature in wanted if wanted[feature]}

    def preview(self, ctx: Context) -> str:
        return f"{count(self.check(ctx).remaining or 0, 'job')} running"

    def diagnose(self, ctx: Context) -> Sequence[str]:
        return ctx.target.diagnose(self.function) if self.function else ()


_NOTHING_RUNS = Check(Verdict.PASS, "No job is running.", remaining=0)


@dataclass(frozen=True, kw_only=True)
class Confirm(OnFunctions, SqlCheck):
    """Waits until a worker of the new version is alive.

    A function that was already disabled before the run is skipped, because it is not expected to have a worker.
    """

    role = Role.CONFIRM
    vouching = "If you know that those workers run the new code"
    version: Annotated[str | None, "The label that the worker must report. By default, any label passes."] = None
    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=2)

    def _are_up(self, ctx: Context) -> Check:
        expected, since = {row["function_name"] for row in self.rows(ctx, SQL["expected"])}, run_facts(ctx).heard_since
        idle = "Function {} is disabled, so no worker is expected. To start it: {}"
        return Check.worst(
            [
                ctx.target.confirmed(name, self.version, since)
                if name in expected
                else Check(Verdict.NOT_APPLICABLE, idle.format(name, ctx.target.how_to_enable(name)))
                for name in self.function
            ]
        )

    statements = Statements(
        requires=(SQL["functions_exist"],),
        turn=(Write(SQL["prompt_workers"]),),
        checks=(Ask(SQL["confirmed"], _are_up), Ask(SQL["started_after_deploy"])),
        patience=("timeout",),
    )

    def describe(self) -> str:
        worker = f"live {self.version} worker" if self.version else "live worker"
        return f"Wait up to {as_text(self.timeout)} for a {worker} of {listing(self.function)}"

    def describe_check(self) -> str:
        return "Such a worker is neither deprecated nor stopped, and has been heard from just now."

    def labels(self) -> Labels:
        return Labels(new=self.version)

    def preflight(self, ctx: Context) -> list[str]:
        warnings = super().preflight(ctx)
        if self.version and Feature.VERSIONS not in ctx.target.features:
            warnings.append(f"Version {self.version} cannot be checked: {ctx.target.name} has no {Feature.VERSIONS}.")
        return warnings

    def check(self, ctx: Context) -> Check:
        ctx.target.require_functions(self.function)
        return super().check(ctx)

    def diagnose(self, ctx: Context) -> Sequence[str]:
        lines = ctx.target.diagnose(self.function)
        if self.version and any(version.retired for version in ctx.target.versions(self.function)):
            return [*lines, f"A retired version claims nothing: check that the new workers report {self.version}."]
        return lines
