"""Trying a step again: by itself if that is safe, and otherwise on the operator's word."""

import itertools
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Annotated, TypeVar

from drydock.durations import format_duration
from drydock.engine.actions.base import Action
from drydock.engine.language.arguments import Range
from drydock.engine.steps.context import NotStarted, StepContext, StepFailure, Undone
from drydock.engine.steps.events import Notice
from drydock.polling import looks
from drydock.targets.model import Check, Verdict

T = TypeVar("T")

Retries = Annotated[
    int, "How many more times to try after a failure. The step must be repeatable.", Range(0, 100, "Use 0 to 100.")
]
RetryPause = Annotated[
    timedelta, "The time between two tries.", Range(timedelta(milliseconds=10), timedelta(days=1), "Use one like 5s.")
]
NOT_REPEATABLE = "would try again, though it is not repeatable.", "If twice does no harm, add repeatable: true."


class OutsideAction(Action):
    """It acts outside the database, and journals its attempt first. It has the arguments `undo` and `each_database`."""

    relies_on_fence = True

    @abstractmethod
    def carry_out_undo(self, ctx: StepContext) -> None: ...

    @abstractmethod
    def describe_remains(self, ctx: StepContext, code: int | None) -> str:
        """Of an attempt that ended with `code`, or is in doubt, and has no undo."""

    def runs_once(self) -> bool:
        return not self.argument("each_database")

    def undo_relies_on_fence(self, ctx: StepContext) -> bool:
        return bool(self.argument("undo") and ctx.memo.get("command"))

    def undo(self, ctx: StepContext) -> None:
        if not (attempt := ctx.memo.get("command")):
            return
        if self.argument("undo"):
            self.carry_out_undo(ctx)
        else:
            ctx.finish_undo(Undone(self.describe_remains(ctx, attempt["exit"]), complete=False))


def keep_trying(ctx: StepContext, attempt: Callable[[], T], retries: int, pause: timedelta, patience: float = 0) -> T:
    """Until it passes, or has used up both its retries and its `patience` in seconds."""
    began = time.monotonic()
    for number in itertools.count(1):
        try:
            return attempt()
        except NotStarted:
            raise
        except StepFailure as failure:
            spent = time.monotonic() - began
            if number > retries and spent >= patience:
                if number > 1:
                    failure.message += f" It was tried {number} times in {format_duration(spent)}."
                    failure.args = (failure.message, failure.remedy)
                raise
            said = failure.message
        if number <= retries:
            words = f"Try {number} of {retries + 1} failed. {said}"
            ctx.session.revive()
            ctx.journal.note("retry", words, ctx.step_id)
            ctx.emit(Notice(f"{words} Trying again in {format_duration(pause)}."))
        seconds = pause.total_seconds()
        rest(ctx, seconds if number <= retries else min(seconds, patience - spent), said)
    raise AssertionError


def rest(ctx: StepContext, seconds: float, said: str = "") -> None:
    """Without `said` it shows the time that is left. The wait ends at once if the run is taken over."""
    end = time.monotonic() + seconds
    for is_last in looks(seconds, ctx.options.poll_interval):
        if not is_last:
            ctx.progress(Check(Verdict.UNKNOWN, said or f"{format_duration(_coarsely(end - time.monotonic()))} to go."))
    ctx.session.revive()


def _coarsely(seconds: float) -> int:
    """A log gets a line whenever the words change."""
    unit = 60 if seconds > 60 else 10 if seconds > 10 else 1
    return math.ceil(seconds / unit) * unit


def is_said_done(
    ctx: StepContext,
    situation: str,
    choices: Mapping[str, str],
    unanswered: type[StepFailure] = StepFailure,
    check_done: Callable[[], None] = lambda: None,
) -> bool:
    """Asks the operator about an attempt in doubt. False means that it is to be made again.

    `check_done` may refuse a `done` before it is journalled.
    """
    if not (answer := ctx.operator.settle_doubt(situation)):
        raise unanswered(situation, remedy="Find out whether it took effect.", choices=choices)
    ctx.session.revive()
    if answer == "done":
        check_done()
    ctx.journal.note("settled", f"Said --in-doubt {answer}.", ctx.step_id)
    return answer == "done"
