"""A new version beside the old one: letting it in, judging it, and barring it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.engine.actions.base import Action, Checking
from drydock.engine.actions.state import SettingsAction, check_values, current
from drydock.engine.actions.workers import Retire
from drydock.engine.journal.settings import Conflict
from drydock.engine.language.values import Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.jobs import Trial, shares_of
from drydock.targets.model import Check, Feature, Setting, Value, Verdict, Worker, function_subject, spell_workers
from drydock.wording import count, listing

_CLOCK_DRIFT = timedelta(milliseconds=100)
"""The wait ends by this machine's clock, and its last look is recognised by the database's."""
_FALL_BACK = "Retires the new version, unless it has already taken over or nothing else could run the jobs."


@dataclass(frozen=True, kw_only=True)
class _OnVersion(Action):
    function: Annotated[str, "The function."]
    version: Annotated[str, "The new version."]

    @property
    def _share(self) -> Setting:
        return Setting("share", self.function, self.version)

    @property
    def _retired(self) -> Setting:
        return Setting("retired", self.function, self.version)

    def needs(self) -> set[Feature]:
        return {Feature.CLAIM_SHARES}

    def subjects(self) -> list[str]:
        return [function_subject(self.function)]

    def preflight(self, ctx: Context) -> list[str]:
        ctx.target.require_functions([self.function])
        ctx.target.require_label(self.version)
        return []

    def _workers(self, ctx: Context, *, new: bool) -> list[Worker]:
        return [w for w in ctx.target.workers([self.function]) if w.alive and (w.version == self.version) == new]

    def _is_idle_on_purpose(self, ctx: Context) -> bool:
        """Found disabled, and still so. Someone who disables it during the run may be stopping the new version."""
        flag = Setting("enabled", self.function)
        recorded = ctx.recorded().get(flag)
        return recorded is not None and not recorded.original and not current(ctx, [flag])[flag]

    def _fall_back(self, ctx: StepContext, *, condemned: bool) -> Undone | None:
        """Inside a transaction. Returns None if an undo before this one has barred the version already."""
        recorded = ctx.recorded()
        if self._retired in recorded and recorded[self._retired].released:
            return None
        replaced = [s for s in recorded if (s.field, s.name) == ("retired", self.function) and s != self._retired]
        if replaced:
            # At once, so that the old workers which an undo command starts are let in.
            ctx.settings.restore(replaced)
            return self._spare(ctx, "it had taken over. The old version may claim again too")
        versions = ctx.target.versions([self.function])
        old = [
            each.label for each in versions if each.last_started_at and not each.retired and each.label != self.version
        ]
        alive = self._workers(ctx, new=False)
        if not old or not (alive or condemned or current(ctx, [self._share])[self._share] is not None):
            return self._spare(ctx, "no other version is there to run the jobs")
        self._bar(ctx)
        if alive:
            return Undone(f"Retired {self.version}. The work stays with {spell_workers(alive)}.")
        return Undone(f"Retired {self.version}. No worker of {listing(old)} is alive: jobs wait until one is.", False)

    def _bar(self, ctx: StepContext) -> None:
        """Putting the share back is not enough: without a share, the version would claim all that it can."""
        found = ctx.target.read([self._retired], lock=True)[self._retired]
        recorded = ctx.recorded().get(self._retired)
        if recorded and recorded.revision != found.revision and recorded.latest == found.value:
            # The flag has one revision with the share, and whoever changed the share did not mean to keep it in.
            ctx.settings.overrule(Conflict(self._retired, found, True))
        ctx.settings.write({self._retired: True}, "rolled back")
        ctx.settings.release(self._retired, "it was rolled back")

    def _spare(self, ctx: StepContext, reason: str) -> Undone:
        if self._retired in ctx.recorded():
            ctx.settings.release(self._retired, "its workers have the work")
        return Undone(f"{self.version} may go on claiming: {reason}.", complete=False)


def _require_fraction(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value <= 1:
        raise InvalidInputError(f"The {name} {value:g} is not between 0 and 1.", "Write it like 0.05 or 5%.")


@dataclass(frozen=True, kw_only=True)
class SetShare(_OnVersion, SettingsAction):
    """Gives a version a fraction of first attempts, wherever an unrestricted version is alive to take the rest."""

    share: Annotated[float | None, "From 0 to 1. Without it, the version is unrestricted."] = None

    def __post_init__(self) -> None:
        _require_fraction("share", self.share)

    def describe(self) -> str:
        amount = "without restriction" if self.share is None else f"{_percent(self.share)} of the jobs"
        return f"Let {self.function} {self.version} claim {amount}"

    def writes(self) -> dict[Setting, Value]:
        return {self._share: self.share}

    def preview(self, ctx: Context) -> str:
        return ""


@dataclass(frozen=True, kw_only=True)
class Admit(SetShare):
    """Puts a version on trial before it is deployed: sets its share, and lets it in again if it was retired.

    Once a later step has started, `abort` retires the version, so that neither its workers nor slow starters claim.
    """

    def describe(self) -> str:
        held = "" if self.share is None else f", with {_percent(self.share)} of the jobs"
        return f"Admit {self.function} {self.version} on trial{held}"

    def describe_undo(self) -> str:
        return _FALL_BACK

    def preflight(self, ctx: Context) -> list[str]:
        return Retire(function=Names((self.function,)), keep=self.version).preflight(ctx)

    def apply(self, ctx: StepContext) -> Result:
        wanted: dict[Setting, Value] = {self._share: self.share, self._retired: False}
        found = current(ctx, wanted)
        ctx.settings.write({s: value for s, value in wanted.items() if found[s] != value}, ctx.step_id)
        again = ", and no longer retired" if found[self._retired] else ""
        return Result(f"{self.version} is {self._share.spell(self.share)}{again}.")

    def verify(self, ctx: StepContext, result: Result) -> Check:
        return check_values(ctx, {self._share: self.share, self._retired: False})

    def revert(self, ctx: StepContext) -> Undone | None:
        started = [step.id for step in ctx.session.history.steps(ctx.journal.run_id) if step.started_at]
        return None if started[-1] == ctx.step_id else self._fall_back(ctx, condemned=False)


@dataclass(frozen=True, kw_only=True)
class MakeRoom(_OnVersion, Checking):
    """If no worker of the new version appears, tells one old worker to exit, provided that others serve its queues.

    A supervisor that keeps a fixed number of workers then starts the new code in its place.
    """

    after: Annotated[timedelta, "How long to wait for a new worker first."] = timedelta(seconds=15)

    def describe(self) -> str:
        return f"If no {self.version} worker appears in {as_text(self.after)}, tell one old worker to make room"

    def describe_check(self) -> str:
        return "Each queue keeps a live worker."

    def describe_undo(self) -> str:
        return "A worker that was told to exit does so for good."

    def patience(self) -> timedelta:
        return self.after

    def check(self, ctx: Context) -> Check:
        if self._is_idle_on_purpose(ctx):
            return Check(Verdict.NOT_APPLICABLE, f"Function {self.function} is disabled, so no worker is expected.")
        new = self._workers(ctx, new=True)
        return Check.that(bool(new), f"No room is needed for {spell_workers(new)}.", f"No {self.version} worker yet.")

    def execute(self, ctx: StepContext) -> None:
        try:
            super().execute(ctx)
        except StepFailure:
            with ctx.transaction():
                ctx.finish(self._send_one_away(ctx))

    def undo(self, ctx: StepContext) -> None:
        if name := ctx.record.output.get("worker"):
            ctx.finish_undo(Undone(f"Worker {name} exits for good; whatever supervises it must start another.", False))

    def _send_one_away(self, ctx: StepContext) -> Result:
        old = self._workers(ctx, new=False)
        for worker in sorted(old, key=lambda each: each.running):
            if any(set(worker.queues) <= set(other.queues) for other in old if other is not worker):
                shares_of(ctx.target).deprecate_one(self.function, worker.id)
                return Result(f"Told worker {worker} ({worker.version}) to exit.", {"worker": worker.name})
        return Result(f"No old worker can be spared, so a {self.version} worker must be started.", skipped=True)


@dataclass(frozen=True, kw_only=True)
class Prove(_OnVersion, Checking):
    """Watches a new version, and compares its claims with the other versions'.

    It passes once a new worker has stayed up for `watch`, each side has `samples`, the claims made until then have
    ended, and the share of them that did not succeed is within `tolerance` of the old. It fails as soon as the new
    version fails, puts off or hangs on more jobs than chance explains. Anything else is unknown.
    """

    share: Annotated[float | None, "First give the version this fraction of the jobs."] = None
    watch: Annotated[timedelta, "The least time to watch."] = timedelta(minutes=1)
    samples: Annotated[int, "The fewest finished attempts on each side. With 0, an idle version can pass."] = 50
    tolerance: Annotated[float, "How much higher the new failure rate may be: 2% lets 1% become 3%."] = 0.02
    timeout: Annotated[timedelta, "How much longer to wait for a verdict."] = timedelta(minutes=10)

    def __post_init__(self) -> None:
        _require_fraction("share", self.share)
        _require_fraction("tolerance", self.tolerance)
        if self.share in (0, 1):
            raise InvalidInputError("A share of 0% or 100% leaves nothing to compare.", "Give one in between.")
        if self.samples < (self.share is not None):
            raise InvalidInputError(f"{self.samples} samples are too few.", "Ask for at least 1.")

    def describe(self) -> str:
        given = "Watch" if self.share is None else f"Give {_percent(self.share)} of the jobs to"
        return f"{given} {self.function} {self.version} for {as_text(self.watch)}, and compare failure rates"

    def describe_check(self) -> str:
        enough = f", on at least {count(self.samples, 'attempt')} each" if self.samples else ""
        return (
            f"A {self.version} worker has stayed up, its jobs do not hang, and their failure rate is at most "
            f"{_percent(self.tolerance)} above the old version's{enough}."
        )

    def describe_undo(self) -> str:
        return _FALL_BACK

    def preflight(self, ctx: Context) -> list[str]:
        warnings = super().preflight(ctx)
        if self.samples and (obstacle := self._why_no_baseline(ctx)):
            raise DrydockError(
                f"There is nothing to compare {self.version} with: {obstacle}.",
                "Nothing was changed. Get the old version claiming first, or run update-workers.",
            )
        return warnings

    def patience(self) -> timedelta:
        return self.watch + self.timeout

    def execute(self, ctx: StepContext) -> None:
        if "since" not in ctx.memo:
            with ctx.transaction():
                ctx.settings.write({} if self.share is None else {self._share: self.share}, ctx.step_id)
                ctx.remember(since=ctx.session.now().isoformat())
        try:
            super().execute(ctx)
        except StepFailure:
            ctx.remember(failed=True)
            raise

    def check(self, ctx: Context) -> Check:
        if not self.samples and self._is_idle_on_purpose(ctx):
            return Check(
                Verdict.NOT_APPLICABLE, f"Function {self.function} is disabled, so {self.version} is unproven."
            )
        is_watching = "since" in ctx.memo
        since = datetime.fromisoformat(ctx.memo["since"]) if is_watching else ctx.began_at - self.watch
        trial = Trial(self.function, self.version, since, self.watch, self.samples, self.tolerance)
        is_last_look = not is_watching or ctx.session.now() + _CLOCK_DRIFT >= ctx.began_at + self.patience()
        return shares_of(ctx.target).judge(trial, is_last_look=is_last_look)

    def diagnose(self, ctx: Context) -> Sequence[str]:
        return ctx.target.diagnose([self.function])

    def undo(self, ctx: StepContext) -> None:
        """Before the deploy's undo, which may be slow or fail while a bad version goes on claiming."""
        with ctx.transaction():
            undone = self._fall_back(ctx, condemned=ctx.memo.get("failed", False))
            # That the version was spared is said once, by the step that admitted it.
            if undone and self._retired in ctx.recorded():
                ctx.finish_undo(undone)

    def _why_no_baseline(self, ctx: Context) -> str | None:
        if not all(current(ctx, [Setting("enabled", self.function)]).values()):
            return f"{self.function} is disabled"
        queues = sorted({queue for worker in self._workers(ctx, new=False) for queue in worker.queues})
        if not queues:
            return f"{self.function} has no live worker of another version"
        paused = current(ctx, [Setting("paused", queue) for queue in queues])
        return f"queue {listing(queues)} is paused" if all(paused.values()) else None


def _percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%"
