"""function enable and function disable."""

from typing import Annotated

import typer

from drydock.cli.common import Common
from drydock.cli.options import TargetName
from drydock.cli.output import text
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
def enable(name: Name, reason: Reason = "", target: TargetName = DEFAULT_TARGET, *, common: Common) -> None:
    """Let its workers claim, and its supervisors start workers."""
    with Session(common.dsn, target) as session:
        change = change_setting(session, Setting("enabled", to_name(name)), True, reason)
    report_change(common, change)


@app.command()
def disable(name: Name, reason: Reason = "", target: TargetName = DEFAULT_TARGET, *, common: Common) -> None:
    """Fence it. Jobs that are running finish, and its workers then wait."""
    with Session(common.dsn, target) as session:
        change = change_setting(session, Setting("enabled", to_name(name)), False, reason)
    effect = session.target.fence_effect
    undo = f"It stays so until you run: {session.target.how_to_enable(change.setting.name)}"
    report_change(common, change, effect and f"{effect}.", undo, common.reminder())


def report_change(common: Common, change: ManualChange, *advice: object) -> None:
    setting, run = change.setting, change.held_by_run
    said = sentence(f"{setting} is {setting.spell(change.after)}; it was {setting.spell(change.before)}")
    held = run and text(f"Run {run} holds it, and will stop and ask before it changes this.", "yellow")
    common.report(change, said, held, *advice)
