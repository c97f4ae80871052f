"""An open run that nobody is executing, and how it is taken over."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import psycopg

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.engine.execution.roll import recall_roll
from drydock.engine.execution.sessions import Sessions
from drydock.engine.execution.summing_up import sum_up_previews
from drydock.engine.journal.lease import await_silence
from drydock.engine.journal.reading import Run, StepRecord
from drydock.engine.journal.shared_runs import find_parts
from drydock.engine.journal.writing import Journal
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import Given
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.planning import run_inputs
from drydock.engine.planning.changed_params import require_full_effect, require_no_approval_of
from drydock.engine.planning.plan import Plan
from drydock.engine.steps.events import Notice
from drydock.engine.steps.inherited import recall_environment
from drydock.engine.steps.operator import Operator, Preview, PreviewedStep

Verb = Literal["resume", "abort"]


class IdleRun:
    """As the journals have it."""

    def __init__(self, sessions: Sessions, run_id: int | None, operator: Operator) -> None:
        self._sessions, self.roll = sessions, recall_roll(sessions, run_id)
        self.id = self.roll.run_id
        self.names = [name for wave in self.roll.waves for name in wave if name in sessions.names]
        opened = [name for name in self.names if name not in self.roll.unopened]
        seen = sessions.each(lambda name: sessions[name].history.open_run(self.id), opened)
        if executor := next(filter(None, (run.executor for run in seen.values())), None):
            operator.notify(Notice(f"Run {self.id} was last executed by {executor}. Checking that it has gone."))
            self._await_silence([name for name in opened if seen[name].executor])
        self._first = sessions[opened[0]]
        sessions.each(lambda name: sessions[name].use_target(seen[opened[0]].target))
        runs = sessions.each(lambda name: sessions[name].history.open_run(self.id), opened)
        self.run: Run = runs[opened[0]]
        self.is_half_undone = not {"aborting", "aborted"}.isdisjoint(
            {*self.roll.statuses, *(r.status for r in runs.values())}
        )
        self.recipe = self._first.history.recipe(self.id)
        self.records = sessions.each(lambda name: sessions[name].history.steps(self.id), opened)

    def _await_silence(self, names: Sequence[str]) -> None:
        """One by one: their leases run out together, and one that is alive is found at once."""
        for name in names:
            await_silence(self._sessions[name].conn, self.id)

    def opened_by_now(self) -> list[str]:
        """While the operator was reading the plan, a colleague's resume may have opened the run in the others."""
        shared = self.roll.shared
        found = self._sessions.each(lambda name: find_parts(self._sessions[name].conn, self.id), self.roll.unopened)
        late = [name for name, own in found.items() for part in own if shared and part.shared.key == shared.key]
        return [name for name in self.names if name in (*self.records, *late)]

    @property
    def least_advanced(self) -> list[StepRecord]:
        return min(self.records.values(), key=lambda records: sum(record.is_finished for record in records))

    def plan_with_full_effect(self, runbook: Runbook, changes: Given) -> Plan:
        plan = self._replan(runbook, changes)
        given_again = {name: value for name, value in changes.items() if name in self.recipe.withheld}
        for name, value in changes.items():
            after = self._replan(runbook, given_again | {name: value})
            before = self.replan(runbook, given_again)
            require_full_effect(self.id, name, before, after, self.least_advanced)
            for records in (own for own in self.records.values() if not all(record.is_finished for record in own)):
                require_no_approval_of(self.id, name, before, after, records)
        return plan

    def replan(self, runbook: Runbook, changes: Given) -> Plan:
        return run_inputs.replan(runbook, self.recipe, changes, self._first.target)

    def environment(self) -> CommandEnvironment:
        return recall_environment(self.id, self.recipe.folder, self.starting_facts)

    @cached_property
    def starting_facts(self) -> Mapping[str, Any]:
        return self._first.history.starting_facts(self.id)

    def preview(self, verb: Verb, steps_of: Callable[[list[StepRecord]], Sequence[PreviewedStep]]) -> Preview:
        run = self.run
        summary = f"Started by {run.started_by} at {run.started_at:%Y-%m-%d %H:%M:%S %Z}."
        summary = "\n".join((summary, *map(str, run.notes)))
        previews = {
            name: Preview(
                verb, run.runbook, summary, self._first.database, run.target, tuple(steps_of(own)), (), run.id
            )
            for name, own in self.records.items()
        }
        waves = [[name for name in wave if name in self.names] for wave in self.roll.waves]
        return sum_up_previews(previews, list(filter(None, waves)))

    def _replan(self, runbook: Runbook, changes: Given) -> Plan:
        plan = self.replan(runbook, changes)
        if [step.id for step in plan.steps] != [record.id for record in self.least_advanced]:
            raise InvalidInputError(
                f"These parameters give run {self.id} other steps than it started with.",
                f"Resume with the same ones, or undo the run: drydock abort {self.id}",
            )
        return plan


def take_all(
    sessions: Sessions, names: Sequence[str], take: Callable[[str], Journal], give_up: Callable[[Journal], None]
) -> dict[str, Journal]:
    """The first alone, so that of two executors who race for the run, one gets all of it."""
    taken: dict[str, Journal] = {}

    def take_one(name: str) -> None:
        taken[name] = take(name)

    try:
        for group in (names[:1], names[1:]):
            sessions.each(take_one, group, halt=True)
    except BaseException:
        with suppress(DrydockError, psycopg.Error):
            sessions.each(lambda name: give_up(taken[name]), list(taken))
        raise
    return {name: taken[name] for name in names}
