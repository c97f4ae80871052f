"""Does and undoes a run's steps in one database."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Literal

import psycopg

from drydock.db.errors import DriverError, DrydockError
from drydock.db.redaction import mark_withheld
from drydock.engine.actions.base import Action
from drydock.engine.actions.sql_actions import check_values, spell
from drydock.engine.execution.guard import put_fences_back, require_fences_hold, require_no_bypass
from drydock.engine.execution.lost_runs import require_nothing_lost
from drydock.engine.execution.outcome import Failure, Outcome
from drydock.engine.execution.stopping import await_database, describe_closing_state, explain, from_database, stop_run
from drydock.engine.journal.lease import LeaseLostError
from drydock.engine.journal.reading import StepRecord
from drydock.engine.journal.settings import ConflictError
from drydock.engine.journal.writing import Journal
from drydock.engine.language.arguments import arguments_of
from drydock.engine.planning.plan import Plan, PlannedStep
from drydock.engine.steps.command_output import Backlog
from drydock.engine.steps.context import NotStarted, Options, Result, StepContext, StepFailure, Undone
from drydock.engine.steps.events import Notice, StepEnded, StepStarted, UndoStarted
from drydock.engine.steps.leftovers import SurvivorError, describe_leftovers, stop_leftovers
from drydock.engine.steps.operator import Operator
from drydock.wording import sentence

_RESTORE = StepRecord("abort", "restore", "Restore the recorded values", "pending", None, None, "", {}, {})


class Part:
    def __init__(
        self, journal: Journal, name: str, plan: Plan | None, operator: Operator, options: Options, folder: str
    ) -> None:
        """Without a plan it can still abort, by restoring the recorded values."""
        self.journal = journal
        self.operator = operator
        self.options = options
        self.backlog = Backlog()
        self.records: dict[str, StepRecord] = {}
        """As of the last `read`."""
        self.is_aborting = False
        self.rolls_back_for: Failure | None = None
        """Set by a failed step that has `on_failure: abort`."""
        self._name = name
        self._guidance = plan.runbook.if_wrong if plan else ""
        self._steps = {step.id: step for step in plan.steps} if plan else {}
        self._folder = folder
        self._current: str | None = None

    def read(self) -> dict[str, StepRecord]:
        self.records = {record.id: record for record in self.journal.session.history.steps(self.journal.run_id)}
        return self.records

    def action_due(self, step: PlannedStep) -> Action | None:
        self._current = step.id
        self.read()
        return step.bind(self._results()) if step.is_due(self._results()) else None

    def advance(self, step: PlannedStep) -> None:
        if prepared := self.prepare(step):
            self.perform(step, *prepared)

    def prepare(self, step: PlannedStep) -> tuple[Action, StepContext] | None:
        """Check what the step relies on, and journal its start. None if that has ended it."""
        self._current = step.id
        with self._as_the_step_says(step):
            ctx = self.context(self.read()[step.id])
            self.operator.notify(StepStarted(step.id, step.describe()))
            if not step.is_due(self._results()):
                self.timed(ctx, lambda: ctx.finish(Result("Its condition is false.", skipped=True)))
                return None
            action = step.bind(self._results())
            if action.relies_on_fence:
                self.timed(ctx, lambda: require_fences_hold(ctx, self._done_before(step.id)))
            if action.restores() or action.writes():
                require_no_bypass(ctx, self._done_before(step.id), (step.id, action))
            with ctx.transaction():
                self.journal.hold_subjects(action.subjects())
                self.journal.start_step(step.id, action.describe())
            return action, ctx
        return None

    def perform(self, step: PlannedStep, action: Action, ctx: StepContext) -> None:
        with self._as_the_step_says(step):
            self.timed(ctx, lambda: action.execute(ctx))
            if not ctx.ending:
                raise DrydockError(f"The action {step.step.action} returned without calling ctx.finish.")

    @contextmanager
    def _as_the_step_says(self, step: PlannedStep) -> Iterator[None]:
        """Its `on_failure`."""
        try:
            yield
        except psycopg.Error as error:
            raise from_database(error) from error
        except StepFailure as failure:
            if step.step.on_failure == "stop" or isinstance(failure, NotStarted):
                raise
            if step.step.on_failure == "abort":
                self._turn_back(explain(failure, step.id, step.step.if_wrong))
                raise
            summary = f"Warning: {failure.message}"
            self.journal.end_step(step.id, "skipped", summary, details=failure.details)
            self.operator.notify(StepEnded(step.id, "skipped", summary, 0))
            for line in failure.details:
                self.operator.notify(Notice(line))

    def _turn_back(self, failure: Failure) -> None:
        assert failure.step_id
        with self.journal.transaction():
            self.journal.end_step(failure.step_id, "failed", failure.message, details=failure.details)
            self.journal.begin_abort()
        self.operator.notify(StepEnded(failure.step_id, "failed", failure.message, 0))
        self.is_aborting, self.rolls_back_for = True, failure

    def undo(self, step_id: str, skip: Collection[str]) -> None:
        self._current = step_id
        ctx = self.context(self.read()[step_id])
        self.operator.notify(UndoStarted(step_id))
        # Even if the undo is skipped, since the fence is about to come down. But a skip is the way past a survivor.
        with suppress(SurvivorError) if step_id in skip else nullcontext():
            if ctx.record.status != "done":
                stop_leftovers(ctx, "command")
        if step_id in skip:
            skipped = Undone(f"Its undo was skipped by {ctx.journal.actor}.{describe_leftovers(ctx)}", complete=False)
            self.timed(ctx, lambda: ctx.finish_undo(skipped))
        elif not self.can_undo(step_id):
            self.timed(ctx, lambda: ctx.finish_undo(Undone("Its runbook cannot be loaded here.", complete=False)))
        else:
            self.timed(ctx, lambda: self.fence_for_undo(ctx).undo(ctx))

    def can_undo(self, step_id: str) -> bool:
        return step_id in self._steps

    def can_be_in_doubt(self, step_id: str) -> bool:
        """Of a step that is done once: a command or a request can, but not a question or a pause."""
        return step_id not in self._steps or "each_database" in arguments_of(self._steps[step_id].action_type)

    def fence_for_undo(self, ctx: StepContext) -> Action:
        self._current = ctx.step_id
        action = self._steps[ctx.step_id].bind(self._results())
        if action.undo_relies_on_fence(ctx):
            put_fences_back(ctx, self._done_before(ctx.step_id))
        return action

    def restore(self) -> None:
        self._current, ctx = None, self.context(_RESTORE)
        self.timed(ctx, lambda: _restore_all(ctx))

    def timed(self, ctx: StepContext, work: Callable[[], object]) -> None:
        """Do the work, again after each conflict that the operator settles, and report how the step ended."""
        began = time.monotonic()
        while True:
            try:
                work()
                break
            except ConflictError as error:
                self._settle(ctx, error)
            except psycopg.Error as error:
                raise from_database(error) from error
        if ctx.ending:
            self.operator.notify(StepEnded(ctx.step_id, *ctx.ending, time.monotonic() - began))

    def _settle(self, ctx: StepContext, error: ConflictError) -> None:
        recorded = ctx.recorded()
        for conflict in error.conflicts:
            # An abort leaves someone's change alone. But what may only be the run's own fence must not be left unasked.
            is_someones = self.is_aborting and not conflict.may_be_nobodys
            answer = self.operator.settle_conflict(conflict) or ("keep" if is_someones else None)
            ctx.session.revive()
            if answer == "overwrite":
                ctx.settings.overrule(conflict)
            elif recorded[conflict.setting].released:
                # It was kept once, and the step wants to change it all the same.
                raise ConflictError(error.conflicts, can_keep=False)
            elif answer == "keep" and error.can_keep:
                ctx.settings.release(conflict.setting, f"it was set so {conflict.found.attribution()}")
            else:
                raise error

    def close(self, status: Literal["succeeded", "aborted"]) -> Outcome:
        self._current = None
        not_undone = tuple(f"{r.id}: {r.summary}" for r in self.read().values() if r.status == "not undone")
        state = describe_closing_state(self.journal, status)
        self.journal.close(status)
        return Outcome(self.journal.run_id, self._name, status, state, not_undone)

    def stop(self, error: BaseException | Failure, patience: float) -> Outcome:
        """With a Failure, it stops for the sake of another database. A lost one has `patience` seconds to return."""
        try:
            if isinstance(error, LeaseLostError):
                raise error
            if not isinstance(error, KeyboardInterrupt | Failure):
                await_database(self.journal, self.operator, patience)
            return stop_run(self.journal, self._name, self._explain(error), aborting=self.is_aborting)
        except LeaseLostError:
            # A lease is also gone when a failover has lost the run, and then nobody has taken it over.
            with suppress(DriverError, psycopg.Error):
                self.journal.session.reconnect()
                require_nothing_lost(self.journal)
            raise

    def abandon(self) -> Outcome:
        """For an operator who will not wait until it has stopped."""
        state = ("Unknown, because it was not waited for. Any fence that the run put up is still up.",)
        status: Literal["aborting", "stopped"] = "aborting" if self.is_aborting else "stopped"
        return Outcome(self.journal.run_id, self._name, status, state, failure=Failure(self._current, "Interrupted."))

    def _explain(self, error: BaseException | Failure) -> Failure:
        if isinstance(error, Failure):
            return error
        if isinstance(error, KeyboardInterrupt):
            self.backlog.skip_to_ends()
        step = self._steps.get(self._current or "")
        guidance = (step and step.step.if_wrong) or self._guidance
        return explain(error, self._current, "" if self.is_aborting or isinstance(error, NotStarted) else guidance)

    def context(self, record: StepRecord) -> StepContext:
        roles = {step.id: step.action_type.role for step in self._steps.values()}
        return StepContext(self.journal, record, self.operator, self.options, self._folder, self.backlog, roles)

    def _results(self) -> Mapping[str, Mapping[str, object]]:
        return {r.id: mark_withheld(r.output) if r.memo.get("masked") else r.output for r in self.records.values()}

    def _done_before(self, step_id: str) -> Sequence[tuple[str, Action]]:
        """A step that was done and is to be done again counts, since an abort does not do it again."""
        results = self._results()
        earlier = list(self.records.values())[: list(results).index(step_id)]
        return [(r.id, self._steps[r.id].bind(results)) for r in earlier if r.status != "skipped" and r.started_at]


def _restore_all(ctx: StepContext) -> None:
    with ctx.transaction():
        changed = ctx.settings.restore(list(ctx.recorded()))
        originals = {setting: each.original for setting, each in ctx.recorded().items() if setting in changed}
        if not (check := check_values(ctx, originals)).passed:
            raise StepFailure(check.summary)
    ctx.ending = "undone", sentence(spell(originals, "is back to")) if changed else "No value had to be put back."
