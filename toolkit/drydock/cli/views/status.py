"""An overview as tables."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from rich.text import Text

from drydock.cli.output import Rows, line, show, text
from drydock.cli.views.queues import health_rows
from drydock.cli.views.runs import run_status
from drydock.db.many import by_database
from drydock.durations import format_duration
from drydock.engine.journal.overview import Overview
from drydock.engine.journal.reading import Run
from drydock.targets.health import Health
from drydock.targets.model import Function, Queue, Stall, Worker, spell_workers
from drydock.wording import listing

NO_WORKERS = "No worker has started yet. See how with: drydock worker --help"
NO_JOBS = "No job is waiting or running."

MANY_HEADERS = ("Held", "Workers", "Ready", "Running", "Oldest ready", "Open run")

_ALWAYS_COUNTED = ("ready", "running")
_WORKERS_SHOWN = 10
_WORKER_STYLES = {"active": "green", "silent": "red"}


def heading(overview: Overview) -> str:
    return f"Database {overview.database}, target {overview.target}, at {text(overview.at)}"


def overview_tables(overview: Overview, *more: Rows, ages: Mapping[str, Sequence[float]] | None = None) -> list[Rows]:
    """Workers come last: theirs is the table that may not fit on a screen."""
    runs = Rows(("Open run", "Runbook", "Status", "Step", "Holds", "By"), list(map(_run_row, overview.open_runs)))
    workers = Rows(
        ("Worker", "Function", "Version", "State", "Jobs", "Heard"), list(map(_worker_row, overview.workers))
    )
    queues = (queue_rows(overview.queues, overview.health, overview.at), health_rows(overview.health, ages))
    tables = (runs, _functions(overview), *more, *queues, workers)
    return [each for each in tables if each.rows]


def print_overview(overview: Overview, tables: list[Rows]) -> None:
    show(
        text(heading(overview), "dim"),
        *tables,
        *(f"\n{words}" for words in absences(overview)),
        *(text(f"\n{warning}", "yellow") for warning in warnings(overview)),
    )


def absences(overview: Overview) -> list[str]:
    """In place of the tables that have no rows."""
    return [NO_JOBS] * (overview.counts_jobs and not overview.queues) + [NO_WORKERS] * (not overview.functions)


def warnings(overview: Overview) -> list[str]:
    return [_run_warning(run, overview.at) for run in overview.unattended_runs] + [
        *(words for run in overview.open_runs for words in run.handover),
        *map(_stall_warning, overview.stalls),
    ]


def overview_row(overview: Overview) -> tuple[object, ...]:
    """One of many databases."""
    held = [f"{each.name} disabled" for each in overview.functions if not each.enabled]
    held += [f"{each.name} paused" for each in overview.queues if each.paused]
    workers = text(spell_workers(worker for worker in overview.workers if worker.alive))
    if unserved := [name for name, health in overview.health.items() if health.lacks_worker]:
        workers = line(workers, text(f"; none for {listing(unserved, 3)}", "bold red"))
    counts = (f"{sum(queue.counts.get(status, 0) for queue in overview.queues):,}" for status in _ALWAYS_COUNTED)
    oldest = max((health.oldest_ready_seconds or 0 for health in overview.health.values()), default=0)
    runs = Text("\n").join(line(f"{run.id} ", run_status(run)) for run in overview.open_runs)
    return text(listing(held, 3), "yellow"), workers, *counts, format_duration(oldest) if oldest else "", runs


def many_warnings(overviews: Mapping[str, Overview]) -> list[str]:
    said = {
        name: [
            *(
                f"Nobody is executing run {run.id} ({run.runbook}).\n{run.next_commands}"
                for run in each.unattended_runs
            ),
            *(words for run in each.open_runs for words in run.handover),
            *(f"{stall.message}\n{stall.remedy}" for stall in each.stalls),
        ]
        for name, each in overviews.items()
    }
    return by_database(said, everywhere="")


def _stall_warning(stall: Stall) -> str:
    return "\n".join((stall.message, *(f"  {line}" for line in stall.workers[:_WORKERS_SHOWN]), stall.remedy))


def _run_warning(run: Run, now: datetime) -> str:
    return (
        f"Run {run.id}, started by {run.started_by} {format_duration(now - run.started_at)} ago, "
        f"still holds {listing(run.subjects)}, and nobody is executing it.\n{run.next_commands}"
    )


def _functions(overview: Overview) -> Rows:
    rows = []
    for function in overview.functions:
        versions = [version for version in overview.versions if version.function == function.name]
        shares = [f"{v.label} gets {v.share:.0%} of claims" for v in versions if v.share is not None and not v.retired]
        alive = spell_workers(w for w in overview.workers if w.function == function.name and w.alive)
        state = text("enabled", "green") if function.enabled else _held("disabled", function, overview.at)
        retired = listing((version.label for version in reversed(versions) if version.retired), most=3)
        rows.append((function.name, state, "; ".join((alive, *shares)), retired))
    return Rows(("Function", "State", "Alive", "Retired"), rows)


def _worker_row(worker: Worker) -> tuple[object, ...]:
    state = text(worker.state + (", polling" if worker.polling else ""), _WORKER_STYLES.get(worker.state, "yellow"))
    return (
        worker,
        worker.function,
        worker.version,
        state,
        worker.running,
        f"{format_duration(worker.heartbeat_age)} ago",
    )


def queue_rows(queues: list[Queue], health: Mapping[str, Health], now: datetime) -> Rows:
    seen = sorted(status for queue in queues for status, jobs in queue.counts.items() if jobs)
    statuses = list(dict.fromkeys((*_ALWAYS_COUNTED, *seen)))
    rows = []
    for queue in queues:
        state = _held("paused", queue, now) if queue.paused else text("open", "green")
        if health[queue.name].lacks_worker:
            state = line(state, ", ", text("no worker", "bold red"))
        rows.append((queue.name, state, *(f"{queue.counts.get(status, 0):,}" for status in statuses)))
    return Rows(("Queue", "State", *map(str.capitalize, statuses)), rows)


def _run_row(run: Run) -> tuple[object, ...]:
    status = text(run.status, "cyan" if run.executor else "red")
    return run.id, run.runbook, status, run.step, listing(run.subjects), run.started_by


def _held(word: str, holder: Function | Queue, now: datetime) -> Text:
    who = f" by {holder.changed_by}" if holder.changed_by else ""
    when = f" {format_duration(now - holder.changed_at)} ago" if holder.changed_at else ""
    return text(word + who + when + (f": {holder.reason}" if holder.reason else ""), "yellow")
