"""`drydock queue` and `drydock grant`."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Any, cast, get_args

import msgspec
import typer

from drydock.cli.common import Common
from drydock.cli.options import TargetName
from drydock.cli.output import Rows
from drydock.cli.parsing import each_once
from drydock.cli.queue.common import Reason, open_target
from drydock.cli.queue.function import report_change
from drydock.cli.views.queues import health_rows
from drydock.cli.views.status import NO_JOBS, queue_rows
from drydock.db.errors import InvalidInputError
from drydock.durations import format_duration
from drydock.engine.journal.manual_change import change_setting
from drydock.engine.journal.session import Session
from drydock.engine.language.values import to_choice, to_name
from drydock.queue.client import Client
from drydock.queue.client.operations.controls import Access, Settings
from drydock.targets.health import queue_health
from drydock.targets.model import Queue, Setting
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import count, suggest

app = typer.Typer(no_args_is_help=True, help="List, pause and resume queues, and change their shared settings.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The queue.")]


@app.command("list")
def list_queues(common: Common, target: TargetName = DEFAULT_TARGET) -> None:
    """Count each queue's jobs by status, and show how it keeps up."""
    with open_target(common.dsn, target) as system:
        [(now,)] = system.conn.execute("select now()")
        records: Sequence[Any]
        if common.as_json and system.name == DEFAULT_TARGET:
            with Client(common.dsn) as client:
                records = client.list_queues()
            queues = [Queue(q.queue, {"ready": q.ready}, oldest_ready_at=q.oldest_ready_at) for q in records]
        else:
            records = queues = system.queues()
        health = queue_health(system, queues, system.workers(), now)
    pairs = zip(records, health.values(), strict=True)
    common.report(
        [msgspec.to_builtins(record) | msgspec.to_builtins(figures) for record, figures in pairs],
        queue_rows(queues, health, now)._replace(if_none=NO_JOBS),
        health_rows(health),
    )


@app.command()
def pause(
    name: Name,
    reason: Reason = None,
    new: Annotated[bool, typer.Option("--new", help="Pause it although it has no job or worker yet.")] = False,
    target: TargetName = DEFAULT_TARGET,
    *,
    common: Common,
) -> None:
    """Stop claims from a queue. Running jobs finish, and enqueueing goes on."""
    with Session(common.dsn, target) as session:
        if not new:
            _require_known(session, name, " To pause it before its first job, add --new.")
        change = change_setting(session, Setting("paused", to_name(name)), True, reason or "")
    undo = session.target.command("queue", "resume", name)
    report_change(common, change, f"Running jobs finish. It stays so until you run: {undo}", common.reminder())


@app.command()
def resume(name: Name, reason: Reason = None, target: TargetName = DEFAULT_TARGET, *, common: Common) -> None:
    """Let workers claim from a queue again."""
    with Session(common.dsn, target) as session:
        _require_known(session, name)
        report_change(common, change_setting(session, Setting("paused", to_name(name)), False, reason or ""))


@app.command()
def settings(
    changes: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Such as dead_retention=30d, or =none.")
    ] = None,
    *,
    common: Common,
) -> None:
    """Show the bounds and defaults that all queues share, or change some."""
    wanted = each_once(map(_read_change, changes or ()))
    with Client(common.dsn) as client:
        before = client.settings()
        after = client.configure(**wanted) if wanted else before
    said: list[object] = [f"{name} is {_spell(after, name)}; it was {_spell(before, name)}." for name in wanted]
    listed = Rows(("Setting", "Value"), ((name, _spell(after, name)) for name in Settings.__struct_fields__))
    common.report({name: _plain(found) for name, found in msgspec.structs.asdict(after).items()}, *(said or [listed]))


@app.command()
def attempts(
    name: Name,
    limit: Annotated[
        str | None, typer.Argument(metavar="[N]", help="A number, or none for the shared default.")
    ] = None,
    *,
    common: Common,
) -> None:
    """Show or set the attempt limit of a queue's new jobs. A job's own limit wins, and stored jobs keep theirs."""
    wanted = None if limit is None else limit.strip().lower()
    if wanted is not None and not re.fullmatch("none|[0-9]{1,9}", wanted):
        raise InvalidInputError(f"{limit!r} is not an attempt limit.", "Give a whole number of 1 or more, or: none")
    with Client(common.dsn) as client:
        if wanted is not None:
            client.set_queue_max_attempts(name, None if wanted == "none" else int(wanted))
        current = client.settings()
    own = current.queue_max_attempts.get(name)
    most = own or current.default_max_attempts
    said = f"New jobs of {name} get {count(most, 'attempt')}" + ("." if own else ", by default_max_attempts.")
    common.report({"queue": name, "max_attempts": most, "is_default": own is None}, said)


def grant(
    access: Annotated[str, typer.Argument(metavar="ACCESS", help="producer, worker or operator.")],
    role: Annotated[str, typer.Argument(metavar="ROLE", help="An existing PostgreSQL role.")],
    common: Common,
) -> None:
    """Let a role enqueue (producer), also run jobs (worker), or do everything (operator). Connect as the owner."""
    chosen = cast(Access, to_choice(access, get_args(Access)))
    with Client(common.dsn) as client:
        client.grant_access(role, chosen)
    common.report({"role": role, "access": chosen}, f"The role {role} has {chosen} access.")


def _require_known(session: Session, name: str, advice: str = "") -> None:
    """Pausing a misspelt name would look like success while the real queue ran on."""
    known = [queue.name for queue in session.target.queues()]
    if to_name(name) not in known:
        raise InvalidInputError(f"The queue {name} has no job or worker.", suggest(name, known, "queue") + advice)


def _read_change(given: str) -> tuple[str, str | None]:
    name, equals, spelled = (part.strip().lower() for part in given.partition("="))
    if not equals:
        raise InvalidInputError(f"{given!r} is not NAME=VALUE.", "For example: dead_retention=30d")
    return name.replace("-", "_"), None if spelled in ("none", "null") else spelled


def _plain(found: object) -> object:
    return found.total_seconds() if isinstance(found, timedelta) else found


def _spell(current: Settings, name: str) -> str:
    found = getattr(current, name)
    if isinstance(found, dict):
        return ", ".join(f"{queue}: {most}" for queue, most in sorted(found.items())) or "none"
    return format_duration(found) if isinstance(found, timedelta) else str(found).lower()
