"""run, resume and abort."""

import math
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from drydock.cli.common import Common, connection_words
from drydock.cli.many import covers_many, environment_of_many, names_in, refuse_without_many
from drydock.cli.options import LeaveOut, Parallel, Params, TargetName, Waves, Yes, named_environment
from drydock.cli.output import print_json, say
from drydock.cli.views.running import ConsoleOperator, print_outcome, print_preview
from drydock.db.errors import DrydockError
from drydock.engine import api
from drydock.engine.execution.outcome import Outcome
from drydock.engine.execution.sessions import Databases
from drydock.engine.language.params import parse_assignments
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.language.values import to_names
from drydock.engine.planning.loader import load_runbook
from drydock.engine.steps.operator import ConflictAnswer, DoubtAnswer
from drydock.targets.registry import DEFAULT_TARGET

_ECHO_OF_CTRL_C = 0.1
_ECHO_OF_A_STOP = 10.0
"""Seconds in which another signal is the same request. It outlasts the time that a command gets to clear up."""

RunbookName = Annotated[str, typer.Argument(metavar="RUNBOOK", help="A shipped runbook's name, or a file.")]
OpenRun = Annotated[int | None, typer.Argument(metavar="[RUN]", help="It may be left out if only one run is open.")]
InDoubt = Annotated[
    DoubtAnswer | None,
    typer.Option(case_sensitive=False, help="Whether to run an interrupted command again, or take it as done."),
]
Changed = Annotated[
    ConflictAnswer | None,
    typer.Option(case_sensitive=False, help="What to do with a value that someone else changed during the run."),
]
For = Annotated[
    list[str] | None,
    typer.Option(
        "--for", metavar="DATABASE", help="Many databases: those that --in-doubt, --changed or --vouch is for."
    ),
]


@covers_many
def run(
    runbook: RunbookName,
    param: Params = None,
    target: TargetName = DEFAULT_TARGET,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and show the plan; change nothing.")] = False,
    waves: Waves = None,
    parallel: Parallel = None,
    leave_out: LeaveOut = None,
    yes: Yes = False,
    *,
    common: Common,
) -> None:
    """Lint a runbook, check the database, show the plan, and execute it once you agree."""
    loaded = load_runbook(runbook)
    defaults = named_environment(common.env).params if common.env else {}
    environment = _for_commands(common.env) or CommandEnvironment()
    given = {name: value for name, value in defaults.items() if name in loaded.params} | parse_assignments(param or [])
    databases = _databases(common, parallel, leave_out, waves=waves)
    if dry_run:
        plan = api.preview(loaded, given, dsn=common.dsn, target=target, environment=environment, databases=databases)
        if common.as_json:
            print_json(plan)
        else:
            print_preview(plan)
            say("This was a dry run: nothing was changed.")
        return
    work = partial(api.run, loaded, given, target=target, environment=environment, databases=databases)
    _execute(work, ConsoleOperator(yes=yes, as_json=common.as_json), common)


@covers_many
def resume(
    run_id: OpenRun = None,
    in_doubt: InDoubt = None,
    changed: Changed = None,
    vouch: Annotated[
        list[str] | None,
        typer.Option(metavar="WORKER", help="Answer for workers, or process ids, that the stopped step doubts."),
    ] = None,
    param: Params = None,
    as_recorded: Annotated[
        bool, typer.Option("--as-recorded", help="Use the journal's copy of a runbook that was edited since.")
    ] = False,
    answers_for: For = None,
    parallel: Parallel = None,
    leave_out: LeaveOut = None,
    yes: Yes = False,
    *,
    common: Common,
) -> None:
    """Finish a run that stopped, from any machine. With -p you can change its durations and commands."""
    vouched = tuple(name for names in vouch or () for name in to_names(names))
    operator = ConsoleOperator(yes=yes, in_doubt=in_doubt, changed=changed, vouched=vouched, as_json=common.as_json)
    given = parse_assignments(param or [])
    work = partial(api.resume, run_id, given, as_recorded=as_recorded, environment=_for_commands(common.env))
    _execute(partial(work, databases=_databases(common, parallel, leave_out, answers_for)), operator, common)


@covers_many
def abort(
    run_id: OpenRun = None,
    in_doubt: InDoubt = None,
    changed: Changed = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="STEP", help="Do not run this step's undo.")] = None,
    param: Params = None,
    answers_for: For = None,
    parallel: Parallel = None,
    leave_out: LeaveOut = None,
    yes: Yes = False,
    *,
    common: Common,
) -> None:
    """Undo a run that stopped, last step first, and put back the recorded values. Says what cannot be undone."""
    operator = ConsoleOperator(yes=yes, in_doubt=in_doubt, changed=changed, as_json=common.as_json)
    given = parse_assignments(param or [])
    work = partial(api.abort, run_id, given, skip=skip or (), environment=_for_commands(common.env))
    _execute(partial(work, databases=_databases(common, parallel, leave_out, answers_for)), operator, common)


def _databases(
    common: Common,
    parallel: int | None,
    leave_out: list[str] | None,
    answers_for: list[str] | None = None,
    waves: str | None = None,
) -> Databases | None:
    if environment := environment_of_many(common.dsn, common.env):
        sizes = "100%" if waves is None else waves
        return Databases(environment.list_databases, sizes, parallel, names_in(leave_out), names_in(answers_for))
    refuse_without_many({"--waves": waves, "--parallel": parallel, "--leave-out": leave_out, "--for": answers_for})
    return None


def _for_commands(env: str | None) -> CommandEnvironment | None:
    return named_environment(env).commands if env else None


def _take_signals() -> None:
    """A cancelled CI job or a closed terminal ends the run as tidily as Ctrl-C does. nohup is left to do its work."""
    interrupted_at = -math.inf

    def interrupt(number: int, _: object) -> None:
        nonlocal interrupted_at
        # Wrappers such as `timeout`, and a terminal that closes, send one signal twice. Only Ctrl-C again means hurry.
        if time.monotonic() - interrupted_at > (_ECHO_OF_CTRL_C if number == signal.SIGINT else _ECHO_OF_A_STOP):
            interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def _execute(work: Callable[..., Outcome], operator: ConsoleOperator, common: Common) -> None:
    _take_signals()
    connection = operator.connection = connection_words(common.dsn, common.env)
    try:
        with operator:
            outcome = work(operator=operator, dsn=common.dsn)
    except DrydockError as error:
        # Without them, a run of the same number in another database might be resumed or aborted.
        if connection and "drydock " in error.remedy:
            error.remedy += f"\n{common.reminder()}"
        raise
    if operator.as_json:
        print_json(outcome)
    print_outcome(outcome, connection, operator.console)
    raise typer.Exit(0 if outcome.ok else 1)
