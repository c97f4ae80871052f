"""Recording, fencing, pausing and restoring."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from drydock.db.errors import InvalidInputError
from drydock.engine.actions.base import DatabaseAction
from drydock.engine.journal.reading import Recorded
from drydock.engine.language.arguments import StepId
from drydock.engine.language.values import Names
from drydock.engine.steps.context import Context, Result, StepContext
from drydock.targets.model import Check, Feature, Setting, Value, Verdict
from drydock.wording import listing, sentence

NO_NAMES = Names(())


def spell(values: Mapping[Setting, Value], verb: str = "is") -> str:
    return "; ".join(f"{setting} {verb} {setting.spell(value)}" for setting, value in values.items())


def current(ctx: Context, settings: Iterable[Setting]) -> dict[Setting, Value]:
    return {setting: found.value for setting, found in ctx.target.read(list(settings)).items()}


def check_values(ctx: Context, wanted: Mapping[Setting, Value]) -> Check:
    readings = ctx.target.read(list(wanted)) if wanted else {}
    wrong = [f"{s} is {s.spell(r.value)}, set {r.attribution()}" for s, r in readings.items() if r.value != wanted[s]]
    return Check(Verdict.FAIL, sentence("; ".join(wrong))) if wrong else Check(Verdict.PASS, sentence(spell(wanted)))


def require_subjects(ctx: Context, settings: Iterable[Setting]) -> None:
    names = {(setting.field == "paused", setting.name) for setting in settings}
    ctx.target.require_functions(sorted(name for is_queue, name in names if not is_queue))
    if queues := sorted(name for is_queue, name in names if is_queue):
        ctx.target.require_queues(queues)


def is_within(step_id: str, source: str) -> bool:
    """Whether a planned step is `source`, a turn of its for_each or a part of its include."""
    return step_id == source or step_id.startswith((f"{source}[", f"{source}."))


@dataclass(frozen=True, kw_only=True)
class Record(DatabaseAction):
    """Notes whether functions are enabled and queues are paused, for `restore` and `abort`.

    Results: `enabled` and `paused`, each a mapping from name to value.
    """

    function: Annotated[Names, "The functions whose enabled flag to note."] = NO_NAMES
    queue: Annotated[Names, "The queues whose paused flag to note."] = NO_NAMES

    def __post_init__(self) -> None:
        if not self.function and not self.queue:
            raise InvalidInputError("record has nothing to record.", "Give it a function or a queue.")

    def describe(self) -> str:
        return f"Record the state of {listing(self.records())}"

    def describe_check(self) -> str:
        return "The journal holds a value for each."

    def needs(self) -> set[Feature]:
        return {Feature.PAUSING} if self.queue else set()

    def records(self) -> list[Setting]:
        return [Setting("enabled", name) for name in self.function] + [Setting("paused", name) for name in self.queue]

    def preflight(self, ctx: Context) -> list[str]:
        require_subjects(ctx, self.records())
        return [
            sentence(f"{setting} is already {setting.spell(found.value)}, set {found.attribution()}")
            for setting, found in ctx.target.read(self.records()).items()
            if setting.blocks_claims(found.value)
        ]

    def preview(self, ctx: Context) -> str:
        return spell(current(ctx, self.records()))

    def apply(self, ctx: StepContext) -> Result:
        found = ctx.settings.record(self.records())
        # An earlier step may have recorded them, and the run may have changed them since.
        recorded = ctx.recorded()
        ctx.remember(at_original=[str(setting) for setting in found if not recorded[setting].is_changed])
        output = {field: {s.name: v for s, v in found.items() if s.field == field} for field in ("enabled", "paused")}
        return Result(sentence(spell(found, "was found")), output)

    def verify(self, ctx: StepContext, result: Result) -> Check:
        return Check.that(set(self.records()) <= ctx.recorded().keys(), "All recorded.", "A value was not recorded.")


class SettingsAction(DatabaseAction):
    """Sets the values that `writes` names."""

    @abstractmethod
    def writes(self) -> Mapping[Setting, Value]: ...

    def describe_check(self) -> str:
        return sentence(f"read back, {spell(self.writes())}")

    def describe_undo(self) -> str:
        return "The recorded value is put back, unless someone else has changed it since."

    def preflight(self, ctx: Context) -> list[str]:
        require_subjects(ctx, self.writes())
        return []

    def preview(self, ctx: Context) -> str:
        return "it is so already" if current(ctx, self.writes()) == self.writes() else ""

    def apply(self, ctx: StepContext) -> Result:
        changed = ctx.settings.write(self.writes(), ctx.step_id)
        said = (spell({s: value}, "is now" if s in changed else "was already") for s, value in self.writes().items())
        return Result(sentence("; ".join(said)))

    def verify(self, ctx: StepContext, result: Result) -> Check:
        return check_values(ctx, self.writes())


@dataclass(frozen=True, kw_only=True)
class SetEnabled(SettingsAction):
    """Enables or disables functions. Disabling is the fence: it waits for claims under way, and none commits after."""

    function: Annotated[Names, "The functions."]
    value: Annotated[bool, "false fences them."]

    def describe(self) -> str:
        return f"Enable {listing(self.function)}" if self.value else f"Fence {listing(self.function)}: stop all claims"

    def preview(self, ctx: Context) -> str:
        return super().preview(ctx) or ("" if self.value else ctx.target.fence_effect)

    def writes(self) -> dict[Setting, Value]:
        return {Setting("enabled", name): self.value for name in self.function}


@dataclass(frozen=True, kw_only=True)
class SetPaused(SettingsAction):
    """Pauses or resumes queues. Pausing waits for claims under way; jobs can still be enqueued."""

    queue: Annotated[Names, "The queues."]
    value: Annotated[bool, "true pauses them."]

    def describe(self) -> str:
        return f"{'Pause' if self.value else 'Resume'} queue {listing(self.queue)}"

    def needs(self) -> set[Feature]:
        return {Feature.PAUSING}

    def writes(self) -> dict[Setting, Value]:
        return {Setting("paused", name): self.value for name in self.queue}


@dataclass(frozen=True, kw_only=True)
class Restore(DatabaseAction):
    """Puts back the values that a step recorded. If someone else has changed one meanwhile, the run stops and asks."""

    from_: Annotated[StepId, "The step that recorded them."]

    def describe(self) -> str:
        return f"Restore the values that step {self.from_} recorded"

    def describe_check(self) -> str:
        return "Read back, each value is the recorded one."

    def describe_undo(self) -> str:
        return "There is nothing to undo: the values are the recorded ones."

    def restores(self) -> str:
        return self.from_

    def apply(self, ctx: StepContext) -> Result:
        recorded = self._recorded(ctx)
        if not recorded:
            return Result(f"Step {self.from_} recorded nothing.", skipped=True)
        changed = ctx.settings.restore([each.setting for each in recorded])
        said = [
            f"{spell({each.setting: each.latest}, 'is left')}, as someone else set it"
            if each.released
            else spell({each.setting: each.original}, "is" if each.setting in changed else "stays")
            + ", as it was found"
            for each in recorded
        ]
        return Result(sentence("; ".join(said)))

    def verify(self, ctx: StepContext, result: Result) -> Check:
        return check_values(ctx, {each.setting: each.original for each in self._recorded(ctx) if not each.released})

    def _recorded(self, ctx: Context) -> list[Recorded]:
        sources = (step for step in ctx.done_steps("record") if is_within(step.id, self.from_))
        named = {setting for step in sources for setting in step.memo["at_original"]}
        return [r for r in ctx.recorded().values() if is_within(r.recorded_by, self.from_) or str(r.setting) in named]
