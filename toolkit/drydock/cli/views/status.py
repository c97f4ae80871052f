"""An overview as tables."""

from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from drydock.cli.output import print_table, say, text
from drydock.durations import format_duration
from drydock.engine.journal.overview import Overview
from drydock.engine.journal.reading import Run
from drydock.targets.model import Function, Queue, Stall, spell_workers
from drydock.wording import listing

Rows = tuple[Sequence[str], list[Sequence[object]]]
"""Headers and rows."""

NO_WORKERS = "No worker has started yet. See how with: drydock worker --help"

_ALWAYS_COUNTED = ("ready", "running")
_WORKERS_SHOWN = 10
_WORKER_STYLES = {"active": "green", "silent": "red"}


def heading(overview: Overview) -> str:
    return f"Database {overview.database}, target {overview.target}, at {text(overview.at)}"


def overview_tables(overview: Overview, *more: Rows) -> list[Rows]:
    """Workers come last: theirs is the table that may not fit on a screen."""
    tables = (_runs(overview), _functions(overview), *more, _queues(overview), _workers(overview))
    return [(headers, rows) for headers, rows in tables if rows]


def print_overview(overview: Overview, tables: list[Rows]) -> None:
    say(heading(overview), style="dim")
    for headers, rows in tables:
        say()
        print_table(headers, rows)
    if not overview.functions:
        say(f"\n{NO_WORKERS}")
    for warning in warnings(overview):
        say(f"\n{warning}", style="yellow")


def warnings(overview: Overview) -> list[str]:
    return [
        *(_run_warning(run, overview.at) for run in overview.unattended_runs),
        *map(_stall_warning, overview.stalls),
    ]


def _stall_warning(stall: Stall) -> str:
    return "\n".join((stall.message, *(f"  {line}" for line in stall.workers[:_WORKERS_SHOWN]), stall.remedy))


def _run_warning(run: Run, now: datetime) -> str:
    return (
        f"Run {run.id}, started by {run.started_by} {format_duration(now - run.started_at)} ago, "
        f"still holds {listing(run.subjects)}, and nobody is executing it.\n{run.next_commands}"
    )


def _functions(overview: Overview) -> Rows:
    rows: list[Sequence[object]] = []
    for function in overview.functions:
        versions = [version for version in overview.versions if version.function == function.name]
        shares = [f"{v.label} gets {v.share:.0%} of claims" for v in versions if v.share is not None and not v.retired]
        alive = spell_workers(w for w in overview.workers if w.function == function.name and w.alive)
        state = text("enabled", "green") if function.enabled else _held("disabled", function, overview.at)
        retired = listing((version.label for version in reversed(versions) if version.retired), most=3)
        rows.append((function.name, state, "; ".join((alive, *shares)), retired))
    return ("Function", "State", "Alive", "Retired"), rows


def _workers(overview: Overview) -> Rows:
    rows: list[Sequence[object]] = [
        (
            *(worker, worker.function, worker.version),
            text(worker.state + (", polling" if worker.polling else ""), _WORKER_STYLES.get(worker.state, "yellow")),
            *(worker.running, f"{format_duration(worker.heartbeat_age)} ago"),
        )
        for worker in overview.workers
    ]
    return ("Worker", "Function", "Version", "State", "Jobs", "Heard"), rows


def _queues(overview: Overview) -> Rows:
    seen = sorted(status for queue in overview.queues for status, jobs in queue.counts.items() if jobs)
    statuses = list(dict.fromkeys((*_ALWAYS_COUNTED, *seen)))
    rows: list[Sequence[object]] = [
        (
            queue.name,
            _held("paused", queue, overview.at) if queue.paused else text("open", "green"),
            *(f"{queue.counts.get(status, 0):,}" for status in statuses),
        )
        for queue in overview.queues
    ]
    return ("Queue", "State", *(status.capitalize() for status in statuses)), rows


def _runs(overview: Overview) -> Rows:
    rows: list[Sequence[object]] = [
        (
            run.id,
            run.runbook,
            text(run.status, "cyan" if run.executor else "red"),
            run.step,
            listing(run.subjects),
            run.started_by,
        )
        for run in overview.open_runs
    ]
    return ("Open run", "Runbook", "Status", "Step", "Holds", "By"), rows


def _held(word: str, holder: Function | Queue, now: datetime) -> Text:
    who = f" by {holder.changed_by}" if holder.changed_by else ""
    when = f" {format_duration(now - holder.changed_at)} ago" if holder.changed_at else ""
    return text(word + who + when + (f": {holder.reason}" if holder.reason else ""), "yellow")
