"""Run, resume and abort a runbook from a program. The command line does nothing else."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from drydock.db.dsn import resolve_dsn
from drydock.db.errors import DriverError, InvalidInputError, translated_errors
from drydock.db.identity import current_actor
from drydock.engine.execution.executor import Executor
from drydock.engine.execution.outcome import Outcome
from drydock.engine.execution.stopping import telling_loss_from_takeover
from drydock.engine.journal.lease import await_silence
from drydock.engine.journal.reading import Recipe, Run, StepRecord
from drydock.engine.journal.session import Session, target_type
from drydock.engine.journal.writing import Journal
from drydock.engine.language.arguments import arguments_of
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import Given, resolve_params
from drydock.engine.language.problems import RunbookError
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.planning import run_inputs
from drydock.engine.planning.changed_params import require_full_effect
from drydock.engine.planning.lint import lint_plan
from drydock.engine.planning.loader import load_runbook
from drydock.engine.planning.plan import Plan, PlannedStep, make_plan
from drydock.engine.planning.preflight import run_preflight
from drydock.engine.steps.context import Options
from drydock.engine.steps.events import Notice
from drydock.engine.steps.inherited import recall_environment, recall_placeholders, variables_for_commands
from drydock.engine.steps.operator import Operator, Preview, PreviewedStep
from drydock.targets.base import Target
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import suggest

_DEFAULTS = Options()
_SHELL_ALONE = CommandEnvironment()


class ConsentError(InvalidInputError):
    """The operator did not agree to the plan."""


def preview(
    runbook: str | Path | Runbook,
    params: Given | None = None,
    *,
    dsn: str | None = None,
    target: str = DEFAULT_TARGET,
    environment: CommandEnvironment = _SHELL_ALONE,
) -> Preview:
    """A dry run: lint, preflight and the plan against live state. It changes nothing."""
    plan = _checked_plan(runbook, params or {}, dsn, target, lint=True)
    if any(map(_has_command, plan.steps)):
        _for_commands(_DEFAULTS, dsn, environment)
    with translated_errors(), Session(dsn, target) as session:
        pinned = run_inputs.pin_params(plan, session.target)
        return run_preflight(session, run_inputs.plan_for(plan.runbook, pinned, session.target))


def run(
    runbook: str | Path | Runbook,
    params: Given | None = None,
    *,
    operator: Operator,
    dsn: str | None = None,
    target: str = DEFAULT_TARGET,
    options: Options = _DEFAULTS,
    lint: bool = True,
    environment: CommandEnvironment = _SHELL_ALONE,
) -> Outcome:
    """Raises a DrydockError if the run is refused. Once it has started, the outcome says how it ended."""
    plan = _checked_plan(runbook, params or {}, dsn, target, lint=lint)
    if any(map(_has_command, plan.steps)):
        options = _for_commands(options, dsn, environment)
    with translated_errors(), Session(dsn, target) as session:
        pinned = run_inputs.pin_params(plan, session.target)
        plan = run_inputs.plan_for(plan.runbook, pinned, session.target)
        _require_consent(session, operator, run_preflight(session, plan))
        if not operator.yes:
            # A person may have taken a while to answer, and another run may have come and gone meanwhile.
            run_preflight(session, plan)
        recipe = run_inputs.make_recipe(plan.runbook, pinned)
        outline = [(step.id, step.step.action, step.describe()) for step in plan.steps]
        name, actor = plan.runbook.name, options.actor or current_actor()
        given = [variable for variable, value in environment.variables.items() if value is not None]
        facts = {"environment": environment.name, "variables": given} if environment.name else {}
        journal = Journal.begin(session, name, recipe, outline, plan.subjects(), actor, options.lease, facts)
        with telling_loss_from_takeover(journal):
            return Executor(journal, name, plan, operator, options, recipe.folder).run()


def resume(
    run_id: int | None = None,
    params: Given | None = None,
    *,
    operator: Operator,
    dsn: str | None = None,
    options: Options = _DEFAULTS,
    as_recorded: bool = False,
    environment: CommandEnvironment | None = None,
) -> Outcome:
    """Finish an open run, from any machine. `params` may change durations and commands."""
    with translated_errors(), Session(dsn) as session:
        found = _idle_run(session, run_id, operator)
        if found.status == "aborting":
            raise InvalidInputError(
                f"Run {found.id} is half undone, so it cannot be resumed.", f"Finish that: drydock abort {found.id}"
            )
        recipe = session.history.recipe(found.id)
        runbook = run_inputs.runbook_to_resume(found, recipe, as_recorded)
        plan = run_inputs.replan(runbook, recipe, params or {}, session.target)
        records = session.history.steps(found.id)
        _require_same_steps(found, plan, records)
        _require_full_effect(found, runbook, recipe, params or {}, records, session.target)
        ahead = [step for step, record in zip(plan.steps, records, strict=True) if not record.is_finished]
        may_roll_back = any(step.step.on_failure == "abort" for step in ahead)
        if any(map(_has_command, ahead)) or (may_roll_back and any(map(_has_undo_command, plan.steps))):
            options = _for_commands(options, dsn, environment or _environment_of(session, found, recipe))
        if environment is None:
            recall_placeholders(recipe.folder, _starting_facts(session, found))
        planned = {step.id: step for step in plan.steps}
        steps = tuple(
            PreviewedStep(record.id, planned[record.id].describe(), planned[record.id].step.why, _progress(record))
            for record in records
        )
        _require_consent(session, operator, _preview_of(session, "resume", found, steps))
        actor = options.actor or current_actor()
        journal = Journal.take_over(session, found.id, aborting=False, actor=actor, lease_seconds=options.lease)
        if params:
            journal.change_params(run_inputs.with_params(recipe, params), params)
        with telling_loss_from_takeover(journal):
            return Executor(journal, found.runbook, plan, operator, options, recipe.folder).run()


def abort(
    run_id: int | None = None,
    params: Given | None = None,
    *,
    operator: Operator,
    dsn: str | None = None,
    options: Options = _DEFAULTS,
    skip: Collection[str] = (),
    environment: CommandEnvironment | None = None,
) -> Outcome:
    """Undo an open run, last step first, then restore the recorded values. `skip` names steps to leave as they are."""
    with translated_errors(), Session(dsn) as session:
        found = _idle_run(session, run_id, operator)
        recipe = session.history.recipe(found.id)
        runbook = run_inputs.runbook_to_abort(recipe)
        plan = run_inputs.replan(runbook, recipe, params or {}, session.target) if runbook else None
        records = session.history.steps(found.id)
        for step_id in set(skip) - {record.id for record in records}:
            raise InvalidInputError(
                f"The run has no step {step_id}.", suggest(step_id, (r.id for r in records), "step")
            )
        to_undo = {r.id for r in records if r.started_at and r.status not in ("undone", "not undone")} - set(skip)
        if plan and any(_has_undo_command(step) for step in plan.steps if step.id in to_undo):
            options = _for_commands(options, dsn, environment or _environment_of(session, found, recipe))
        undos = {step.id: action.describe_undo() for step, action in plan.known_actions()} if plan else {}
        steps = tuple(
            PreviewedStep(record.id, undos.get(record.id, "Undo it, if it has an undo."), "", _progress(record))
            for record in reversed(records)
            if record.started_at
        )
        _require_consent(session, operator, _preview_of(session, "abort", found, steps))
        actor = options.actor or current_actor()
        journal = Journal.take_over(session, found.id, aborting=True, actor=actor, lease_seconds=options.lease)
        with telling_loss_from_takeover(journal):
            return Executor(journal, found.runbook, plan, operator, options, recipe.folder).abort(skip)


def _checked_plan(runbook: str | Path | Runbook, params: Given, dsn: str | None, target: str, *, lint: bool) -> Plan:
    loaded = runbook if isinstance(runbook, Runbook) else load_runbook(runbook)
    try:
        plan = run_inputs.plan_for(loaded, params, target_type(target, dsn))
    except InvalidInputError:
        _suspect_the_target(loaded, params, dsn, target)
        raise
    if lint and (problems := lint_plan(plan)):
        raise RunbookError(problems)
    run_inputs.require_secrets(plan)
    return plan


def _suspect_the_target(runbook: Runbook, params: Given, dsn: str | None, target: str) -> None:
    """If only a version is missing, what was left out may be the --target of a queue that has no labels."""
    with suppress(InvalidInputError, DriverError):
        make_plan(runbook, resolve_params(runbook, params, versions_optional=True), versions_optional=True)
        with translated_errors(), Session(dsn, target) as session:
            session.target.require_installed()


def _idle_run(session: Session, run_id: int | None, operator: Operator) -> Run:
    found = session.history.open_run(run_id)
    session.use_target(found.target)
    if found.executor:
        operator.notify(Notice(f"Run {found.id} was last executed by {found.executor}. Checking that it has gone."))
        await_silence(session.conn, found.id)
    return session.history.open_run(found.id)


def _require_same_steps(found: Run, plan: Plan, records: Sequence[StepRecord]) -> None:
    if [step.id for step in plan.steps] != [record.id for record in records]:
        raise InvalidInputError(
            f"These parameters give run {found.id} other steps than it started with.",
            f"Resume with the same ones, or undo the run: drydock abort {found.id}",
        )


def _require_full_effect(
    found: Run, runbook: Runbook, recipe: Recipe, changes: Given, records: Sequence[StepRecord], target: Target
) -> None:
    given_again = {name: value for name, value in changes.items() if name in recipe.withheld}
    for name, value in changes.items():
        after = run_inputs.replan(runbook, recipe, given_again | {name: value}, target)
        _require_same_steps(found, after, records)
        require_full_effect(found.id, name, run_inputs.replan(runbook, recipe, given_again, target), after, records)


def _has_command(step: PlannedStep, *, only: str | None = None) -> bool:
    """A step's optional command that the parameters leave empty is none."""
    return not step.ruled_out and any(
        step.action.argument(name) if step.action else step.step.arguments.get(name)
        for name, argument in arguments_of(step.action_type).items()
        if argument.kind == "command" and only in (None, name)
    )


def _has_undo_command(step: PlannedStep) -> bool:
    return _has_command(step, only="undo")


def _for_commands(options: Options, dsn: str | None, environment: CommandEnvironment) -> Options:
    """A rehearsal runs stand-ins, which reach no database."""
    if options.substitute:
        return options
    return replace(options, variables=variables_for_commands(resolve_dsn(dsn), environment))


def _environment_of(session: Session, found: Run, recipe: Recipe) -> CommandEnvironment:
    return recall_environment(found.id, recipe.folder, _starting_facts(session, found))


def _starting_facts(session: Session, found: Run) -> Mapping[str, Any]:
    return next((event.data for event in session.history.events(found.id) if event.kind == "started"), {})


def _progress(record: StepRecord) -> str:
    return "" if record.status == "pending" else "interrupted" if record.status == "started" else record.status


def _preview_of(
    session: Session, verb: Literal["resume", "abort"], found: Run, steps: tuple[PreviewedStep, ...]
) -> Preview:
    summary = f"Started by {found.started_by} at {found.started_at:%Y-%m-%d %H:%M:%S %Z}."
    return Preview(verb, found.runbook, summary, session.database, found.target, steps, run_id=found.id)


def _require_consent(session: Session, operator: Operator, plan: Preview) -> None:
    if not operator.consent(plan):
        raise ConsentError(
            "Nothing was changed, because the plan was not agreed to.", "To agree in advance, add --yes."
        )
    session.revive()
