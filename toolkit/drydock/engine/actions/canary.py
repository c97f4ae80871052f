"""A new version beside the old one: letting it in, judging it, and barring it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from drydock.engine.actions.sql_actions import Changes, SqlAction, SqlChange, SqlCheck
from drydock.engine.actions.state import SettingsAction
from drydock.engine.actions.statements import SQL, Ask, Assign, Note, Progress, Set, Statements, Write
from drydock.engine.journal.settings import Conflict
from drydock.engine.language.arguments import FRACTION, Range
from drydock.engine.language.values import as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.model import Feature, Setting, Value, Verdict, spell_workers
from drydock.wording import count, listing

_NAMES_ARE_RIGHT = (SQL["functions_exist"], SQL["label_is_valid"])
_FALL_BACK = "Retires the new version, unless it has already taken over or nothing else could run the jobs."


@dataclass(frozen=True, kw_only=True)
class _OnVersion(SqlAction):
    holds = (("function", "function"),)
    function: Annotated[str, "The function."]
    version: Annotated[str, "The new version."]

    @property
    def _share(self) -> Setting:
        return Setting("share", self.function, self.version)

    @property
    def _retired(self) -> Setting:
        return Setting("retired", self.function, self.version)

    def needs(self) -> set[Feature]:
        return {Feature.VERSIONS}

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
        if not self.rows(ctx, SQL["rollback"].given(has_failed=condemned)):
            return self._spare(ctx, "no other version is there to run the jobs")
        old = [row["version"] for row in self.rows(ctx, SQL["other_versions"])]
        alive = [each for each in ctx.target.workers([self.function]) if each.alive and each.version != self.version]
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


@dataclass(frozen=True, kw_only=True)
class SetShare(_OnVersion, SettingsAction):
    """Limits a version to a fraction of the jobs' first attempts.

    The limit applies only where a version with no limit has a live worker to take the other jobs.
    """

    share: Annotated[float | None, "The fraction, from 0 to 1. By default, there is no limit.", FRACTION] = None
    statements = Statements(requires=_NAMES_ARE_RIGHT, closing=(Assign("share", "function", "share", "version"),))

    def needs(self) -> set[Feature]:
        return {Feature.CLAIM_SHARES}

    def describe(self) -> str:
        amount = "without restriction" if self.share is None else f"{_percent(self.share)} of the jobs"
        return f"Let {self.function} {self.version} claim {amount}"

    def preview(self, ctx: Context) -> str:
        return ""


@dataclass(frozen=True, kw_only=True)
class Admit(SetShare):
    """Puts a version on trial before it is deployed.

    The step sets the version's share of the jobs, and lets it claim again if it was retired. Once a later step has
    started, `abort` retires the version, so that its workers cannot claim even if they start late.
    """

    statements = Statements(
        requires=(*_NAMES_ARE_RIGHT, SQL["label_is_new"]),
        closing=(Set("share", SQL["new_share"]), Set("retired", SQL["readmission"])),
        fall_back=Set("retired", SQL["rollback"].given(has_failed=False)),
    )

    def describe(self) -> str:
        held = "" if self.share is None else f", with {_percent(self.share)} of the jobs"
        return f"Admit {self.function} {self.version} on trial{held}"

    def describe_undo(self) -> str:
        return _FALL_BACK

    def needs(self) -> set[Feature]:
        return {Feature.VERSIONS} if self.share is None else {Feature.CLAIM_SHARES}

    def writes(self) -> dict[Setting, Value]:
        return {self._share: self.share}

    def report(self, ctx: StepContext, done: Changes) -> Result:
        again = ", and no longer retired" if self._retired in done.settings else ""
        return Result(f"{self.version} is {self._share.spell(self.share)}{again}.")

    def revert(self, ctx: StepContext) -> Undone | None:
        started = [step.id for step in ctx.session.history.steps(ctx.journal.run_id) if step.started_at]
        return None if started[-1] == ctx.step_id else self._fall_back(ctx, condemned=False)


@dataclass(frozen=True, kw_only=True)
class MakeRoom(_OnVersion, SqlChange):
    """Tells one old worker to exit if no worker of the new version has appeared.

    A supervisor that keeps a fixed number of workers then starts the new code in its place. An old worker is chosen
    only if other workers serve its queues.
    """

    after: Annotated[timedelta, "How long to wait for a new worker first."] = timedelta(seconds=15)
    statements = Statements(
        requires=_NAMES_ARE_RIGHT,
        only_with=frozenset({Feature.DEPRECATING}),
        checks=(Ask(SQL["new_worker_is_up"]),),
        patience=("after",),
        only_delays=True,
        closing=(Write(SQL["deprecate_spare_worker"]),),
    )

    def describe(self) -> str:
        return f"If no {self.version} worker appears in {as_text(self.after)}, tell one old worker to make room"

    def describe_check(self) -> str:
        return "Each queue keeps a live worker."

    def describe_undo(self) -> str:
        return "A worker that was told to exit does so for good."

    def report(self, ctx: StepContext, done: Changes) -> Result:
        for told in done.rows:
            name = f"{told['name']} pid {told['pid']}" if told["pid"] else told["name"]
            return Result(f"Told worker {name} ({told['version']}) to exit.", {"worker": told["name"]})
        if (check := self.look(ctx)).passed:
            return Result(check.summary, skipped=check.verdict is Verdict.NOT_APPLICABLE)
        return Result(f"No old worker can be spared, so a {self.version} worker must be started.", skipped=True)

    def undo(self, ctx: StepContext) -> None:
        if name := ctx.record.output.get("worker"):
            ctx.finish_undo(Undone(f"Worker {name} exits for good; whatever supervises it must start another.", False))


class _Watching(Progress):
    since: datetime


@dataclass(frozen=True, kw_only=True)
class Prove(_OnVersion, SqlCheck):
    """Watches a new version, and compares how often its jobs fail with how often the other versions' jobs do.

    The step passes when all of these are true:

    - A new worker has stayed up for `watch`.
    - The new version and the old each have at least `samples` finished attempts.
    - The jobs that were claimed until then have ended.
    - The new version's rate of unsuccessful attempts is at most `tolerance` above the old rate.

    It fails as soon as the new version fails, postpones or hangs on more jobs than chance explains. In any other case
    the result is unknown, and the step goes on waiting until its timeout.
    """

    share: Annotated[
        float | None,
        "First give the version this fraction of the jobs.",
        Range(0, 1, "A share of 0% or 100% leaves nothing to compare. Write it like 0.05 or 5%.", is_open=True),
    ] = None
    watch: Annotated[timedelta, "How long a new worker must stay up."] = timedelta(minutes=1)
    samples: Annotated[
        int,
        "How many finished attempts each side needs. With 0, an idle version can pass.",
        Range(0, 10**9, "Use 0 or more."),
    ] = 50
    tolerance: Annotated[float, "How much higher the new failure rate may be: 2% lets 1% become 3%.", FRACTION] = 0.02
    timeout: Annotated[timedelta, "How long to wait for a result after `watch`."] = timedelta(minutes=10)
    statements = Statements(
        requires=(SQL["has_samples"], *_NAMES_ARE_RIGHT, SQL["has_baseline"]),
        opening=(Assign("share", "function", "share", "version", only_if_given=True), Note(SQL["note_since"])),
        turn=(Write(SQL["prompt_workers"]),),
        checks=(Ask(SQL["is_proven"]),),
        patience=("watch", "timeout"),
        fall_back=Set("retired", SQL["rollback"].given(has_failed=True)),
        progress=_Watching,
    )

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

    def needs(self) -> set[Feature]:
        return {Feature.CLAIM_SHARES} if self.samples or self.share is not None else {Feature.VERSIONS}

    def values(self, ctx: Context) -> dict[str, object]:
        """Under `preflight` it judges the time just past."""
        return {"since": ctx.began_at - self.watch} | super().values(ctx)

    def execute(self, ctx: StepContext) -> None:
        try:
            super().execute(ctx)
        except StepFailure:
            ctx.remember(failed=True)
            raise

    def diagnose(self, ctx: Context) -> Sequence[str]:
        return ctx.target.diagnose([self.function])

    def undo(self, ctx: StepContext) -> None:
        """Before the deploy's undo, which may be slow or fail while a bad version goes on claiming."""
        with ctx.transaction():
            undone = self._fall_back(ctx, condemned=ctx.memo.get("failed", False))
            # That the version was spared is said once, by the step that admitted it.
            if undone and self._retired in ctx.recorded():
                ctx.finish_undo(undone)


def _percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%"
