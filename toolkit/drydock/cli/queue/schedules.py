"""`drydock schedule`: cron schedules."""

import shlex
from typing import Annotated

import typer

from drydock.cli.options import Dsn, Env, Json, Yes
from drydock.cli.output import print_json, say, text
from drydock.cli.queue.common import Reason, may_go_on, report, show_rows, who_and_why
from drydock.db.errors import ConfigurationError, InvalidInputError
from drydock.queue.client import Client
from drydock.queue.client.operations.schedules import Schedule
from drydock.wording import suggest

app = typer.Typer(no_args_is_help=True, help="List, pause, resume and delete cron schedules.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule.")]
_HEADERS = ("Name", "Cron", "Time zone", "Kind", "Catch-up", "Next")


@app.command("list")
def list_schedules(as_json: Json = False, dsn: Dsn = None, env: Env = None) -> None:
    """Show every schedule, and when it is next due."""
    with Client(dsn) as client:
        schedules = client.list_schedules()
    if as_json:
        print_json(schedules)
    else:
        show_rows(_HEADERS, map(_row, schedules), "There are no schedules.")


@app.command()
def show(
    name: Name,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="How many ticks to show.")] = 20,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Show what a schedule last fired and skipped."""
    with Client(dsn) as client:
        schedule, ticks = _find(client, name), client.schedule_ticks(name)[:limit]
    if as_json:
        print_json({"schedule": schedule, "ticks": ticks})
        return
    show_rows(_HEADERS, [_row(schedule)], "")
    say()
    rows = [(tick.instant, tick.job_id, tick.skipped or "") for tick in ticks]
    show_rows(("Instant", "Job", "Skipped"), rows, "It has not fired yet.")


@app.command()
def pause(name: Name, reason: Reason = None, as_json: Json = False, dsn: Dsn = None, env: Env = None) -> None:
    """Stop firing, through deploys. Instants that pass meanwhile never fire."""
    with Client(dsn) as client:
        client.pause_schedule(_find(client, name).name, reason=reason)
        undo = f"It stays so until you run: drydock schedule resume {shlex.quote(name)}"
        report(as_json, _find(client, name), f"Schedule {name} is paused.", undo)


@app.command()
def resume(name: Name, reason: Reason = None, as_json: Json = False, dsn: Dsn = None, env: Env = None) -> None:
    """Fire again, from now on."""
    with Client(dsn) as client:
        client.resume_schedule(_find(client, name).name, reason=reason)
        schedule = _find(client, name)
    report(as_json, schedule, f"Schedule {name} is resumed. Next: {text(_next(schedule))}")


@app.command()
def delete(name: Name, yes: Yes = False, as_json: Json = False, dsn: Dsn = None, env: Env = None) -> None:
    """Delete a schedule that no code declares any more. The jobs it has made stay."""
    with Client(dsn) as client:
        schedule = _find(client, name)
        may_go_on(f"delete the schedule {name} and its history", yes=yes, dry_run=False, as_json=as_json, jobs=1)
        client.delete_schedule(name)
    caution = "A worker whose code declares it will bring it back when it starts."
    report(as_json, {"deleted": schedule}, f"Deleted the schedule {name}.", caution)


def _find(client: Client, name: str) -> Schedule:
    known = {schedule.name: schedule for schedule in client.list_schedules()}
    if name not in known:
        raise InvalidInputError(f"There is no schedule {name}.", suggest(name, known, "schedule"))
    return known[name]


def _row(schedule: Schedule) -> tuple[object, ...]:
    return schedule.name, schedule.cron, schedule.timezone, schedule.job["kind"], schedule.catch_up, _next(schedule)


def _next(schedule: Schedule) -> object:
    if schedule.paused:
        return text(f"paused {who_and_why(schedule)}", "yellow")
    try:
        return schedule.next_at or "never"
    except ConfigurationError as error:
        return text(error.message, "red")
