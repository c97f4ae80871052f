"""Draws a rehearsal's matrix: live on a terminal, and once at the end in a log."""

import time
import typing
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from drydock.checks.rehearsal.matrix import Extent
from drydock.checks.rehearsal.model import Cell, CellResult, Recovery, Rehearsal
from drydock.checks.rehearsal.report import Replay, describe_failures
from drydock.checks.rehearsal.scenario import Scenario
from drydock.cli.output import say, text
from drydock.durations import format_duration
from drydock.engine.language.values import as_text
from drydock.wording import count, listing

_MARKS = {
    "passed": ("✓", "green", "passed"),
    "failed": ("✗", "bold red", "failed"),
    "refused": ("r", "yellow", "refused, nothing changed"),
    "stopped": ("s", "yellow", "stopped, then undone"),
    "unreached": ("-", "dim", "the run does not come there"),
    "not run": ("·", "dim", "not run"),
}
_CLEAN_ROW = "(no fault)"
_LOG_EVERY = 15.0


class MatrixView:
    def __init__(self, scenario: Scenario, console: Console) -> None:
        self._scenario, self._console = scenario, console
        self._live = Live(console=console, transient=True, auto_refresh=False) if console.is_terminal else None
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        scenario = self._scenario
        params = listing((f"{name}={as_text(value)}" for name, value in scenario.params.items()), most=30)
        say(
            text(f"Rehearsing {scenario.name}", "bold"),
            text(params and f" with {params}", "dim"),
            console=self._console,
        )
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live:
            self._live.stop()

    def update(self, so_far: Rehearsal, total: int) -> None:
        done = len(so_far.results)
        words = (
            f"{done} of {count(total, 'cell')}, {len(so_far.failures)} failed, {format_duration(round(so_far.seconds))}"
        )
        if self._live:
            bar = ProgressBar(total=total, completed=done, width=40)
            self._live.update(Group(bar, text(f" {words}", "dim"), *self._matrix(so_far)), refresh=True)
        elif time.monotonic() - self._logged_at > _LOG_EVERY:
            self._logged_at = time.monotonic()
            say(words, console=self._console)

    def conclude(self, rehearsal: Rehearsal, replay: Replay, extent: Extent) -> None:
        lines = [text("")]
        if extent.cell:
            lines += [text(line, "cyan" if line[0] in "*$" else "") for line in rehearsal.results[0].transcript]
        else:
            lines += [*self._matrix(rehearsal), text(""), *_legend(rehearsal, self._scenario)]
        lines.append(text(""))
        for result in rehearsal.results:
            if result.status in ("refused", "stopped") and (extent.cell or not result.cell.step):
                headline = result.note.partition("\n")[0]
                lines.append(text(f"Starting {result.cell.start}: {result.status}. {headline}", "yellow"))
        for headline, *rest in describe_failures(rehearsal, replay):
            lines += [text(f"✗ {headline}", "bold red"), *(text(f"  {line}") for line in rest), text("")]
        for line in (*lines, _verdict(rehearsal, extent), text("")):
            say(line, console=self._console)

    def _matrix(self, rehearsal: Rehearsal) -> list[Text]:
        results = {result.cell: result for result in rehearsal.results}
        starts = list(dict.fromkeys(cell.start for cell in results))
        width = max(map(len, (*rehearsal.steps, _CLEAN_ROW))) + 3

        moments = self._scenario.moments
        narrow = 2 * len(moments) + 1
        wide = 2 * narrow + 3

        def row(label: str, columns: list[Text], style: str = "") -> Text:
            line = Text.assemble(text(label.ljust(width), style), *columns)
            line.rstrip()
            return line

        def marks(cells: list[Cell], column_width: int) -> Text:
            joined = Text(" ").join(_mark(results.get(cell)) for cell in cells)
            joined.align("left", column_width)
            return joined

        rows = [
            row("", [text(f"from {start}".ljust(wide), "bold") for start in starts]),
            row(_CLEAN_ROW, [marks([Cell(start)], wide) for start in starts]),
            row("killed at", [text(f"{'resume':<{narrow}}abort".ljust(wide), "dim") for _ in starts], "dim"),
        ]
        for step in rehearsal.steps:
            columns = [
                marks([Cell(start, step, moment, then) for moment in moments], column_width)
                for start in starts
                for then, column_width in zip(typing.get_args(Recovery), (narrow, wide - narrow), strict=True)
            ]
            rows.append(row(step, columns))
        return rows


def _mark(result: CellResult | None) -> Text:
    return text(*_MARKS[result.status if result else "not run"][:2])


def _legend(rehearsal: Rehearsal, scenario: Scenario) -> list[Text]:
    seen = {result.status for result in rehearsal.results}
    starts = {result.cell.start for result in rehearsal.results}
    cells_a_start = 1 + len(rehearsal.steps) * len(scenario.moments) * len(typing.get_args(Recovery))
    seen |= {"not run"} if len(rehearsal.results) < len(starts) * cells_a_start else set()
    keys = "   ".join(f"{mark} {meaning}" for status, (mark, _, meaning) in _MARKS.items() if status in seen)
    marks = "Each three marks are SIGKILL before, inside and after the step."
    if scenario.databases > 1:
        marks = "Each four marks are SIGKILL before the step, inside it, between two databases' commits, and after it."
    return [text(marks, "dim"), text(keys, "dim")]


def _verdict(rehearsal: Rehearsal, extent: Extent) -> Text:
    played = [result for result in rehearsal.results if result.was_run]
    took = f"{count(sum(result.jobs for result in played), 'job')}, {format_duration(rehearsal.seconds)}"
    cells = f"{count(len(played), 'cell')} ({took})"
    if not rehearsal.ok:
        note = next((result.note for result in rehearsal.results if result.status == "not run"), "")
        why = note and f" No more were tried: {note[0].lower()}{note[1:]}"
        return text(f"{rehearsal.runbook} failed in {len(rehearsal.failures)} of {cells}.{why}", "bold red")
    sample = " That is a sample: leave out --quick for the whole matrix." if extent.quick and not extent.cell else ""
    return text(f"{rehearsal.runbook} passed in {cells}.{sample}", "bold green")
