"""Which fences and pauses are up after each of a series of steps, as far as their arguments tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from drydock.engine.actions.base import Action, Role
from drydock.engine.actions.state import is_within
from drydock.targets.model import Setting, Value

Done = tuple[str, Action]
"""A finished step's id and action."""


@dataclass
class Fences:
    up: dict[Setting, Value] = field(default_factory=dict)
    recorders: dict[Setting, list[str]] = field(default_factory=dict)
    """The steps that saw a setting at its original value. A restore from any of them puts that back."""
    _changed: set[Setting] = field(default_factory=set)

    def follow(self, step_id: str, action: Action) -> set[Setting]:
        """Returns the settings on which the step leaves no fence of the run's."""
        writes, source = action.writes(), action.restores()
        for setting in set(action.records()) - self._changed:
            self.recorders.setdefault(setting, []).append(step_id)
        for setting in writes:
            self.recorders.setdefault(setting, [step_id])
        restored = {s for s, ids in self.recorders.items() if source and any(is_within(each, source) for each in ids)}
        raised = {setting: value for setting, value in writes.items() if setting.blocks_claims(value)}
        freed = restored | (writes.keys() - raised.keys())
        self._changed = (self._changed | writes.keys()) - restored
        self.up = {setting: value for setting, value in self.up.items() if setting not in freed} | raised
        return freed


@dataclass
class Standing:
    fences: dict[Setting, Value]
    steps: list[Done]
    """The fences, deprecations and drains that would have to be done again."""


def standing_after(done: Sequence[Done]) -> Standing:
    fences = Fences()
    steps: list[Done] = []
    for step_id, action in done:
        were_up = fences.up
        freed = {setting.subject for setting in fences.follow(step_id, action) if setting in were_up}
        steps = [each for each in steps if freed.isdisjoint(each[1].subjects())]
        if fences.up.keys() & action.writes().keys() or (fences.up and action.role in (Role.DEPRECATE, Role.DRAIN)):
            steps.append((step_id, action))
    return Standing(fences.up, steps)
