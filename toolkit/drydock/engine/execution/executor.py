"""Takes a run forward, step by step, or back."""

import time
from collections.abc import Callable, Collection
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Literal

import psycopg

from drydock.db.errors import DriverError, DrydockError
from drydock.db.redaction import mark_withheld
from drydock.engine.actions.base import Action
from drydock.engine.actions.sql_actions import check_values, spell
from drydock.engine.execution.guard import put_fences_back, require_fences_hold, require_no_bypass
from drydock.engine.execution.lost_runs import require_nothing_lost
from drydock.engine.execution.outcome import Failure, Outcome
from drydock.engine.execution.stopping import await_database, describe_state, explain, from_database, stop_run
from drydock.engine.journal.lease import LeaseLostError
from drydock.engine.journal.reading import StepRecord
from drydock.engine.journal.settings import ConflictError
from drydock.engine.journal.writing import Journal
from drydock.engine.planning.plan import Plan, PlannedStep
from drydock.engine.steps.command_output import Backlog
from drydock.engine.steps.context import NotStarted, Options, Result, StepContext, StepFailure, Undone
from drydock.engine.steps.events import Notice, RunBegan, StepEnded, StepStarted
from drydock.engine.steps.leftovers import SurvivorError, describe_leftovers, stop_leftovers
from drydock.engine.steps.operator import Operator
from drydock.wording import sentence

_RESTORE = StepRecord("abort", "restore", "Restore the recorded values", "pending", None, None, "", {}, {})


class Executor:
    def __init__(
        self, journal: Journal, name: str, plan: Plan | None, operator: Operator, options: Options, folder: str
    ) -> None:
        """Without a plan it can still abort, by restoring the recorded values."""
        self._journal = journal
        self._name = name
        self._guidance = plan.runbook.if_wrong if plan else ""
        self._steps = {step.id: step for step in plan.steps} if plan else {}
        self._operator = operator
        self._options = options
        self._folder = folder
        self._backlog = Backlog()
        self._current: str | None = None
        self._aborting = False

    def run(self) -> Outcome:
        return self._guarded(self._forward)

    def abort(self, skip: Collection[str] = ()) -> Outcome:
        return self._guarded(lambda: self._backward(skip))

    def _guarded(self, work: Callable[[], Outcome]) -> Outcome:
        with closing(self._backlog):
            try:
                outcome = self._under_lease(work)
            except LeaseLostError:
                # A lease is also gone when a failover has lost the run, and then nobody has taken it over.
                with suppress(DriverError, psycopg.Error):
                    self._journal.session.reconnect()
                    require_nothing_lost(self._journal)
                raise
            self._backlog.show()
        return outcome

    def _under_lease(self, work: Callable[[], Outcome]) -> Outcome:
        with self._journal.lease:
            try:
                return work()
            except LeaseLostError:
                raise
            except (DrydockError, psycopg.Error, KeyboardInterrupt) as error:
                return self._stop(error)
            except Exception as error:
                self._stop(error)
                raise

    def _stop(self, error: BaseException) -> Outcome:
        if isinstance(error, KeyboardInterrupt):
            self._backlog.skip_to_ends()
        step = self._steps.get(self._current or "")
        guidance = (step and step.step.if_wrong) or self._guidance
        failure = explain(error, self._current, "" if self._aborting or isinstance(error, NotStarted) else guidance)
        if not isinstance(error, KeyboardInterrupt):
            await_database(self._journal, self._operator)
        return stop_run(self._journal, self._name, failure, aborting=self._aborting)

    def _forward(self) -> Outcome:
        self._operator.notify(RunBegan(self._journal.run_id, self._name, tuple(self._steps)))
        if self._journal.session.history.run(self._journal.run_id).status == "aborting":
            self._aborting = True
            raise StepFailure("Someone has begun to abort the run, so it cannot be resumed.")
        while record := next((record for record in self._records() if not record.is_finished), None):
            self._current, planned = record.id, self._steps[record.id]
            try:
                self._advance(planned, record)
            except StepFailure as failure:
                if planned.step.on_failure == "stop" or isinstance(failure, NotStarted):
                    raise
                if planned.step.on_failure == "abort":
                    return self._roll_back(explain(failure, record.id, planned.step.if_wrong))
                self._pass_over(record, failure)
        self._current = None
        return self._close("succeeded")

    def _advance(self, step: PlannedStep, record: StepRecord) -> None:
        ctx = self._context(record)
        self._operator.notify(StepStarted(step.id, step.describe()))
        if not step.is_due(self._results()):
            self._timed(ctx, lambda: ctx.finish(Result("Its condition is false.", skipped=True)))
            return
        action = step.bind(self._results())
        if action.relies_on_fence:
            self._timed(ctx, lambda: require_fences_hold(ctx, self._done_before(step.id)))
        if action.restores() or action.writes():
            require_no_bypass(ctx, self._done_before(step.id), (step.id, action))
        with ctx.transaction():
            self._journal.hold_subjects(action.subjects())
            self._journal.start_step(step.id, action.describe())
        self._timed(ctx, lambda: action.execute(ctx))
        if not ctx.ending:
            raise DrydockError(f"The action {step.step.action} returned without calling ctx.finish.")

    def _pass_over(self, record: StepRecord, failure: StepFailure) -> None:
        summary = f"Warning: {failure.message}"
        self._journal.end_step(record.id, "skipped", summary, details=failure.details)
        self._operator.notify(StepEnded(record.id, "skipped", summary, 0))
        for line in failure.details:
            self._operator.notify(Notice(line))

    def _roll_back(self, failure: Failure) -> Outcome:
        assert failure.step_id
        with self._journal.transaction():
            self._journal.end_step(failure.step_id, "failed", failure.message, details=failure.details)
            self._journal.begin_abort()
        self._operator.notify(StepEnded(failure.step_id, "failed", failure.message, 0))
        return replace(self._backward(()), failure=failure)

    def _backward(self, skip: Collection[str]) -> Outcome:
        self._aborting = True
        records = self._records()
        self._operator.notify(RunBegan(self._journal.run_id, self._name, tuple(r.id for r in records), aborting=True))
        # Fences come down last, so that undo commands run behind them.
        for record in reversed(records):
            if record.awaits_undo:
                self._current = record.id
                self._undo(record, skip)
        self._current = None
        ctx = self._context(_RESTORE)
        self._timed(ctx, lambda: self._restore_all(ctx))
        return self._close("aborted")

    def _undo(self, record: StepRecord, skip: Collection[str]) -> None:
        ctx = self._context(record)
        # Even if the undo is skipped, since the fence is about to come down. But a skip is the way past a survivor.
        with suppress(SurvivorError) if record.id in skip else nullcontext():
            if record.status != "done":
                stop_leftovers(ctx, "command")
        if record.id in skip:
            skipped = Undone(f"Its undo was skipped by {ctx.journal.actor}.{describe_leftovers(ctx)}", complete=False)
            self._timed(ctx, lambda: ctx.finish_undo(skipped))
        elif record.id not in self._steps:
            self._timed(ctx, lambda: ctx.finish_undo(Undone("Its runbook cannot be loaded here.", complete=False)))
        else:
            self._timed(ctx, lambda: self._run_undo(ctx))

    def _run_undo(self, ctx: StepContext) -> None:
        action = self._steps[ctx.step_id].bind(self._results())
        if action.undo_relies_on_fence(ctx):
            put_fences_back(ctx, self._done_before(ctx.step_id))
        action.undo(ctx)

    def _restore_all(self, ctx: StepContext) -> None:
        with ctx.transaction():
            changed = ctx.settings.restore(list(ctx.recorded()))
            originals = {setting: each.original for setting, each in ctx.recorded().items() if setting in changed}
            if not (check := check_values(ctx, originals)).passed:
                raise StepFailure(check.summary)
        ctx.ending = "undone", sentence(spell(originals, "is back to")) if changed else "No value had to be put back."

    def _timed(self, ctx: StepContext, work: Callable[[], None]) -> None:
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
            self._operator.notify(StepEnded(ctx.step_id, *ctx.ending, time.monotonic() - began))

    def _settle(self, ctx: StepContext, error: ConflictError) -> None:
        recorded = ctx.recorded()
        for conflict in error.conflicts:
            # An abort leaves someone's change alone. But what may only be the run's own fence must not be left unasked.
            is_someones = self._aborting and not conflict.may_be_nobodys
            answer = self._operator.settle_conflict(conflict) or ("keep" if is_someones else None)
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

    def _close(self, status: Literal["succeeded", "aborted"]) -> Outcome:
        not_undone = tuple(f"{each.id}: {each.summary}" for each in self._records() if each.status == "not undone")
        state = describe_state(self._journal)
        self._journal.close(status)
        return Outcome(self._journal.run_id, self._name, status, state, not_undone)

    def _context(self, record: StepRecord) -> StepContext:
        roles = {step.id: step.action_type.role for step in self._steps.values()}
        return StepContext(self._journal, record, self._operator, self._options, self._folder, self._backlog, roles)

    def _records(self) -> list[StepRecord]:
        return self._journal.session.history.steps(self._journal.run_id)

    def _results(self) -> dict[str, dict[str, object]]:
        return {r.id: mark_withheld(r.output) if r.memo.get("masked") else r.output for r in self._records()}

    def _done_before(self, step_id: str) -> list[tuple[str, Action]]:
        """A step that was done and is to be done again counts, since an abort does not do it again."""
        results = self._results()
        earlier = self._records()[: list(results).index(step_id)]
        return [(r.id, self._steps[r.id].bind(results)) for r in earlier if r.status != "skipped" and r.started_at]
