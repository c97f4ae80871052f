"""Deprecating, draining, retiring and confirming workers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from drydock.db.errors import InvalidInputError
from drydock.engine.actions.base import Action, Checking, DatabaseAction, Labels, Role, with_vouching_hint
from drydock.engine.actions.state import NO_NAMES, check_values
from drydock.engine.language.values import Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.model import (
    Check,
    Feature,
    Setting,
    Value,
    Verdict,
    function_subject,
    queue_subject,
    spell_workers,
)
from drydock.wording import count, listing

_JUST_BEFORE = timedelta(milliseconds=250)
"""A worker that answered the step before this one was heard recently enough."""


@dataclass(frozen=True, kw_only=True)
class OnFunctions(Action):
    """Holds the functions that it names, and has preflight refuse one that does not exist."""

    function: Annotated[Names, "The functions."]

    def subjects(self) -> list[str]:
        return [function_subject(name) for name in self.function]

    def preflight(self, ctx: Context) -> list[str]:
        ctx.target.require_functions(self.function)
        return []


@dataclass(frozen=True, kw_only=True)
class Deprecate(OnFunctions, DatabaseAction):
    """Tells the present workers to finish the jobs that they hold and exit. Results: `workers`, their ids."""

    role = Role.DEPRECATE
    version: Annotated[str | None, "Only the workers of this version."] = None
    keep: Annotated[str | None, "Spare the workers of this version."] = None
    patience: Annotated[
        timedelta, "Where a fence stops no claims, as on pgflow: how long they may go on while a drain could not end."
    ] = timedelta(minutes=2)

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
        return spell_workers(w for w in told if self.version in (None, w.version) and (w.version or "") != self.keep)

    def execute(self, ctx: StepContext) -> None:
        # This only shortens the stop in claims. The drain is what makes it safe, so it goes on when time is up.
        deadline = time.monotonic() + self.patience.total_seconds()
        while (looked_at := time.monotonic()) < deadline:
            with ctx.transaction():
                check = ctx.target.ready_to_deprecate(self.function, ctx.began_at).given(ctx.operator.vouched)
            if check.passed:
                break
            ctx.progress(with_vouching_hint(check, Checking.vouching))
            time.sleep(max(ctx.options.poll_interval, time.monotonic() - looked_at))
        super().execute(ctx)

    def apply(self, ctx: StepContext) -> Result:
        present = self.preview(ctx)
        deprecation = ctx.target.deprecate(self.function, only=self.version, spare=self.keep)
        return Result(f"Deprecated {present}.", deprecation)

    def verify(self, ctx: StepContext, result: Result) -> Check:
        told = set(result.output["workers"])
        alive = [str(worker) for worker in ctx.target.workers(self.function) if worker.alive and worker.id in told]
        return Check.that(not alive, "All are deprecated.", f"Still not deprecated: {listing(alive)}.")

    def revert(self, ctx: StepContext) -> Undone | None:
        if ctx.record.output["workers"]:
            renewal = ctx.target.after_deprecation(self.function)
            words = f". {renewal}" if renewal else "; whatever supervises them must start new ones."
            return Undone(f"Deprecated workers exit for good{words}", False)
        return None


@dataclass(frozen=True, kw_only=True)
class Drain(OnFunctions, Checking):
    """Waits until no job is running. Jobs that are ready or scheduled do not count: they wait for the next worker.

    Of a function that is not fenced, it waits for the workers that the run deprecated.
    """

    role = Role.DRAIN
    function: Annotated[Names, "Wait for the jobs that these functions' workers hold."] = NO_NAMES
    queue: Annotated[Names, "Wait for the running jobs of these queues."] = NO_NAMES
    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=10)

    def __post_init__(self) -> None:
        if not self.function and not self.queue:
            raise InvalidInputError("drain has nothing to drain.", "Give it a function or a queue.")

    def describe(self) -> str:
        return f"Wait up to {as_text(self.timeout)} for the running jobs of {listing(self.subjects())}"

    def describe_check(self) -> str:
        return "No job is running. A job whose worker has gone silent counts until its lease has expired."

    def needs(self) -> set[Feature]:
        return {Feature.PAUSING} if self.queue else set()

    def subjects(self) -> list[str]:
        return [*super().subjects(), *map(queue_subject, self.queue)]

    def preflight(self, ctx: Context) -> list[str]:
        if self.queue:
            ctx.target.require_queues(self.queue)
        return super().preflight(ctx)

    def preview(self, ctx: Context) -> str:
        return f"{count(self.check(ctx).remaining or 0, 'job')} running"

    def patience(self) -> timedelta:
        return self.timeout

    def before_each_look(self, ctx: StepContext) -> None:
        with ctx.transaction():
            ctx.target.assist_drain(self.function, self.queue)

    def check(self, ctx: Context) -> Check:
        deprecations = [step.output for step in ctx.done_steps("deprecate")]
        checks = [ctx.target.drained(self.function, deprecations)] if self.function else []
        return Check.worst([*checks, *([ctx.target.queues_drained(self.queue)] if self.queue else [])])

    def diagnose(self, ctx: Context) -> Sequence[str]:
        return ctx.target.diagnose(self.function) if self.function else ()

    def still_holds(self, ctx: Context) -> Check:
        return self.check(ctx).given(
            [name for step in ctx.done_steps("drain") for name in step.memo.get("vouched", ())]
        )


@dataclass(frozen=True, kw_only=True)
class Retire(OnFunctions, DatabaseAction):
    """Bars every version that the functions have had, but one, from claiming. Results: `retired`, the labels.

    This is what keeps out an old worker that starts late. The label to keep is admitted if it was retired before.
    """

    role = Role.RETIRE
    keep: Annotated[str | None, "The version that may go on claiming. Without it, all are retired."] = None

    def describe(self) -> str:
        return f"Retire every version of {listing(self.function)}" + (f" but {self.keep}" if self.keep else "")

    def describe_check(self) -> str:
        return "Read back, every other known version is retired."

    def describe_undo(self) -> str:
        return "Each version is put back as it was."

    def labels(self) -> Labels:
        return Labels(new=self.keep)

    def preflight(self, ctx: Context) -> list[str]:
        warnings = super().preflight(ctx)
        if self.keep and Feature.VERSIONS in ctx.target.features:
            ctx.target.require_label(self.keep)
        for name in self.function:
            if self.keep in running_labels(ctx, name):
                raise InvalidInputError(
                    f"{name} is already running version {self.keep}, so old and new workers could not be told apart.",
                    "Give the new code a label of its own. To restart the same code, run restart-workers.",
                )
        return warnings

    def preview(self, ctx: Context) -> str:
        if Feature.VERSIONS not in ctx.target.features:
            return f"not applicable: {ctx.target.name} has no {Feature.VERSIONS}"
        labels = {setting.version for setting, retired in self._changes(ctx).items() if retired}
        return f"would retire {listing(sorted(labels)) or 'nothing'}"

    def apply(self, ctx: StepContext) -> Result:
        if Feature.VERSIONS not in ctx.target.features:
            return Result(f"Not applicable: {ctx.target.name} has no {Feature.VERSIONS}.", {"retired": []}, True)
        self._require_successors(ctx)
        changes = self._changes(ctx)
        ctx.settings.write(changes, ctx.step_id)
        retired = sorted({setting.version for setting in changes if changes[setting]})
        kept = f"; {self.keep} may claim" if self.keep else ""
        return Result(f"Retired {listing(retired) or 'nothing new'}{kept}.", {"retired": retired})

    def verify(self, ctx: StepContext, result: Result) -> Check:
        return check_values(ctx, self._changes(ctx))

    def _require_successors(self, ctx: Context) -> None:
        """The workers that an earlier confirm saw may have died since, as while the run lay abandoned."""
        if not self.keep or not ctx.done_steps("confirm"):
            return
        for name in self.function:
            claiming = {worker.version for worker in ctx.target.workers([name]) if worker.state == "active"}
            if claiming and self.keep not in claiming:
                raise StepFailure(
                    f"{name} has no live {self.keep} worker any more, so nothing was retired.",
                    remedy="The old workers are still claiming. Start a new worker, then resume.",
                )

    def _changes(self, ctx: Context) -> dict[Setting, Value]:
        """Only what has to change, so that a long history of versions is not recorded again at each rollout."""
        return {
            Setting("retired", version.function, version.label): version.label != self.keep
            for version in ctx.target.versions(self.function)
            if version.retired == (version.label == self.keep)
        }


def running_labels(ctx: Context, function: str) -> set[str]:
    """The live workers' labels or, with none alive, the last that ran."""
    alive = {worker.version for worker in ctx.target.workers([function]) if worker.alive and worker.version}
    versions = ctx.target.versions([function])
    started = [(each.last_started_at, each.label) for each in versions if each.last_started_at and not each.retired]
    return alive or ({max(started)[1]} if started else set())


@dataclass(frozen=True, kw_only=True)
class Confirm(OnFunctions, Checking):
    """Waits for a live worker of the new version. A function that was found disabled has none, and is passed over."""

    role = Role.CONFIRM
    vouching = "If you know that those workers run the new code"
    version: Annotated[str | None, "The label that the worker must report. Without it, any will do."] = None
    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=2)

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

    def patience(self) -> timedelta:
        return self.timeout

    def check(self, ctx: Context) -> Check:
        recorded = ctx.recorded()
        checks = []
        for setting, found in ctx.target.read([Setting("enabled", name) for name in self.function]).items():
            fenced_by_this_run = setting in recorded and recorded[setting].is_changed
            if found.value or fenced_by_this_run:
                checks.append(ctx.target.confirmed(setting.name, self.version, ctx.began_at - _JUST_BEFORE))
                checks += _doubt_early_workers(ctx, setting.name)
            else:
                words = f"Function {setting.name} is disabled, so no worker is expected. To start it:"
                checks.append(Check(Verdict.NOT_APPLICABLE, f"{words} {ctx.target.how_to_enable(setting.name)}"))
        return Check.worst(checks)

    def diagnose(self, ctx: Context) -> Sequence[str]:
        lines = ctx.target.diagnose(self.function)
        if self.version and any(version.retired for version in ctx.target.versions(self.function)):
            return [*lines, f"A retired version claims nothing: check that the new workers report {self.version}."]
        return lines


def _doubt_early_workers(ctx: Context, function: str) -> list[Check]:
    """Without labels, only the time at which a worker started tells new code from old."""
    if Feature.VERSIONS in ctx.target.features:
        return []
    ends = [step.finished_at for step in ctx.done_steps("deploy") if step.finished_at]
    early = (
        [w.name for w in ctx.target.workers([function]) if w.state != "deprecated" and w.started_at < ends[-1]]
        if ends
        else []
    )
    summary = (
        f"Worker {listing(early)} of {function} started before the deploy ended, and may run old code: restart it."
    )
    return [Check(Verdict.UNKNOWN, summary, doubts=tuple(early))] if early else []
