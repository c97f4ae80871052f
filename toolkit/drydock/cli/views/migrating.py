"""What `install` and `migrate` share: the options for lock limits, and the view of work under way."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from drydock.cli.output import err, out, say, text
from drydock.durations import format_duration, parse_duration
from drydock.migrate.applying.session import Limits
from drydock.migrate.observer import Observer

if TYPE_CHECKING:
    from rich.progress import Progress

LockTimeout = Annotated[
    str,
    typer.Option(metavar="DURATION", help="How long one attempt may wait for a lock, and so hold up other queries."),
]
Deadline = Annotated[str, typer.Option(metavar="DURATION", help="How long to go on trying for a lock.")]

_LOG_EVERY = 5.0


def limits_from(lock_timeout: str, deadline: str, assume_session: bool = False) -> Limits:
    return Limits(
        parse_duration(lock_timeout).total_seconds(), parse_duration(deadline).total_seconds(), assume_session
    )


class View(Observer):
    """Results go to standard output, unless `verb` is None; everything else to standard error."""

    def __init__(self, verb: str | None) -> None:
        self._verb = verb
        self._bar: Progress | None = None
        self._logged_at = 0.0

    def finished(self, file: str, seconds: float) -> None:
        if self._verb and out.is_terminal:
            say(text(self._verb, "green"), f" {file} ", text(f"({format_duration(seconds)})", "dim"))
        elif self._verb:
            # Rich takes a tenth as long over a line as a small file takes to apply.
            print(text(f"{self._verb} {file} ({format_duration(seconds)})").plain, file=out.file, flush=True)

    def note(self, message: str) -> None:
        say(message, style="dim", console=err)

    def waiting(self, message: str) -> None:
        say(message, style="yellow", console=err)

    def progress(self, label: str, done: int, total: int) -> None:
        if err.is_terminal:
            self._draw(label, done, total)
        elif done < total and time.monotonic() - self._logged_at >= _LOG_EVERY:
            self._logged_at = time.monotonic()
            say(f"{label}: {done:,} of about {total:,} rows", console=err)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, label: str, done: int, total: int) -> None:
        if self._bar is None:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

            name = TextColumn("{task.description}", markup=False)
            self._bar = Progress(name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=err)
            self._bar.add_task(text(label).plain, completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
