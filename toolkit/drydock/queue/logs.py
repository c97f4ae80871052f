"""The log of a worker or supervisor. It masks secrets, outlives the application's set-up, and holds nobody up."""

import contextlib
import contextvars
import functools
import io
import logging
import queue
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from drydock.db.redaction import redact

_PATIENCE = 0.1
"""Seconds that a caller waits for its line to be written. Past that, output is taken to be stuck."""
_MOST_WAITING = 2000
_MOST_AHEAD = 200


class Log(logging.LoggerAdapter[logging.Logger]):
    """Handlers run on a thread of their own, because a write to a pipe that nobody reads never returns."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))
        self.fallback: logging.Handler | None = None
        """Takes each line for which the application has no handler at that moment."""
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], threading.Event | None]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._writer: threading.Thread | None = None
        self._overdue = threading.Event()
        self._overdue.set()
        self._dropped = 0
        self._line_takes = _PATIENCE

    def log(self, level: int, msg: object, *args: object, may_lag: object = False, **kwargs: Any) -> None:
        """`may_lag` is for lines that come by the thousand. Waiting for each would cost more than writing it."""
        if self._tasks.qsize() >= _MOST_WAITING:
            self._dropped += 1
            return
        path, line, function, _ = self.logger.findCaller(stacklevel=2)
        record = self.logger.makeRecord(self.logger.name, level, path, line, msg, args, None, function)
        if (masked := redact(message := record.getMessage())) != message:
            record.msg, record.args = masked, ()
        # In the caller's context, where the application's filters look for the current trace or request.
        write = functools.partial(contextvars.copy_context().run, self._write, record)
        # A backlog that outlasted a caller's patience would make slow output look stuck, and lines would be dropped.
        if may_lag and (ahead := self._tasks.qsize() + 1) <= _MOST_AHEAD and ahead * self._line_takes < _PATIENCE / 2:
            self._submit(write, None)
        else:
            self._submit_and_wait(write)

    def catch_up(self) -> None:
        """Wait for the lines that lag, as long as for any line."""
        self._submit_and_wait(lambda: None)

    def flush(self, timeout: float) -> bool:
        """Whether all that has been logged or printed could be written in time."""
        self._submit(_flush_streams, done := threading.Event())
        return done.wait(timeout)

    def _submit_and_wait(self, task: Callable[[], object]) -> None:
        self._submit(task, done := threading.Event())
        if self._overdue.is_set() and not done.wait(_PATIENCE):
            self._overdue = done

    def _submit(self, task: Callable[[], object], done: threading.Event | None) -> None:
        with self._lock:
            if not (self._writer and self._writer.is_alive()):
                self._writer = threading.Thread(target=self._serve, name="drydock-log", daemon=True)
                self._writer.start()
        self._tasks.put((task, done))

    def _serve(self) -> None:
        while True:
            task, done = self._tasks.get()
            # If whatever was reading the log has gone, the jobs go on.
            with contextlib.suppress(Exception, SystemExit):
                task()
            if done:
                done.set()
            if self._dropped and self._tasks.empty():
                dropped, self._dropped = self._dropped, 0
                self.warning("Nothing was reading the log, and %d of its lines were dropped.", dropped)

    def _write(self, record: logging.LogRecord) -> None:
        began = monotonic()
        # By default dictConfig and fileConfig disable every logger that they do not name.
        self.logger.disabled = False
        if self.logger.isEnabledFor(record.levelno):
            (self.fallback if self.fallback and not self.logger.hasHandlers() else self.logger).handle(record)
        self._line_takes = monotonic() - began


def print_by_the_line() -> None:
    """To a file or a pipe, Python would keep what handlers print until exit, and lose it in a kill."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(line_buffering=True)


def _flush_streams() -> None:
    for stream in (sys.stderr, sys.stdout):
        stream.flush()


log = Log("drydock")
