"""What the queue's command groups share."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Protocol

import typer
from rich.prompt import Confirm

from drydock.cli.output import err, is_interactive, print_json, print_table, say, text
from drydock.db.errors import DrydockError, InvalidInputError

Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for whoever looks next.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]


class Stamped(Protocol):
    @property
    def changed_by(self) -> str | None: ...
    @property
    def changed_at(self) -> datetime | None: ...
    @property
    def reason(self) -> str | None: ...


def who_and_why(state: Stamped) -> str:
    return f"by {state.changed_by} at {text(state.changed_at)}" + (f": {state.reason}" if state.reason else "")


def may_go_on(
    action: str, *, yes: bool, dry_run: bool, as_json: bool, jobs: int, ask: bool = True, examples: Sequence[str] = ()
) -> bool:
    """`action` is like "cancel 12 jobs". False for a dry run; without consent, an error."""
    if dry_run:
        data = {"dry_run": True, "jobs": jobs} | ({"examples": examples} if examples else {})
        report(as_json, data, f"Would {action}.", *(f"  {line}" for line in examples))
        return False
    if yes or not ask or not jobs:
        return True
    if not is_interactive():
        raise InvalidInputError(f"This would {action}. Nothing was changed.", "To go ahead, add --yes.")
    try:
        if Confirm.ask(text(f"{action[0].upper()}{action[1:]}?"), default=False, console=err):
            return True
    except EOFError:
        pass
    raise DrydockError("Nothing was changed.")


def report(as_json: bool, data: object, *lines: str) -> None:
    if as_json:
        print_json(data)
        return
    for line in filter(None, lines):
        say(line)


def show_rows(headers: Sequence[str], rows: Iterable[Sequence[object]], if_none: str) -> None:
    if listed := list(rows):
        print_table(headers, listed)
    else:
        say(if_none)


def parse_time(spelled: str, name: str) -> datetime:
    try:
        moment = datetime.fromisoformat(spelled.strip().upper().replace(" UTC", "Z"))
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise InvalidInputError(f"{name} is {spelled!r}, not a time with a zone.", "Write it like 2030-01-31T09:00Z.")
    return moment
