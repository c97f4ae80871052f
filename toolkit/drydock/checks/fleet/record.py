"""What the producer and the handlers themselves saw, in a file that the queue knows nothing of.

Each entry is one append, so the file's order is the order of events across processes, and no clock is compared.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

JobId = int | str


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    what: Literal["enqueued", "started", "finished", "failed", "mark"]
    """`finished` is a handler that returned, and `failed` one that raised. The queue hears of that only afterwards."""
    job: JobId = 0
    claim: int = 0
    """Which of the job's claims this run belongs to, from 1."""
    function: str = ""
    version: str = ""
    pid: int = 0
    at: float = 0.0
    name: str = ""
    """A mark's."""


@dataclass(frozen=True)
class Tally:
    enqueued: int
    completed: int
    unfinished: list[JobId]
    run_twice: list[JobId]
    """Started more than once."""
    by_version: dict[str, int]
    """Finished runs."""


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Entry).decode_lines


class Record:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: list[Entry] = []
        self._offset = 0
        self._reading = threading.Lock()

    def add(self, *entries: Entry) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, b"".join(_encode(entry) + b"\n" for entry in entries))
        finally:
            os.close(descriptor)

    def mark(self, name: str, function: str = "") -> None:
        self.add(Entry("mark", name=name, function=function, at=time.time()))

    @contextlib.contextmanager
    def handling(self, job: JobId, claim: int, function: str, version: str) -> Iterator[None]:
        """Put around a handler."""
        self.add(Entry("started", job, claim, function, version, os.getpid(), time.time()))
        try:
            yield
        except BaseException:
            self.add(Entry("failed", job, claim, function, version, os.getpid(), time.time()))
            raise
        self.add(Entry("finished", job, claim, function, version, os.getpid(), time.time()))

    def entries(self) -> list[Entry]:
        """All so far. The list grows with later calls."""
        with self._reading, contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            lines, end, _ = file.read().rpartition(b"\n")
            self._offset += len(lines) + len(end)
            self._entries += _decode(lines)
        return self._entries

    def has(self, what: str, job: JobId) -> bool:
        return any(entry.what == what and entry.job == job for entry in reversed(self.entries()))

    def is_running(self, job: JobId) -> bool:
        runs = (entry.what for entry in reversed(self.entries()) if entry.job == job and entry.what != "enqueued")
        return next(runs, None) == "started"

    def tally(self) -> Tally:
        entries = self.entries().copy()
        enqueued = [entry.job for entry in entries if entry.what == "enqueued"]
        starts = Counter(entry.job for entry in entries if entry.what == "started")
        finished = {entry.job for entry in entries if entry.what == "finished"}
        unfinished = [job for job in enqueued if job not in finished]
        by_version = Counter(entry.version for entry in entries if entry.what == "finished")
        run_twice = [job for job in enqueued if starts[job] > 1]
        return Tally(len(enqueued), len(enqueued) - len(unfinished), unfinished, run_twice, dict(by_version))
