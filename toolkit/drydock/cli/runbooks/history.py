"""runs and report."""

import shlex
import sys
from datetime import UTC, datetime
from typing import Annotated

import typer

from drydock.cli.hints import remind_of_connection
from drydock.cli.options import Dsn, Env, Json
from drydock.cli.output import print_json, print_table, say, text
from drydock.cli.views.running import MARKS
from drydock.db.errors import InvalidInputError
from drydock.durations import format_duration
from drydock.engine.journal.reading import Report, Run
from drydock.engine.journal.session import Session
from drydock.engine.language.values import as_text
from drydock.render.report import html_report

_RUN_STYLES = {"succeeded": "green", "running": "cyan", "aborted": "yellow"}
_SHOWN_WITH_THEIR_STEP = ("done", "skipped")


def runs(
    only_open: Annotated[bool, typer.Option("--open", help="Only runs that are not over.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")] = 20,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """List runs, newest first."""
    with Session(dsn) as session:
        found = session.history.runs(only_open=only_open, limit=limit)
    if as_json:
        print_json(found)
    elif not found:
        say("No run is open." if only_open else "There are no runs yet.")
    else:
        rows = (
            (r.id, r.runbook, _status(r), r.started_by, r.started_at, _took(r.started_at, r.finished_at), _params(r))
            for r in found
        )
        print_table(("Run", "Runbook", "Status", "By", "Started", "Took", "Parameters"), rows)


def report(
    run_id: Annotated[int, typer.Argument(metavar="RUN", help="The run's number.")],
    as_html: Annotated[bool, typer.Option("--html", help="Print one self-contained page, with a timeline.")] = False,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Show who did what in one run, when, and the values before and after."""
    if as_html and as_json:
        raise InvalidInputError("--html and --json ask for different things.", "Give one of them.")
    with Session(dsn) as session:
        if as_html:
            sys.stdout.buffer.write(html_report(session, run_id).encode())
            return
        found = session.history.report(run_id)
    if as_json:
        print_json(found)
    else:
        _print_report(found)
        if found.run.is_open and not found.run.executor:
            say(f"\n{found.run.next_commands}", style="yellow")
            remind_of_connection(dsn, env)


def _print_report(found: Report) -> None:
    run = found.run
    say(text(f"Run {run.id}: {run.runbook}", "bold"), " ", _status(run))
    say("Started by ", run.started_by, " at ", run.started_at, f", on target {run.target}")
    if run.finished_at:
        say("Ended at ", run.finished_at, f", after {_took(run.started_at, run.finished_at)}")
    if run.params:
        say(f"Parameters: {_params(run)}")
    steps = (
        (
            s.id,
            text(s.status, MARKS.get(s.status, ("", ""))[1]),
            _clock(s.started_at),
            _took(s.started_at, s.finished_at),
            s.summary or s.description,
        )
        for s in found.steps
    )
    say()
    print_table(("Step", "Status", "Started", "Took", "Result"), steps)
    if found.settings:
        values = (
            (each.setting, each.setting.spell(each.original), each.setting.spell(each.latest))
            for each in found.settings
        )
        say()
        print_table(("Value", "Before", "After" if run.finished_at else "As the run left it"), values)
    timeline = (
        (_clock(event.at), event.actor, event.step_id, "\n".join((event.message, *event.data.get("details", ()))))
        for event in found.events
        if event.kind not in _SHOWN_WITH_THEIR_STEP
    )
    say()
    print_table(("Time (UTC)", "Who", "Step", "What"), timeline)


def _status(run: Run) -> object:
    return text(f"{run.status} at {run.step}" if run.step else run.status, _RUN_STYLES.get(run.status, "red"))


def _params(run: Run) -> str:
    return " ".join(f"{name}={shlex.quote(as_text(value))}" for name, value in run.params.items())


def _took(start: datetime | None, end: datetime | None) -> str:
    return format_duration(end - start) if start and end else ""


def _clock(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%H:%M:%S}" if moment else ""
