"""Steps for people: a consent, and work that is done by hand."""

import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal

from drydock.db.errors import InvalidInputError
from drydock.durations import format_duration
from drydock.engine.actions.base import Action
from drydock.engine.actions.statements import SQL, Ask, Note, Progress, Question, Statements
from drydock.engine.journal import questions
from drydock.engine.journal.questions import Answer, Answerers
from drydock.engine.journal.reading import Waiting
from drydock.engine.language.values import NO_NAMES, Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.polling import looks
from drydock.targets.model import Check, Verdict

_ASK_AGAIN = {"": "To ask again"}


@dataclass(frozen=True, kw_only=True)
class Approve(Action):
    """Asks the operator a question, and records in the journal who agreed. Without a terminal, it needs `--yes`.

    With `by` or `member_of`, the step instead waits for `drydock approve`, which can be run on any machine. `--yes`
    does not answer such a step.

    Results: `by` names the person who agreed.
    """

    question: Annotated[str, "What to ask."]
    by: Annotated[Literal["someone-else"] | None, "With this, the person who started the run may not answer."] = None
    member_of: Annotated[str | None, "Only a login that is a member of this database role may answer."] = None
    timeout: Annotated[timedelta, "How long to wait for `drydock approve`."] = timedelta(hours=1)
    statements = Statements(language=Question())

    @classmethod
    def variant_for(cls, given: Collection[str]) -> type[Action]:
        # Another package's subclass keeps its own code.
        return ApproveFromElsewhere if cls is Approve and {"by", "member_of"}.intersection(given) else cls

    def runs_once(self) -> bool:
        return True

    def describe(self) -> str:
        member = f" a member of {self.member_of}" if self.member_of else ""
        whom = f" someone else, who is{member}" if self.by and member else " someone else" if self.by else member
        return f"Ask{whom}: {self.question}"

    def describe_check(self) -> str:
        if self.by or self.member_of:
            return f"They answer with drydock approve within {as_text(self.timeout)}, and the journal names them."
        return "The journal names who agreed."

    def preflight(self, ctx: Context) -> list[str]:
        # No refusal, because a rehearsal's server has none of the team's roles.
        return [lack] if (lack := self._lack_of_role(ctx)) else []

    def execute(self, ctx: StepContext) -> None:
        if self.by or self.member_of:
            if not ctx.options.substitute and (lack := self._lack_of_role(ctx)):
                raise StepFailure(lack, choices={"": "Once the role is there"})
            asked = _Asked(ctx, 0, self.question, Answerers(bool(self.by), self.member_of))
            by, how = asked.await_approval(self.timeout).by, ""
        else:
            ctx.underway()
            if not ctx.operator.approve(self.question):
                raise StepFailure(f"Not approved: {self.question}")
            ctx.session.revive()
            by, how = ctx.journal.actor, " with --yes" if ctx.operator.yes else ""
        ctx.finish(Result(f"Approved by {by}{how}: {self.question}", {"by": by}))

    def _lack_of_role(self, ctx: Context) -> str:
        query = "select from pg_catalog.pg_roles where rolname = %s"
        if self.member_of and ctx.conn.execute(query, [self.member_of]).fetchone() is None:
            return f"There is no database role {self.member_of}, so nobody can approve: {self.question}"
        return ""


class _Approver(Progress):
    by: str | None = None


@dataclass(frozen=True, kw_only=True)
class ApproveFromElsewhere(Approve):
    """An `approve` step that has `by` or `member_of`. By hand there is no journal, so a second session answers."""

    statements = Statements(
        opening=(Ask(SQL["how_to_approve"]),),
        checks=(Ask(SQL["is_approved"]),),
        patience=("timeout",),
        closing=(Note(SQL["who_approved"]),),
        progress=_Approver,
        results=("by",),
    )


@dataclass(frozen=True, kw_only=True)
class Manual(Action):
    """Asks a person to do something by hand, and records in the journal who confirmed each item of the checklist.

    The step asks on the terminal. Without a terminal, or with `--yes`, it waits for one `drydock approve` for each
    item. A resumed run continues at the first item that has not been confirmed.

    Results: `by` names who confirmed the work.
    """

    relies_on_fence = True
    task: Annotated[str, "What is to be done."]
    checklist: Annotated[Names, "The items to confirm. By default, the task is confirmed as a whole."] = NO_NAMES
    timeout: Annotated[timedelta, "How long to wait for each `drydock approve`."] = timedelta(hours=1)

    def runs_once(self) -> bool:
        return True

    def describe(self) -> str:
        return f"By hand: {self.task}"

    def describe_check(self) -> str:
        items = " ".join(f"({number}) {item}" for number, item in enumerate(self.checklist, 1))
        return f"A person confirms each of these: {items}" if items else "A person confirms that it is done."

    def describe_undo(self) -> str:
        return "It cannot be undone; abort says what had been confirmed."

    def execute(self, ctx: StepContext) -> None:
        names = []
        for number, item in enumerate(self.checklist or [self.task]):
            place = f" ({self.task}, {number + 1} of {len(self.checklist)})" if self.checklist else ""
            asked = _Asked(ctx, number, f"Is this done: {item}{place}", Answerers())
            asked.ask_the_operator()
            names.append(asked.await_approval(self.timeout).by)
        by = ", ".join(dict.fromkeys(names))
        ctx.finish(Result(f"Confirmed by {by}: {self.task}", {"by": by}))

    def undo(self, ctx: StepContext) -> None:
        answers = {item: _answer(ctx, number, Answerers()) for number, item in enumerate(self.checklist or [self.task])}
        # Of many databases, only one has the answers.
        is_done = ctx.record.status == "done"
        done = (
            "; ".join(item for item, answer in answers.items() if is_done or (answer and answer.approved)) or "nothing"
        )
        ctx.finish_undo(
            Undone(f"Undo by hand what was done of: {self.task.rstrip('.')}. Confirmed: {done}", complete=False)
        )


class _Asked:
    """One of a step's questions. It is put once, and stays open through timeouts and crashes until it is answered."""

    def __init__(self, ctx: StepContext, number: int, question: str, answerers: Answerers) -> None:
        self._ctx, self._number, self._question, self._answerers = ctx, number, question, answerers
        if not self._read():
            with ctx.transaction():
                ctx.remember(**{_key(number): questions.ask(ctx.journal, ctx.step_id, question, answerers)})
        ctx.underway()

    def ask_the_operator(self) -> None:
        ctx = self._ctx
        if not (waiting := self._waiting()) or waiting.id != ctx.memo[_key(self._number)]:
            return
        is_done = True if ctx.options.substitute else ctx.operator.confirm_done(self._question)
        ctx.session.revive()
        if is_done:
            # A colleague may have answered while the prompt stood, and the first answer counts.
            with suppress(InvalidInputError), ctx.transaction():
                questions.answer(ctx.conn, waiting, approved=True, actor=ctx.journal.actor)
        elif is_done is not None:
            raise StepFailure(f"Not confirmed. {self._question}", choices=_ASK_AGAIN)

    def await_approval(self, timeout: timedelta) -> Answer:
        ctx = self._ctx
        if ctx.options.substitute:
            return Answer(True, "the rehearsal's stand-in", "")
        whom = waiting.waits_for if (waiting := self._waiting()) else "anyone"
        command = self._how_to_answer()
        for is_last in looks(timeout.total_seconds(), ctx.options.poll_interval):
            if not (answer := self._read()):
                raise StepFailure("The question has been removed from the journal.", choices=_ASK_AGAIN)
            if answer.approved:
                return answer
            if answer.approved is not None:
                ctx.remember(**{_key(self._number): None})
                reason = [f"Reason: {answer.reason}"] if answer.reason else []
                raise StepFailure(f"Refused by {answer.by}: {self._question}", reason, choices=_ASK_AGAIN)
            if not is_last:
                summary = f'Waiting for {whom} to answer "{self._question}" with: {command}'
                ctx.progress(Check(Verdict.UNKNOWN, summary))
        raise StepFailure(
            f"Timed out after {format_duration(timeout)} with no answer from {whom}: {self._question}",
            choices={"": f"After {command}, or to wait again"},
        )

    def _how_to_answer(self) -> str:
        """It is passed on to a colleague, whose shell may lead to another database."""
        run_id = self._ctx.journal.run_id
        environment = self._ctx.session.history.events(run_id)[0].data.get("environment")
        return shlex.join(["drydock", "approve", str(run_id), *(["--env", environment] if environment else [])])

    def _read(self) -> Answer | None:
        return _answer(self._ctx, self._number, self._answerers)

    def _waiting(self) -> Waiting | None:
        return self._ctx.session.history.run(self._ctx.journal.run_id).waiting


def _answer(ctx: StepContext, number: int, answerers: Answerers) -> Answer | None:
    return questions.read_answer(ctx.journal, ctx.step_id, ctx.memo.get(_key(number)), answerers)


def _key(number: int) -> str:
    """Of the memo, where the question's id is kept."""
    return f"question {number + 1}"
