"""A person's consent."""

from dataclasses import dataclass
from typing import Annotated

from drydock.engine.actions.base import Action
from drydock.engine.actions.statements import Question, Statements
from drydock.engine.steps.context import Result, StepContext, StepFailure


@dataclass(frozen=True, kw_only=True)
class Approve(Action):
    """Asks the operator, and journals who agreed. Without a terminal it needs `--yes`. Results: `by`."""

    question: Annotated[str, "What to ask."]
    statements = Statements(language=Question())

    def describe(self) -> str:
        return f"Ask: {self.question}"

    def describe_check(self) -> str:
        return "The journal names who agreed."

    def execute(self, ctx: StepContext) -> None:
        ctx.underway()
        if not ctx.operator.approve(self.question):
            raise StepFailure(f"Not approved: {self.question}")
        ctx.session.revive()
        how = " with --yes" if ctx.operator.yes else ""
        ctx.finish(Result(f"Approved by {ctx.journal.actor}{how}: {self.question}", {"by": ctx.journal.actor}))
