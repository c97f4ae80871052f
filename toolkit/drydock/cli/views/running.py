"""Draws a run: live on a terminal, and as plain lines in a log."""

import shlex
import time
from collections import deque
from dataclasses import dataclass, replace
from threading import Event, Thread
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.prompt import Prompt
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from drydock.cli.common import AGAIN
from drydock.cli.output import err, explain, is_interactive, out, print_table, printable, say, text
from drydock.cli.views.drawing import Drawing
from drydock.durations import format_duration
from drydock.engine.execution.outcome import Failure, Outcome
from drydock.engine.journal.settings import Conflict
from drydock.engine.steps import events
from drydock.engine.steps.operator import ConflictAnswer, DoubtAnswer, Operator, Preview
from drydock.targets.model import Check
from drydock.wording import listing, sentence

MARKS = {
    "done": ("✓", "green"),
    "skipped": ("-", "yellow"),
    "failed": ("✗", "red"),
    "undone": ("↩", "green"),
    "not undone": ("!", "yellow"),
}
_LOG_PROGRESS_AFTER = 1.0
_LOG_PROGRESS_EVERY = 15.0
_BLOCKERS_SHOWN = 5
_WAVES_SHOWN = 5
_FRAME_SECONDS = 1 / 8


def print_preview(plan: Preview, console: Console = out) -> None:
    title = plan.runbook if plan.run_id is None else f"{plan.verb.capitalize()} run {plan.run_id} ({plan.runbook})"
    say(text(title, "bold"), f": {plan.summary}" if plan.summary else "", console=console)
    say(f"{'' if plan.waves else 'Database '}{plan.database}, target {plan.target}", style="dim", console=console)
    for number, wave in enumerate(plan.waves[:_WAVES_SHOWN], 1):
        say(
            f"  Wave {number} of {len(plan.waves)}: " * (len(plan.waves) > 1) or "  ",
            listing(wave),
            style="dim",
            console=console,
        )
    say(console=console)
    rows = [(text(step.id, "bold"), step.description, text(step.now, "cyan")) for step in plan.steps]
    if plan.verb == "abort":
        rows.append((text("abort", "bold"), "Put back every value that the run changed.", text("")))
    print_table(("Step", "Undo" if plan.verb == "abort" else "What it does", "Now"), rows, console=console)
    say(console=console)
    for warning in plan.warnings:
        explain(f"warning: {warning}", "yellow", console)


@dataclass
class ConsoleOperator(Operator):
    """Asks only on a terminal. With `as_json` it draws on standard error, leaving standard output to the result."""

    as_json: bool = False
    connection: str = ""
    """What a suggested command needs in order to reach the run's database."""

    def __post_init__(self) -> None:
        self.console = err if self.as_json else out
        self._drawing = Drawing()
        self._view = _LiveView(self.console, self._drawing) if self.console.is_terminal else _LogView(self.console)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._rest()

    def notify(self, event: events.Event) -> None:
        if not isinstance(event, events.InDatabase):
            self._drawing.add(lambda: self._draw(event))

    def take_output(self, step_id: str, lines: deque[str]) -> None:
        if not self._drawing.is_behind:
            block = "\n".join(lines)
            self._drawing.add(lambda: self._draw_output(block), len(block))
            lines.clear()

    def _rest(self) -> None:
        self._drawing.add(self._view.rest)
        self._drawing.wait()

    def _draw_output(self, block: str) -> None:
        """The engine has masked it. It goes out in one piece, because laying out each line is very slow."""
        margin = "    | "
        body = margin + printable(block).replace("\n", f"\n{margin}") + "\n"
        self.console.print(Segments([Segment(body)]), soft_wrap=True)

    def _draw(self, event: events.Event) -> None:
        match event:
            case events.RunBegan():
                self._view.width = max(map(len, (*event.step_ids, "abort")))
                doing = "Aborting" if event.aborting else "Executing"
                say(f"{doing} run {event.run_id} ({event.runbook}).", style="bold", console=self.console)
            case events.StepStarted():
                self._view.started(event)
            case events.StepProgress():
                check = event.check
                if "drydock approve" in check.summary and not check.summary.endswith(self.connection):
                    check = replace(check, summary=f"{check.summary}\n{AGAIN} {self.connection}")
                self._view.progress(event.step_id, check)
            case events.StepEnded():
                self._view.ended(event)
            case events.CommandOutput():
                self._draw_output(event.line)
            case events.Notice():
                say(event.message, style="yellow", console=self.console)

    def consent(self, preview: Preview) -> bool:
        self._drawing.add(lambda: print_preview(preview, self.console))
        steps = "this step" if len(preview.steps) == 1 else f"these {len(preview.steps)} steps"
        return self.approve(f"Run {steps}?" if preview.verb == "run" else f"{preview.verb.capitalize()} it?")

    def approve(self, question: str) -> bool:
        if self.yes or not is_interactive():
            return self.yes
        return self._ask(question, ["y", "n"], "n") == "y"

    def confirm_done(self, item: str) -> bool | None:
        return self.approve(item) if self._may_ask() else None

    def settle_doubt(self, situation: str) -> DoubtAnswer | None:
        if self.in_doubt or not self._may_ask():
            return super().settle_doubt(situation)
        answer = self._ask(f"{situation}\nRun it again, take it as done, or stop?", ["retry", "done", "stop"], "stop")
        return "retry" if answer == "retry" else "done" if answer == "done" else None

    def settle_conflict(self, conflict: Conflict) -> ConflictAnswer | None:
        if self.changed or not self._may_ask():
            return self.changed
        question = f"{sentence(str(conflict))}\nKeep their value, overwrite it, or stop?"
        answer = self._ask(question, ["keep", "overwrite", "stop"], "stop")
        return "keep" if answer == "keep" else "overwrite" if answer == "overwrite" else None

    def _may_ask(self) -> bool:
        return is_interactive() and not self.yes

    def _ask(self, question: str, choices: list[str], default: str) -> str:
        self._rest()
        try:
            return Prompt.ask(
                text(question), choices=choices, default=default, case_sensitive=False, console=self.console
            )
        except EOFError:
            return default


class _LogView:
    width = 0

    def __init__(self, console: Console) -> None:
        self._console = console
        self._last_line_at = 0.0
        self._last_summary = ""

    def started(self, event: events.StepStarted) -> None:
        self._line(event.step_id, event.description)

    def progress(self, step_id: str, check: Check) -> None:
        silence = time.monotonic() - self._last_line_at
        if silence > (_LOG_PROGRESS_EVERY if check.summary == self._last_summary else _LOG_PROGRESS_AFTER):
            self._line(step_id, check.summary)

    def ended(self, event: events.StepEnded) -> None:
        self._line(event.step_id, f"{event.status} in {format_duration(event.seconds)}: {event.summary}")

    def rest(self) -> None:
        """Stop drawing, as before a question."""

    def _line(self, step_id: str, words: str) -> None:
        self._last_line_at, self._last_summary = time.monotonic(), words
        say(f"[{step_id}] {words}", console=self._console)


class _LiveView(_LogView):
    """One thread draws its frames and its lines. Rich's own thread can erase a line that is being printed."""

    def __init__(self, console: Console, drawing: Drawing) -> None:
        super().__init__(console)
        self._drawing = drawing
        self._resting = Event()
        self._step: events.StepStarted | None = None
        self._check: Check | None = None
        self._most = 0
        self._began = 0.0
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=console, get_renderable=self._render, transient=True, auto_refresh=False)

    def started(self, event: events.StepStarted) -> None:
        self._step, self._check, self._most, self._began = event, None, 0, time.monotonic()
        if not self._live.is_started:
            self._live.start()
            self._resting = Event()
            Thread(target=self._ask_for_frames, args=[self._resting], name="drydock-frames", daemon=True).start()

    def progress(self, step_id: str, check: Check) -> None:
        self._check, self._most = check, max(self._most, check.remaining or 0)

    def ended(self, event: events.StepEnded) -> None:
        self._step = None
        self._draw_frame()
        summary = Text.assemble(text(event.summary), text(f" {format_duration(event.seconds)}", "dim"))
        self._console.print(self._row(text(*MARKS[event.status]), event.step_id, summary))

    def rest(self) -> None:
        self._resting.set()
        self._live.stop()

    def _ask_for_frames(self, resting: Event) -> None:
        """One at a time, so that they do not pile up behind a slow terminal."""
        while not resting.wait(_FRAME_SECONDS):
            drawn = Event()
            self._drawing.add(self._draw_frame)
            self._drawing.add(drawn.set)
            drawn.wait()

    def _draw_frame(self) -> None:
        if self._live.is_started:
            self._live.refresh()

    def _render(self) -> RenderableType:
        step, check = self._step, self._check
        if not step:
            return Group()
        elapsed = text(f" {format_duration(round(time.monotonic() - self._began))}", "dim")
        lines: list[RenderableType] = [Text.assemble(text(step.description), elapsed)]
        if check and check.remaining:
            lines.append(ProgressBar(total=self._most, completed=self._most - check.remaining, width=40))
        if check:
            lines += [text(check.summary, "cyan"), *(text(line, "dim") for line in check.details[:_BLOCKERS_SHOWN])]
        return self._row(self._spinner, step.step_id, Group(*(Padding(line, 0) for line in lines)))

    def _row(self, mark: RenderableType, step_id: str, body: RenderableType) -> Table:
        grid = Table.grid(padding=(0, 1))
        for width in (1, min(self.width, 30), None):
            grid.add_column(width=width, overflow="fold")
        grid.add_row(mark, text(step_id, "bold"), body)
        return grid


def print_outcome(outcome: Outcome, connection_options: str, console: Console) -> None:
    say(console=console)
    name = f"Run {outcome.run_id} ({outcome.runbook})"
    if failure := outcome.failure:
        where = f" at step {failure.step_id}" if failure.step_id else ""
        ending = {"aborted": f"failed{where} and was rolled back", "aborting": f"could not be undone{where}"}
        say(f"{name} {ending.get(outcome.status, f'stopped{where}')}.", style="bold red", console=console)
        explain(failure.message, console=console)
        _print_lines("", failure.details, console)
        for advice in filter(None, (failure.remedy, failure.guidance)):
            explain(advice, console=console)
    else:
        ending_words = "succeeded" if outcome.status == "succeeded" else "was aborted"
        say(f"{name} {ending_words}.", style="bold green", console=console)
    _print_lines("State now:", outcome.state, console)
    _print_lines("This cannot be undone:", outcome.not_undone, console)
    if failure and outcome.status in ("stopped", "aborting"):
        _print_next(outcome, failure, connection_options, console)
    elif connection_options and any("drydock " in line for line in (*outcome.state, *outcome.not_undone)):
        say(f"{AGAIN} {connection_options}", style="yellow", console=console)


def _print_lines(heading: str, lines: tuple[str, ...], console: Console) -> None:
    if heading and lines:
        say(heading, style="bold", console=console)
    for line in lines:
        say(f"  {line}", console=console)


def _print_next(outcome: Outcome, failure: Failure, connection_options: str, console: Console) -> None:
    verb = "abort" if outcome.status == "aborting" else "resume"
    commands = [(when, verb, option) for option, when in (failure.choices or {"": "To go on"}).items()]
    if verb == "resume":
        commands.append(("To undo the run", "abort", ""))
    elif failure.step_id:
        commands.append(("To go on without this undo", "abort", f"--skip {shlex.quote(failure.step_id)}"))
    say("The run stays open until you do one of these:", style="bold", console=console)
    width = max(len(when) for when, _, _ in commands)
    for when, command, option in commands:
        words = (f"drydock {command} {outcome.run_id}", option, connection_options, "" if is_interactive() else "--yes")
        say(f"  {when + ':':<{width + 1}}  ", text(" ".join(filter(None, words)), "cyan"), console=console)
