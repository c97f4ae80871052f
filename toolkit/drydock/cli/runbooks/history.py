"""runs and report."""

import shlex
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from drydock.cli.common import Common
from drydock.cli.output import Rows, line, text
from drydock.cli.views.running import MARKS
from drydock.db.errors import InvalidInputError
from drydock.durations import format_duration
from drydock.engine.journal.reading import Report, Run, StepRecord
from drydock.engine.journal.session import Session
from drydock.engine.language.values import as_text
from drydock.render.report import html_report

_RUN_STYLES = {"succeeded": "green", "running": "cyan", "aborted": "yellow"}
_SHOWN_WITH_THEIR_STEP = ("done", "skipped")


def runs(
    only_open: Annotated[bool, typer.Option("--open", help="Only runs that are not over.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")] = 20,
    *,
    common: Common,
) -> None:
    """List runs, newest first."""
    with Session(common.dsn) as session:
        found = session.history.runs(only_open=only_open, limit=limit)
    rows = (
        (r.id, r.runbook, _status(r), r.started_by, r.started_at, _took(r.started_at, r.finished_at), _params(r))
        for r in found
    )
    headers = ("Run", "Runbook", "Status", "By", "Started", "Took", "Parameters")
    common.report(found, Rows(headers, rows, "No run is open." if only_open else "There are no runs yet."))


def report(
    run_id: Annotated[int, typer.Argument(metavar="RUN", help="The run's number.")],
    as_html: Annotated[bool, typer.Option("--html", help="Print one self-contained page, with a timeline.")] = False,
    *,
    common: Common,
) -> None:
    """Show who did what in one run, when, and the values before and after."""
    if as_html and common.as_json:
        raise InvalidInputError("--html and --json ask for different things.", "Give one of them.")
    with Session(common.dsn) as session:
        if as_html:
            sys.stdout.buffer.write(html_report(session, run_id).encode())
            return
        found = session.history.report(run_id)
    is_unattended = found.run.is_open and not found.run.executor
    advice = [text(f"\n{found.run.next_commands}", "yellow"), common.reminder()] if is_unattended else []
    common.report(found, *_parts(found), *advice)


def _parts(found: Report) -> Iterator[object]:
    run = found.run
    yield line(text(f"Run {run.id}: {run.runbook}", "bold"), " ", _status(run))
    yield line("Started by ", run.started_by, " at ", run.started_at, f", on target {run.target}")
    yield run.finished_at and line("Ended at ", run.finished_at, f", after {_took(run.started_at, run.finished_at)}")
    yield run.params and f"Parameters: {_params(run)}"
    yield Rows(("Step", "Status", "Started", "Took", "Result"), map(_step_row, found.steps))
    values = ((s.setting, s.setting.spell(s.original), s.setting.spell(s.latest)) for s in found.settings)
    yield Rows(("Value", "Before", "After" if run.finished_at else "As the run left it"), values)
    timeline = (
        (_clock(event.at), event.actor, event.step_id, "\n".join((event.message, *event.data.get("details", ()))))
        for event in found.events
        if event.kind not in _SHOWN_WITH_THEIR_STEP
    )
    yield Rows(("Time (UTC)", "Who", "Step", "What"), timeline)


def _step_row(step: StepRecord) -> tuple[object, ...]:
    status, took = text(step.status, MARKS.get(step.status, ("", ""))[1]), _took(step.started_at, step.finished_at)
    return step.id, status, _clock(step.started_at), took, step.summary or step.description


def _status(run: Run) -> object:
    return text(f"{run.status} at {run.step}" if run.step else run.status, _RUN_STYLES.get(run.status, "red"))


def _params(run: Run) -> str:
    return " ".join(f"{name}={shlex.quote(as_text(value))}" for name, value in run.params.items())


def _took(start: datetime | None, end: datetime | None) -> str:
    return format_duration(end - start) if start and end else ""


def _clock(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%H:%M:%S}" if moment else ""
