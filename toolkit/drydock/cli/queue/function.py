"""function enable and function disable."""

from typing import Annotated

import typer

from drydock.cli.hints import remind_of_connection
from drydock.cli.options import Dsn, Env, Json, TargetName
from drydock.cli.output import print_json, say
from drydock.engine.journal.manual_change import ManualChange, change_setting
from drydock.engine.journal.session import Session
from drydock.engine.language.values import to_name
from drydock.targets.model import Setting
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import sentence

app = typer.Typer(no_args_is_help=True, help="Enable or disable a worker function.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The worker function.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Shown by status, beside your name.")]


@app.command()
def enable(
    name: Name,
    reason: Reason = "",
    target: TargetName = DEFAULT_TARGET,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Let its workers claim, and its supervisors start workers."""
    _set_enabled(Session(dsn, target), name, True, reason, as_json)


@app.command()
def disable(
    name: Name,
    reason: Reason = "",
    target: TargetName = DEFAULT_TARGET,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Fence it. Jobs that are running finish, and its workers then wait."""
    _set_enabled(Session(dsn, target), name, False, reason, as_json)
    if not as_json:
        remind_of_connection(dsn, env)


def _set_enabled(session: Session, name: str, enabled: bool, reason: str, as_json: bool) -> None:
    with session:
        change = change_setting(session, Setting("enabled", to_name(name)), enabled, reason)
    if as_json:
        print_json(change)
        return
    say_change(change)
    if not enabled:
        if session.target.fence_effect:
            say(f"{session.target.fence_effect}.")
        say(f"It stays so until you run: {session.target.how_to_enable(change.setting.name)}")


def say_change(change: ManualChange) -> None:
    setting = change.setting
    say(sentence(f"{setting} is {setting.spell(change.after)}; it was {setting.spell(change.before)}"))
    if change.held_by_run:
        say(f"Run {change.held_by_run} holds it, and will stop and ask before it changes this.", style="yellow")
