"""What the queue's command groups share."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import typer

from drydock.cli.common import Common, require_consent
from drydock.cli.options import DryRun, Yes
from drydock.cli.output import text
from drydock.db.errors import InvalidInputError
from drydock.queue.client.operations.controls import QueueSummary
from drydock.queue.client.operations.limits import Limit
from drydock.queue.client.operations.schedules import Schedule

Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for whoever looks next.")]


def who_and_why(state: Limit | QueueSummary | Schedule) -> str:
    return f"by {state.changed_by} at {text(state.changed_at)}" + (f": {state.reason}" if state.reason else "")


@dataclass(frozen=True)
class Consent(Common):
    dry_run: DryRun = False
    yes: Yes = False

    def may_go_on(self, action: str, jobs: int, *, ask: bool = True, examples: Sequence[str] = ()) -> bool:
        """`action` is like "cancel 12 jobs". False for a dry run; without consent, an error."""
        if self.dry_run:
            data = {"dry_run": True, "jobs": jobs} | ({"examples": examples} if examples else {})
            self.report(data, f"Would {action}.", *(f"  {line}" for line in examples))
        elif ask and jobs and not self.yes:
            require_consent(action)
        return not self.dry_run


def parse_time(spelled: str, name: str) -> datetime:
    try:
        moment = datetime.fromisoformat(spelled.strip().upper().replace(" UTC", "Z"))
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise InvalidInputError(f"{name} is {spelled!r}, not a time with a zone.", "Write it like 2030-01-31T09:00Z.")
    return moment
