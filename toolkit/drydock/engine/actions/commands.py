"""Shell commands, which are never repeated blindly."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from drydock.engine.actions.base import Role
from drydock.engine.actions.outside.attempts import (
    NOT_REPEATABLE,
    OutsideAction,
    Retries,
    RetryPause,
    is_said_done,
    keep_trying,
)
from drydock.engine.actions.statements import RunCommand, Statements
from drydock.engine.language.shell_text import Command
from drydock.engine.language.values import as_text
from drydock.engine.language.written import Folder, Variables, in_surroundings
from drydock.engine.steps.context import NotStarted, Result, StepContext, StepFailure, Undone
from drydock.engine.steps.events import Notice
from drydock.engine.steps.leftovers import Attempt, stop_leftovers, tree_of
from drydock.engine.steps.processes import Exit, run_command
from drydock.polling import looks
from drydock.processes.tree import ProcessTree, is_running, name_processes
from drydock.targets.model import Check, Verdict

DOUBT_CHOICES = {"--in-doubt done": "If the command took effect", "--in-doubt retry": "To run the command again"}
_FAILURE_CHOICES = {"": "To run the command again", "--in-doubt done": "If you have done it by hand"}
_LINES_KEPT_OF_A_FAILURE = 10
_NOT_FOR_SH = "Correct it. It runs under sh, so put what needs bash in a script."
_TIME_TO_END = 2.0
"""Seconds that a command which is said to be done gets to show it."""


@dataclass(frozen=True, kw_only=True)
class Shell(OutsideAction):
    """Runs a command with `sh -c` and shows its output as it comes.

    If the run is interrupted during the command, the command is *in doubt*: nobody knows whether it took effect.
    `resume` then runs the `probe` to find out, or runs a `repeatable` command again. Otherwise it asks you to decide.

    Results: `output` is the end of what the command printed.
    """

    command: Annotated[Command, "What to run."]
    timeout: Annotated[timedelta, "After this long, the command is stopped and is in doubt."] = timedelta(hours=1)
    probe: Annotated[Command | None, "A test that exits 0 if the command has taken effect, and 1 if not."] = None
    undo_: Annotated[Command | None, "The command that `abort` runs. It must cope with half-finished work."] = None
    repeatable: Annotated[bool, "Whether it is safe to run the command, or its undo, twice."] = False
    retries: Retries = 0
    retry_pause: RetryPause = timedelta(seconds=2)
    cwd: Annotated[Folder | None, "Where the command, its probe and its undo run, relative to the run's folder."] = None
    env: Annotated[
        Variables | None, "Environment variables for the command, its probe and its undo. `null` removes one."
    ] = None
    runs_in_rehearsal: Annotated[bool, "Whether a rehearsal really runs it, on its throwaway database."] = False
    each_database: Annotated[bool, "In a run over many databases, run the command once for each database."] = False
    statements = Statements(language=RunCommand())

    def describe(self) -> str:
        return f"Run{self._place}: {self.command}"

    @property
    def _place(self) -> str:
        return f" in {self.cwd}" if self.cwd else ""

    def mistakes(self) -> Iterator[tuple[str, str]]:
        if self.retries and not self.repeatable:
            yield NOT_REPEATABLE
        for key, command in {"command": self.command, "probe": self.probe, "undo": self.undo_}.items():
            if command and (fault := command.syntax_fault()):
                yield f"cannot run its {key}: {fault}.", _NOT_FOR_SH

    def is_repeatable(self) -> bool:
        return self.repeatable

    def describe_check(self) -> str:
        return "The command exits 0" + (f", and so does: {self.probe}" if self.probe else ".")

    def describe_undo(self) -> str:
        return f"Runs: {self.undo_}" if self.undo_ else "It cannot be undone; abort says so."

    def execute(self, ctx: StepContext) -> None:
        if reason := self._took_effect(ctx, "command", self.probe):
            ctx.finish(Result(f"The command was not run again: {reason}.", {"output": ctx.memo.get("output", "")}))
            return
        ended = self._run_until_passed(ctx, "command", self.command, self.probe)
        ctx.finish(Result("The command succeeded.", {"output": ended.output}))

    def describe_remains(self, ctx: StepContext, code: int | None) -> str:
        ran = code == 0 or ctx.record.status == "done"
        how = "ran" if ran else "failed, perhaps half way" if code else "may have run"
        return f"The command {how}, and cannot be undone: {self.command}"

    def carry_out_undo(self, ctx: StepContext) -> None:
        assert self.undo_
        if reason := self._took_effect(ctx, "undo", probe=None):
            ctx.finish_undo(Undone(f"Its undo was not run again: {reason}."))
        else:
            self._run_until_passed(ctx, "undo", self.undo_, probe=None)
            ctx.finish_undo(Undone(f"Ran its undo: {self.undo_}"))

    def _took_effect(self, ctx: StepContext, purpose: str, probe: Command | None) -> str | None:
        """How it is known that an earlier attempt took effect, or None if the command is to be run."""
        if not (attempt := ctx.memo.get(purpose)):
            return None
        if attempt["exit"] == 0 and not probe:
            return "it had exited 0"
        if not ctx.operator.in_doubt and (probe or self.repeatable):
            verdict = self._probe_earlier(ctx, purpose, probe)
            if verdict is Verdict.PASS:
                return "its probe finds that it took effect"
            if verdict is Verdict.FAIL or self.repeatable:
                return None
        if not ctx.operator.in_doubt and attempt["exit"]:
            return None
        return _ask_operator(ctx, purpose, attempt)

    def _run_until_passed(self, ctx: StepContext, purpose: str, command: Command, probe: Command | None) -> Exit:
        def attempt() -> Exit:
            ended = self._run_journalled(ctx, purpose, command)
            if probe and not (check := self._probe(ctx, probe)).passed:
                raise StepFailure(f"The command exited 0, but its probe {check.summary}.", choices=_FAILURE_CHOICES)
            return ended

        return keep_trying(ctx, attempt, self.retries if self.repeatable else 0, self.retry_pause)

    def _to_run(self, ctx: StepContext, purpose: str, command: Command) -> Command:
        command, substitute = in_surroundings(command, self.cwd, self.env), ctx.options.substitute
        return substitute(ctx.step_id, ctx.action_name, purpose, command) if substitute else command

    def _run_journalled(self, ctx: StepContext, purpose: str, command: Command) -> Exit:
        stop_leftovers(ctx, purpose)
        ended = run_command(ctx, self._to_run(ctx, purpose, command), self.timeout.total_seconds(), purpose)
        last_lines = ended.output.splitlines()[-_LINES_KEPT_OF_A_FAILURE:]
        if ended.code is None or ended.code < 0:
            how = f"was stopped after {as_text(self.timeout)}" if ended.code is None else f"got signal {-ended.code}"
            raise StepFailure(f"The command {how}, so it is in doubt.", last_lines, choices=DOUBT_CHOICES)
        if ended.code:
            raise StepFailure(f"The command exited {ended.code}.", last_lines, choices=_FAILURE_CHOICES)
        return ended

    def _probe(self, ctx: StepContext, probe: Command) -> Check:
        code = run_command(ctx, self._to_run(ctx, "probe", probe), self.timeout.total_seconds()).code
        verdict = Verdict.PASS if code == 0 else Verdict.FAIL if code == 1 else Verdict.UNKNOWN
        return Check(verdict, "did not end in time" if code is None else f"exited {code}")

    def _probe_earlier(self, ctx: StepContext, purpose: str, probe: Command | None) -> Verdict:
        """Waits for the command itself. What it has left behind stays only if the probe passes, as after a success."""
        tree = tree_of(ctx, purpose)
        for is_last in looks(self.timeout.total_seconds(), ctx.options.poll_interval):
            if not ((leader := tree.leader) and is_running(leader)):
                break
            ctx.progress(Check(Verdict.UNKNOWN, f"The earlier attempt is still running, as process {leader.pid}."))
            if is_last:
                stop_leftovers(ctx, purpose)
        ctx.session.revive()
        if not probe:
            return Verdict.UNKNOWN
        left, verdict = tree.running(), self._probe(ctx, probe).verdict
        if left and verdict is Verdict.FAIL:
            # They may take effect up to the moment that they are stopped.
            stop_leftovers(ctx, purpose)
            return self._probe(ctx, probe).verdict
        if left and verdict is Verdict.PASS:
            ctx.emit(Notice(f"The {purpose} of {ctx.step_id} has left {name_processes(left)} running."))
        return verdict


@dataclass(frozen=True, kw_only=True)
class Deploy(Shell):
    """Runs the command that ships the new code.

    It works like `shell`, with two differences. A rehearsal switches its workers to the new version at this step. Lint
    refuses the step if it comes before the drain, unless the runbook has `versions_overlap: true`.
    """

    role = Role.DEPLOY

    def describe(self) -> str:
        return f"Deploy{self._place}: {self.command}"


def _ask_operator(ctx: StepContext, purpose: str, attempt: Attempt) -> str | None:
    situation = (
        f"The {purpose} of step {ctx.step_id} is in doubt: it was started, and may or may not have taken effect."
    )
    tree = tree_of(ctx, purpose)
    if left := tree.running():
        situation += f" It is still running on this machine, as {name_processes(left)}."
    elif process := attempt.get("process"):
        situation += f" It was process {process['pid']} on {process['host']}."
    unanswered = NotStarted if left else StepFailure
    is_done = is_said_done(ctx, situation, DOUBT_CHOICES, unanswered, lambda: _require_ended(ctx, purpose, tree))
    return f"{ctx.journal.actor} says that it took effect" if is_done else None


def _require_ended(ctx: StepContext, purpose: str, tree: ProcessTree) -> None:
    """Once the command itself has ended, the operator can vouch for the daemons that it was meant to leave."""
    for is_last in looks(_TIME_TO_END, ctx.options.poll_interval):
        left = tree.running()
        may_vouch = tree.leader not in left
        vouched = [process for process in left if may_vouch and str(process.pid) in ctx.operator.vouched]
        if not (others := tree.running(apart_from=vouched)):
            break
        if is_last:
            choices = {"--in-doubt done": "Once it has ended", "--in-doubt retry": "To stop it and run it again"}
            if may_vouch and purpose == "command":
                pids = ",".join(str(process.pid) for process in (*vouched, *others))
                choices[f"--in-doubt done --vouch {pids}"] = "If it is meant to go on running"
            raise NotStarted(
                f"The {purpose} of step {ctx.step_id} was not taken as done, because it is still running on this "
                f"machine, as {name_processes(others)}.",
                choices=choices,
            )
    if vouched:
        ctx.journal.note("vouched", f"Vouched for {name_processes(vouched)}.", ctx.step_id)
