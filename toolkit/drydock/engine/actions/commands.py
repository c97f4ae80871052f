"""Shell commands, which are never repeated blindly."""

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from drydock.engine.actions.base import Action, Role
from drydock.engine.context import Result, StepContext, StepFailure, Undone
from drydock.engine.events import Notice
from drydock.engine.processes import Exit, find_leftover, is_running, run_command, stop_group
from drydock.engine.shell_text import Command
from drydock.engine.values import as_text
from drydock.targets.model import Check, Verdict

DOUBT_CHOICES = {"--in-doubt done": "If the command took effect", "--in-doubt retry": "To run the command again"}
_FAILURE_CHOICES = {"": "To run the command again", "--in-doubt done": "If you have done it by hand"}
_LINES_KEPT_OF_A_FAILURE = 10

Attempt = dict[str, Any]
"""In the step's memo under `command` or `undo`: `exit`, null until the end is seen, and `process` while it runs."""


@dataclass(frozen=True, kw_only=True)
class Shell(Action):
    """Runs a command with `sh -c` and streams its output. Results: `output`, the end of what it printed.

    Its intent is journalled first. After a crash it is in doubt: the probe decides, or it is repeatable, or you say.
    """

    relies_on_fence = True
    command: Annotated[Command, "What to run."]
    timeout: Annotated[timedelta, "It is stopped after this long, and is then in doubt."] = timedelta(hours=1)
    probe: Annotated[Command | None, "Exits 0 if the command has taken effect and 1 if it has not."] = None
    undo_: Annotated[Command | None, "What `abort` runs. It must cope with a command that was cut short."] = None
    repeatable: Annotated[bool, "Running it, or its undo, twice does no harm."] = False

    def describe(self) -> str:
        return f"Run: {self.command}"

    def describe_check(self) -> str:
        return "The command exits 0" + (f", and so does: {self.probe}" if self.probe else ".")

    def describe_undo(self) -> str:
        return f"Runs: {self.undo_}" if self.undo_ else "It cannot be undone; abort says so."

    def execute(self, ctx: StepContext) -> None:
        if reason := self._took_effect(ctx, "command", self.probe):
            ctx.finish(Result(f"The command was not run again: {reason}.", {"output": ctx.memo.get("output", "")}))
            return
        ended = self._run_journalled(ctx, "command", self.command)
        if self.probe and not (check := self._probe(ctx, self.probe)).passed:
            raise StepFailure(f"The command exited 0, but its probe {check.summary}.", choices=_FAILURE_CHOICES)
        ctx.finish(Result("The command succeeded.", {"output": ended.output}))

    def undo_relies_on_fence(self, ctx: StepContext) -> bool:
        return bool(self.undo_ and ctx.memo.get("command"))

    def undo(self, ctx: StepContext) -> None:
        if not (attempt := ctx.memo.get("command")):
            return
        _stop_leftover(ctx, attempt)
        if not self.undo_:
            ran = attempt["exit"] == 0 or ctx.record.status == "done"
            how = "ran" if ran else "failed, perhaps half way" if attempt["exit"] else "may have run"
            ctx.finish_undo(Undone(f"The command {how}, and cannot be undone: {self.command}", complete=False))
        elif reason := self._took_effect(ctx, "undo", probe=None):
            ctx.finish_undo(Undone(f"Its undo was not run again: {reason}."))
        else:
            self._run_journalled(ctx, "undo", self.undo_)
            ctx.finish_undo(Undone(f"Ran its undo: {self.undo_}"))

    def _took_effect(self, ctx: StepContext, purpose: str, probe: Command | None) -> str | None:
        """How it is known that an earlier attempt took effect, or None if the command is to be run."""
        if not (attempt := ctx.memo.get(purpose)):
            return None
        if attempt["exit"] == 0 and not probe:
            return "it had exited 0"
        if not ctx.operator.in_doubt and (probe or self.repeatable):
            self._await_leftover(ctx, attempt)
            verdict = self._probe(ctx, probe).verdict if probe else Verdict.UNKNOWN
            if verdict is Verdict.PASS:
                return "its probe finds that it took effect"
            if verdict is Verdict.FAIL or self.repeatable:
                return None
        if not ctx.operator.in_doubt and attempt["exit"]:
            return None
        return _ask_operator(ctx, purpose, attempt)

    def _run_journalled(self, ctx: StepContext, purpose: str, command: Command) -> Exit:
        command = _substituted(ctx, purpose, command)
        command.bind()  # A value that is missing must stop the step before it is in doubt.
        ctx.remember(**{purpose: {"exit": None}})

        def started(process: dict[str, Any]) -> None:
            ctx.remember(**{purpose: {"exit": None, "process": process}})
            ctx.underway()

        ended = run_command(ctx, command, self.timeout.total_seconds(), started)
        ctx.session.revive()
        last_lines = ended.output.splitlines()[-_LINES_KEPT_OF_A_FAILURE:]
        if ended.code is None or ended.code < 0:
            how = f"was stopped after {as_text(self.timeout)}" if ended.code is None else f"got signal {-ended.code}"
            raise StepFailure(f"The command {how}, so it is in doubt.", last_lines, choices=DOUBT_CHOICES)
        printed = {"output": ended.output, "masked": ended.masked} if purpose == "command" else {}
        ctx.remember(**{purpose: {"exit": ended.code}}, **printed)
        if ended.code:
            raise StepFailure(f"The command exited {ended.code}.", last_lines, choices=_FAILURE_CHOICES)
        return ended

    def _probe(self, ctx: StepContext, probe: Command) -> Check:
        code = run_command(ctx, _substituted(ctx, "probe", probe), self.timeout.total_seconds()).code
        ctx.session.revive()
        verdict = Verdict.PASS if code == 0 else Verdict.FAIL if code == 1 else Verdict.UNKNOWN
        return Check(verdict, "did not end in time" if code is None else f"exited {code}")

    def _await_leftover(self, ctx: StepContext, attempt: Attempt) -> None:
        deadline = time.monotonic() + self.timeout.total_seconds()
        leftover = find_leftover(attempt.get("process"))
        while leftover and is_running(leftover) and time.monotonic() < deadline:
            ctx.progress(Check(Verdict.UNKNOWN, f"The earlier attempt is still running, as process {leftover.pid}."))
            time.sleep(ctx.options.poll_interval)
        _stop_leftover(ctx, attempt)


@dataclass(frozen=True, kw_only=True)
class Deploy(Shell):
    """A `shell` step that ships the new code. Lint wants a drain before it, and a rehearsal switches versions here."""

    role = Role.DEPLOY

    def describe(self) -> str:
        return f"Deploy: {self.command}"


def _ask_operator(ctx: StepContext, purpose: str, attempt: Attempt) -> str | None:
    situation = (
        f"The {purpose} of step {ctx.step_id} is in doubt: it was started, and may or may not have taken effect."
    )
    if leftover := find_leftover(attempt.get("process")):
        situation += f" It is still running on this machine, as process {leftover.pid}."
    elif process := attempt.get("process"):
        situation += f" It was process {process['pid']} on {process['host']}."
    if not (answer := ctx.operator.settle_doubt(situation)):
        raise StepFailure(situation, remedy="Find out whether it took effect.", choices=DOUBT_CHOICES)
    ctx.session.revive()
    ctx.journal.note("settled", f"Said --in-doubt {answer}.", ctx.step_id)
    if answer == "done":
        return f"{ctx.journal.actor} says that it took effect"
    _stop_leftover(ctx, attempt)
    return None


def _stop_leftover(ctx: StepContext, attempt: Attempt) -> None:
    if leftover := find_leftover(attempt.get("process")):
        ctx.emit(Notice(f"Stopping the earlier attempt at {ctx.step_id}, still running as process {leftover.pid}."))
        stop_group(leftover)


def _substituted(ctx: StepContext, purpose: str, command: Command) -> Command:
    substitute = ctx.options.substitute
    return substitute(ctx.step_id, ctx.action_name, purpose, command) if substitute else command
