"""Recording, fencing, pausing and restoring."""

from dataclasses import dataclass
from typing import Annotated

from drydock.engine.actions.base import DatabaseAction, Role
from drydock.engine.actions.sql_actions import SqlChange, check_values, current, spell
from drydock.engine.actions.statements import SQL, Assign, RecordSettings, RestoreSettings, Statements
from drydock.engine.journal.reading import Recorded
from drydock.engine.language.arguments import StepId
from drydock.engine.language.values import NO_NAMES, Names
from drydock.engine.steps.context import Context, Result, StepContext
from drydock.targets.model import Check, Feature, Setting
from drydock.wording import listing, sentence


def is_within(step_id: str, source: str) -> bool:
    """Whether a planned step is `source`, a turn of its for_each or a part of its include."""
    return step_id == source or step_id.startswith((f"{source}[", f"{source}."))


@dataclass(frozen=True, kw_only=True)
class Record(SqlChange):
    """Saves whether functions are enabled and queues are paused, so that `restore` and `abort` can put that back.

    Results: `enabled` and `paused`. Each maps a name to the value that was saved.
    """

    role = Role.RECORD
    holds = (("function", "function"), ("queue", "queue"))
    one_of = ("function", "queue")
    function: Annotated[Names, "Save whether these functions are enabled."] = NO_NAMES
    queue: Annotated[Names, "Save whether these queues are paused."] = NO_NAMES
    statements = Statements(requires=(SQL["functions_exist"], SQL["queues_exist"]), language=RecordSettings())

    def describe(self) -> str:
        return f"Record the state of {listing(self.records())}"

    def describe_check(self) -> str:
        return "The journal holds a value for each."

    def needs(self) -> set[Feature]:
        return {Feature.PAUSING} if self.queue else {Feature.FENCING}

    def records(self) -> list[Setting]:
        return [Setting("enabled", name) for name in self.function] + [Setting("paused", name) for name in self.queue]

    def preflight(self, ctx: Context) -> list[str]:
        super().preflight(ctx)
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


class SettingsAction(SqlChange):
    def describe_check(self) -> str:
        return sentence(f"read back, {spell(self.writes())}")

    def describe_undo(self) -> str:
        return "The recorded value is put back, unless someone else has changed it since."

    def preview(self, ctx: Context) -> str:
        return "it is so already" if current(ctx, self.writes()) == self.writes() else ""


@dataclass(frozen=True, kw_only=True)
class SetEnabled(SettingsAction):
    """Enables or disables functions.

    Disabling a function fences it. The step waits for claims that are under way, and no claim commits after it.
    """

    holds = (("function", "function"),)
    function: Annotated[Names, "The functions."]
    value: Annotated[bool, "`true` enables the functions, and `false` disables them."]
    statements = Statements(requires=(SQL["functions_exist"],), closing=(Assign("enabled", "function", "value"),))

    def describe(self) -> str:
        return f"Enable {listing(self.function)}" if self.value else f"Fence {listing(self.function)} by disabling it"

    def preview(self, ctx: Context) -> str:
        return super().preview(ctx) or ("" if self.value else ctx.target.fence_effect)

    def needs(self) -> set[Feature]:
        return {Feature.FENCING}


@dataclass(frozen=True, kw_only=True)
class SetPaused(SettingsAction):
    """Pauses or resumes queues.

    Pausing waits for claims that are under way. Jobs can still be enqueued in a paused queue.
    """

    holds = (("queue", "queue"),)
    queue: Annotated[Names, "The queues."]
    value: Annotated[bool, "`true` pauses the queues, and `false` resumes them."]
    statements = Statements(
        requires=(SQL["queues_exist"],), warns=(SQL["pause_is_narrow"],), closing=(Assign("paused", "queue", "value"),)
    )

    def describe(self) -> str:
        return f"{'Pause' if self.value else 'Resume'} queue {listing(self.queue)}"

    def needs(self) -> set[Feature]:
        return {Feature.PAUSING}


@dataclass(frozen=True, kw_only=True)
class Restore(DatabaseAction):
    """Puts back the values that an earlier step recorded.

    If someone else has changed one of them during the run, the run stops and asks which value to keep.
    """

    from_: Annotated[StepId, "The step that recorded the values."]
    statements = Statements(language=RestoreSettings())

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
        sources = (step for step in ctx.done_steps(Role.RECORD) if is_within(step.id, self.from_))
        named = {setting for step in sources for setting in step.memo["at_original"]}
        return [r for r in ctx.recorded().values() if is_within(r.recorded_by, self.from_) or str(r.setting) in named]
