"""A pause of a fixed length."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from drydock.engine.actions.base import Action
from drydock.engine.actions.outside.attempts import rest
from drydock.engine.actions.statements import Pause, Statements
from drydock.engine.language.values import as_text
from drydock.engine.steps.context import Result, StepContext


@dataclass(frozen=True, kw_only=True)
class Sleep(Action):
    """Waits for a fixed time.

    A resumed run sleeps only for the time that is left. A rehearsal does not sleep.
    """

    changeable = frozenset({"duration"})
    duration: Annotated[timedelta, "How long to sleep."]
    statements = Statements(language=Pause())

    def describe(self) -> str:
        return f"Sleep for {as_text(self.duration)}"

    def runs_once(self) -> bool:
        return True

    def execute(self, ctx: StepContext) -> None:
        if "since" not in ctx.memo:
            ctx.remember(since=ctx.began_at.isoformat())
        ctx.underway()
        if ctx.options.substitute:
            ctx.finish(Result("A rehearsal does not sleep."))
            return
        left = datetime.fromisoformat(ctx.memo["since"]) + self.duration - ctx.session.now()
        rest(ctx, left.total_seconds())
        ctx.finish(Result(f"{as_text(self.duration)} passed."))
