"""Reads what a command printed, masks it, and shows it as fast as the operator takes it, which no step waits for."""

import os
import tempfile
import time
from collections import deque
from contextlib import suppress

from drydock.db.redaction import MASK, redact
from drydock.engine.steps.events import Notice
from drydock.engine.steps.operator import Operator
from drydock.processes.launch import is_cut_short

KEPT_OUTPUT = 16_000
_LONGEST_LINE = 64 * 1024
_TOO_LONG = f"(a line of over {_LONGEST_LINE // 1024} KiB is not shown)".encode()
_END = 256 * 1024
"""Bytes enough to give KEPT_OUTPUT characters."""
_TIME_TO_CATCH_UP = 0.25
_PAUSE = 0.005


class Output:
    """One command's, in a file without a name. Whole lines only, so that a secret is never split between two reads."""

    def __init__(self, operator: Operator, step_id: str, password: str) -> None:
        self.operator, self.step_id = operator, step_id
        self.file = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (The backlog closes it.)
        self._password = password
        self._offset = 0
        self._unfinished = b""
        self._waiting: deque[str] = deque()
        self._is_shown = False

    def show_some(self, *, has_ended: bool = False) -> bool:
        """Returns whether it got any further."""
        if not self._waiting:
            data = os.pread(self.file.fileno(), _LONGEST_LINE, self._offset)
            if not data and not (has_ended and self._has_last_line):
                return False
            if not data:
                self._unfinished, self._is_shown = self._last_line(self._unfinished), True
            self._offset += len(data)
            whole, newline, rest = (self._unfinished + (data or b"\n")).rpartition(b"\n")
            self._unfinished = rest[: _LONGEST_LINE + 1]
            if not newline:
                return True
            self._waiting.extend(self._lines(whole)[0])
        before = len(self._waiting)
        self.operator.take_output(self.step_id, self._waiting)
        return len(self._waiting) < before

    def show_rest(self, deadline: float = float("inf")) -> bool:
        """Of a command that has ended. Returns whether all has been shown."""
        while self._waiting or self._offset < self._size() or self._has_last_line:
            if time.monotonic() > deadline:
                return False
            if not self.show_some(has_ended=True):
                time.sleep(_PAUSE)
        return True

    def skip_to_end(self) -> None:
        if (size := self._size()) - self._offset > _END:
            self._waiting, self._unfinished, self._offset = deque(self.end()[0].split("\n")), b"", size
            self._is_shown = True
            self.operator.notify(Notice(f"The output of {self.step_id} is skipped, but for its end."))

    def end(self) -> tuple[str, bool]:
        """What the journal keeps, and whether something in it was masked."""
        start = max(self._size() - _END, 0)
        data = os.pread(self.file.fileno(), _END, start)
        # Half a line may begin with half a secret.
        first, _, others = data.partition(b"\n")
        if start and len(first) <= _LONGEST_LINE:
            data = others
        whole, newline, rest = data.rpartition(b"\n")
        lines, masked = self._lines(whole + newline + self._last_line(rest))
        return "\n".join(lines)[-KEPT_OUTPUT:].rstrip("\n"), masked

    @property
    def _has_last_line(self) -> bool:
        return not self._is_shown and bool(self._last_line(self._unfinished))

    def _last_line(self, unfinished: bytes) -> bytes:
        """A line that a full disk has cut may end in half a secret."""
        if not is_cut_short(self.file.fileno()):
            return unfinished
        return os.fsencode(f"(the rest of the output is lost, because there was no room in {tempfile.gettempdir()})")

    def _size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def _lines(self, data: bytes) -> tuple[list[str], bool]:
        if len(data) > _LONGEST_LINE:
            data = b"\n".join([_TOO_LONG if len(line) > _LONGEST_LINE else line for line in data.split(b"\n")])
        printed = data.decode(errors="replace")
        lines = as_printed = printed.split("\n")
        if self._mask(printed) != printed:
            lines = list(map(self._mask, lines))
        masked = lines != as_printed
        if "\r" in printed:
            # Of a line that was redrawn, such as a progress bar, only the last state is kept.
            lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        return lines, masked

    def _mask(self, text: str) -> str:
        return redact(text).replace(self._password, MASK) if self._password else redact(text)


class Backlog:
    """Output that could not be shown in time. It waits until the run has ended, and so holds no fence."""

    def __init__(self) -> None:
        self._outputs: list[Output] = []

    def add(self, output: Output) -> None:
        self._outputs.append(output)

    def catch_up(self, output: Output) -> None:
        if output.show_rest(time.monotonic() + _TIME_TO_CATCH_UP):
            self._outputs.remove(output)
            output.file.close()
        else:
            output.operator.notify(Notice(f"The rest of the output of {output.step_id} follows after the run."))

    def skip_to_ends(self) -> None:
        for output in self._outputs:
            output.skip_to_end()

    def show(self) -> None:
        """An interruption skips to the end of each, and a second one gives up."""
        with suppress(KeyboardInterrupt):
            try:
                for output in self._outputs:
                    if not output.show_rest(deadline=0):
                        heading = f"The rest of the output of {output.step_id} (Ctrl-C skips to its end):"
                        output.operator.notify(Notice(heading))
                        output.show_rest()
            except KeyboardInterrupt:
                self.skip_to_ends()
                for output in self._outputs:
                    output.show_rest()

    def close(self) -> None:
        while self._outputs:
            self._outputs.pop().file.close()
