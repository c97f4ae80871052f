"""Run, resume and abort a runbook from a program. The command line does nothing else."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from drydock.db.dsn import resolve_dsn
from drydock.db.errors import DriverError, InvalidInputError, translated_errors
from drydock.db.identity import current_actor
from drydock.db.many import by_database, leave_out_option
from drydock.engine.execution.executor import Executor
from drydock.engine.execution.idle_runs import IdleRun, take_all
from drydock.engine.execution.live_versions import remember_versions
from drydock.engine.execution.notifying import Notifier, recall_notifications, remember_notifications
from drydock.engine.execution.outcome import Outcome
from drydock.engine.execution.roll import Roll, agree_on_a_number, plan_roll
from drydock.engine.execution.sessions import Databases, Sessions
from drydock.engine.execution.summing_up import sum_up_previews
from drydock.engine.journal.reading import Recipe, StepRecord
from drydock.engine.journal.session import Session, target_type
from drydock.engine.journal.shared_runs import LEFT_OUT
from drydock.engine.journal.writing import Journal
from drydock.engine.language.arguments import arguments_of
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import Given, resolve_params
from drydock.engine.language.problems import RunbookError
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.language.values import as_text
from drydock.engine.planning import run_inputs
from drydock.engine.planning.lint import lint_plan
from drydock.engine.planning.loader import load_runbook
from drydock.engine.planning.plan import Plan, PlannedStep, make_plan
from drydock.engine.planning.preflight import run_preflight
from drydock.engine.steps.context import Options
from drydock.engine.steps.inherited import recall_placeholders, variables_for_commands
from drydock.engine.steps.operator import Operator, Preview, PreviewedStep
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import listing, suggest

_DEFAULTS = Options()
_SHELL_ALONE = CommandEnvironment()
_DATABASES_TO_DOUBLE_THE_LEASE = 50


def preview(
    runbook: str | Path | Runbook,
    params: Given | None = None,
    *,
    dsn: str | None = None,
    target: str = DEFAULT_TARGET,
    environment: CommandEnvironment = _SHELL_ALONE,
    databases: Databases | None = None,
) -> Preview:
    """A dry run: lint, preflight and the plan against live state. It changes nothing."""
    sessions = Sessions(dsn, databases, target)
    plan = _checked_plan(runbook, params or {}, sessions.some_dsn, target, lint=True)
    _options_of_each(sessions, _DEFAULTS, environment if any(map(_has_command, plan.steps)) else None)
    with translated_errors(), sessions:
        roll = plan_roll(sessions, environment.name)
        return _preflight(sessions, roll, _pinned(sessions, plan)[0])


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
    databases: Databases | None = None,
) -> Outcome:
    """Raises a DrydockError if the run is refused. Once it has started, the outcome says how it ended."""
    sessions = Sessions(dsn, databases, target)
    plan = _checked_plan(runbook, params or {}, sessions.some_dsn, target, lint=lint)
    own = _options_of_each(sessions, options, environment if any(map(_has_command, plan.steps)) else None)
    with translated_errors(), sessions:
        roll = plan_roll(sessions, environment.name)
        plan, pinned = _pinned(sessions, plan)
        _require_consent(sessions, operator, _preflight(sessions, roll, plan))
        if not operator.yes:
            # A person may have taken a while to answer, and another run may have come and gone meanwhile.
            _preflight(sessions, roll, plan)
        recipe = run_inputs.make_recipe(plan.runbook, pinned)
        given = [variable for variable, value in environment.variables.items() if value is not None]
        facts: dict[str, Any] = {"environment": environment.name, "variables": given} if environment.name else {}
        facts |= remember_notifications(environment.notify)
        roll.run_id = agree_on_a_number(sessions)
        journals = take_all(
            sessions,
            sessions.names,
            lambda name: _begin(sessions, name, roll, plan, recipe, own[name], facts),
            lambda journal: journal.close("aborted"),
        )
        executor = _executor(sessions, roll, plan.runbook.name, plan, operator, options, own, journals, recipe)
        return _notifier(executor, options, environment).around(executor.run, is_new=True)


def resume(
    run_id: int | None = None,
    params: Given | None = None,
    *,
    operator: Operator,
    dsn: str | None = None,
    options: Options = _DEFAULTS,
    as_recorded: bool = False,
    environment: CommandEnvironment | None = None,
    databases: Databases | None = None,
) -> Outcome:
    """Finish an open run, from any machine. `params` may change durations and commands."""
    with translated_errors(), Sessions(dsn, databases) as sessions:
        found = IdleRun(sessions, run_id, operator)
        if found.is_half_undone:
            raise InvalidInputError(
                f"Run {found.id} is half undone, so it cannot be resumed.", f"Finish that: drydock abort {found.id}"
            )
        if not found.roll.closed and (joined := found.roll.joined(sessions.listed)):
            raise InvalidInputError(
                f"{listing(joined)} joined the environment after run {found.id} began, so nothing was changed.",
                f"To go on without it, add: {leave_out_option(joined)}\nTo take it in, abort the run and run again.",
            )
        runbook = run_inputs.runbook_to_resume(found.run, found.recipe, as_recorded)
        plan = found.plan_with_full_effect(runbook, params or {})
        unfinished = {record.id for records in found.records.values() for record in records if not record.is_finished}
        ahead = [step for step in plan.steps if step.id in unfinished]
        may_roll_back = any(step.step.on_failure == "abort" for step in ahead)
        has_commands = any(map(_has_command, ahead)) or (may_roll_back and any(map(_has_undo_command, plan.steps)))
        own = _options_of_each(sessions, options, (environment or found.environment()) if has_commands else None)
        facts = found.starting_facts
        if environment is None:
            recall_placeholders(found.recipe.folder, facts)

        def steps_of(records: list[StepRecord]) -> list[PreviewedStep]:
            pairs = zip(plan.steps, records, strict=True)
            return [PreviewedStep(step.id, step.describe(), step.step.why, _progress(record)) for step, record in pairs]

        def take(name: str) -> Journal:
            if name in found.roll.unopened:
                journal = _begin(sessions, name, found.roll, plan, found.recipe, own[name], facts)
            else:
                journal = _take_over(sessions, name, found.roll, own[name], aborting=False)
            if params:
                journal.change_params(run_inputs.with_params(found.recipe, params), params)
            return journal

        sessions.each(lambda name: run_preflight(sessions[name], plan), found.roll.unopened)
        told = environment or _environment_to_tell(found)
        _require_consent(sessions, operator, found.preview("resume", steps_of))
        journals = take_all(sessions, found.names, take, _let_go)
        name = found.run.runbook
        executor = _executor(sessions, found.roll, name, plan, operator, options, own, journals, found.recipe)
        return _notifier(executor, options, told).around(executor.run)


def abort(
    run_id: int | None = None,
    params: Given | None = None,
    *,
    operator: Operator,
    dsn: str | None = None,
    options: Options = _DEFAULTS,
    skip: Collection[str] = (),
    environment: CommandEnvironment | None = None,
    databases: Databases | None = None,
) -> Outcome:
    """Undo an open run, last step first, then restore the recorded values. `skip` names steps to leave as they are."""
    with translated_errors(), Sessions(dsn, databases) as sessions:
        found = IdleRun(sessions, run_id, operator)
        roll = found.roll
        if "succeeded" in roll.statuses and not found.is_half_undone:
            sessions.each(lambda name: _take_over(sessions, name, roll, options, aborting=False).close("succeeded"))
            raise InvalidInputError(
                f"Run {found.id} had succeeded in every database, so it was closed and not undone.",
                f"See: drydock report {found.id}",
            )
        runbook = run_inputs.runbook_to_abort(found.recipe)
        plan = found.replan(runbook, params or {}) if runbook else None
        known = [record.id for record in found.least_advanced]
        for step_id in set(skip).difference(known):
            raise InvalidInputError(f"The run has no step {step_id}.", suggest(step_id, known, "step"))
        to_undo = {record.id for own in found.records.values() for record in own if record.awaits_undo} - set(skip)
        has_commands = plan and any(_has_undo_command(step) for step in plan.steps if step.id in to_undo)
        own = _options_of_each(sessions, options, (environment or found.environment()) if has_commands else None)
        undos = {step.id: action.describe_undo() for step, action in plan.known_actions()} if plan else {}

        def steps_of(records: list[StepRecord]) -> list[PreviewedStep]:
            begun = [record for record in reversed(records) if record.started_at]
            return [
                PreviewedStep(r.id, undos.get(r.id, "Undo it, if it has an undo."), "", _progress(r)) for r in begun
            ]

        told = environment or _environment_to_tell(found)
        _require_consent(sessions, operator, found.preview("abort", steps_of))
        journals = take_all(
            sessions,
            found.opened_by_now(),
            lambda name: _take_over(sessions, name, roll, own[name], aborting=True),
            _let_go,
        )
        name = found.run.runbook
        executor = _executor(sessions, roll, name, plan, operator, options, own, journals, found.recipe)
        return _notifier(executor, options, told).around(lambda: executor.abort(skip))


def _pinned(sessions: Sessions, plan: Plan) -> tuple[Plan, Given]:
    """One plan for all the databases."""
    pinned = sessions.each(lambda name: run_inputs.pin_params(plan, sessions[name].target))
    first = pinned[sessions.names[0]]
    for param in (param for own in pinned.values() for param in own if own[param] != first.get(param)):
        meanings = by_database({name: [as_text(own.get(param))] for name, own in pinned.items()})
        raise InvalidInputError(
            "\n  ".join((f"The parameter {param} does not mean the same in every database:", *meanings)),
            "Nothing was changed. Name the functions, without a pattern.",
        )
    return run_inputs.plan_for(plan.runbook, first, sessions.first.target), first


def _preflight(sessions: Sessions, roll: Roll, plan: Plan) -> Preview:
    return sum_up_previews(sessions.each(lambda name: run_preflight(sessions[name], plan)), roll.waves)


def _begin(
    sessions: Sessions, name: str, roll: Roll, plan: Plan, recipe: Recipe, options: Options, facts: Mapping[str, Any]
) -> Journal:
    outline = [(step.id, step.step.action, step.describe()) for step in plan.steps]
    facts = {**facts, "shared": asdict(replace(roll.shared, database=name))} if roll.shared else facts
    actor, held = options.actor or current_actor(), plan.subjects()
    facts = {**facts, **remember_versions(sessions[name].target, held)}
    with sessions[name].conn.transaction():
        journal = Journal.begin(
            sessions[name], plan.runbook.name, recipe, outline, held, actor, options.lease, facts, roll.run_id
        )
        _note_left_out(journal, roll.left_out)
    return journal


def _take_over(sessions: Sessions, name: str, roll: Roll, options: Options, *, aborting: bool) -> Journal:
    actor = options.actor or current_actor()
    journal = Journal.take_over(
        sessions[name], roll.run_id, aborting=aborting, actor=actor, lease_seconds=options.lease
    )
    _note_left_out(journal, sessions.leave_out)
    return journal


def _note_left_out(journal: Journal, names: Sequence[str]) -> None:
    if names:
        journal.note(LEFT_OUT, f"Left out {', '.join(names)}.", data={"databases": names})


def _let_go(journal: Journal) -> None:
    journal.stop("The run could not be taken over in every database.")


def _executor(
    sessions: Sessions,
    roll: Roll,
    name: str,
    plan: Plan | None,
    operator: Operator,
    options: Options,
    own: Mapping[str, Options],
    journals: Mapping[str, Journal],
    recipe: Recipe,
) -> Executor:
    executor = Executor(sessions, roll, name, plan, operator, options.lease)
    for database, journal in journals.items():
        executor.add(database, journal, own[database], recipe.folder)
    return executor


def _environment_to_tell(found: IdleRun) -> CommandEnvironment:
    """Its drydock.yaml may not be on this machine."""
    facts = found.starting_facts
    with suppress(InvalidInputError):
        if "notify" in facts and (environment := found.environment()).notify:
            return environment
    return CommandEnvironment(facts.get("environment"), notify=recall_notifications(facts))


def _notifier(executor: Executor, options: Options, environment: CommandEnvironment) -> Notifier:
    """A rehearsal tells nobody."""
    own = executor.plan.runbook.notify if executor.plan else ()
    due = () if options.substitute else (*own, *environment.notify)
    where, actor = environment.name or executor.sessions.first.database, options.actor or current_actor()
    return Notifier(due, executor.roll.run_id, executor.name, where, environment.name, actor, executor.operator)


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


def _has_command(step: PlannedStep, *, only: str | None = None) -> bool:
    """A step's optional command that the parameters leave empty is none."""
    return not step.ruled_out and any(
        step.action.argument(name) if step.action else step.step.arguments.get(name)
        for name, argument in arguments_of(step.action_type).items()
        if argument.kind == "command" and only in (None, name)
    )


def _has_undo_command(step: PlannedStep) -> bool:
    return _has_command(step, only="undo")


def _options_of_each(
    sessions: Sessions, options: Options, environment: CommandEnvironment | None
) -> dict[str, Options]:
    """`environment` is None if no command will run. A rehearsal runs stand-ins, which reach no database."""
    if sessions.databases:
        # One process renews them all, so each has to last longer.
        options = replace(options, lease=options.lease * (1 + len(sessions.listed) / _DATABASES_TO_DOUBLE_THE_LEASE))
    own = {}
    for name in (name for name in sessions.listed if name not in sessions.leave_out):
        variables = dict(
            sessions.databases.variables.get(name, options.variables) if sessions.databases else options.variables
        )
        if environment and not options.substitute:
            variables = variables_for_commands(resolve_dsn(sessions.listed[name]), environment)
        own[name] = replace(options, variables=variables | ({"DRYDOCK_DATABASE": name} if name else {}))
    return own


def _progress(record: StepRecord) -> str:
    return "" if record.status == "pending" else "interrupted" if record.status == "started" else record.status


def _require_consent(sessions: Sessions, operator: Operator, plan: Preview) -> None:
    if not operator.consent(plan):
        raise InvalidInputError(
            "Nothing was changed, because the plan was not agreed to.", "To agree in advance, add --yes."
        )
    sessions.each(lambda name: sessions[name].revive())
