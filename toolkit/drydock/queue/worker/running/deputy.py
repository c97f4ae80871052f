"""The worker's side of its deputy (see `deputy_program`): starting it, and the shared memory that it reads."""

import contextlib
import marshal
import math
import os
import signal
import subprocess
import sys
import tempfile
from array import array
from collections import deque
from itertools import islice
from time import monotonic
from typing import IO

from drydock.db.connect import connection_options
from drydock.queue.logs import log
from drydock.queue.threads import taken_signals
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.running import deputy_program as program
from drydock.queue.worker.settings import Identity, Settings

_WITHOUT_IT = "A handler that holds Python's global lock for a whole lease will cost this worker its jobs."


class Deputy:
    def __init__(self, identity: Identity, settings: Settings, dsn: str) -> None:
        self._identity, self._settings, self._dsn = identity, settings, dsn
        self._cleanup = contextlib.ExitStack()
        self._file = self._cleanup.enter_context(_nameless_file())
        timers_end = program.FIRST_TIMER + settings.concurrency * program.TIMER_SIZE
        self._file.truncate(8 * (timers_end + settings.concurrency + settings.prefetch))
        self._memory, self._waiting = program.map_shared_memory(self._file.fileno(), settings.concurrency)
        self.waiting_count = self._memory[program.WAITING : program.WAITING + 1]
        """One number, which the runner lowers before it starts a job."""
        places = range(program.FIRST_TIMER, timers_end, program.TIMER_SIZE)
        self._free_timers = [self._memory[place : place + program.TIMER_SIZE] for place in places]
        self._process: subprocess.Popen[bytes] | None = None
        self.tick(monotonic(), math.inf)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def renewed_at(self) -> float:
        return self._memory[program.RENEWED_AT]

    def start(self, may_end_process: bool) -> None:
        """On the thread that runs the worker. A worker can do without a deputy, so this only warns if it fails."""
        try:
            self._start(may_end_process)
        except OSError as error:
            log.warning("Cannot start this worker's deputy process: %s. %s", error, _WITHOUT_IT)

    def close(self) -> None:
        self._cleanup.close()

    def tick(self, now: float, grace_ends: float) -> None:
        self._memory[program.GRACE_ENDS], self._memory[program.TICKED_AT] = grace_ends, now
        if self._process and self._process.poll() is not None:
            log.warning("This worker's deputy process has ended. %s", _WITHOUT_IT)
            self._process = None

    def note_beat(self, sent_at: float) -> None:
        self._memory[program.BEAT_AT] = sent_at

    def note_waiting(self, jobs: deque[Claim], now: float) -> None:
        self._memory[program.ACCEPTED_AT] = now
        ids = array("q", [job.id for job in islice(reversed(jobs), len(self._waiting))])
        self._waiting[: len(ids)] = memoryview(ids)
        self.waiting_count[0] = len(ids)

    def start_timer(self, job: Claim, timeout: float) -> None:
        job.timer = timer = self._free_timers.pop()
        timer[program.JOB_ID], timer[program.TIMEOUT], timer[program.STARTED_AT] = job.id, timeout, job.started_at

    def stop_timer(self, job: Claim) -> None:
        timer, job.timer = job.timer, None
        timer[program.STARTED_AT] = 0
        self._free_timers.append(timer)

    def _start(self, may_end_process: bool) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python interpreter to run it")
        theirs, ours = os.pipe()
        self._cleanup.callback(os.close, ours)
        # It inherits this mask, so a signal to the whole group leaves it to see the shutdown through.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
        try:
            process = subprocess.Popen(
                [sys.executable, "-SP", program.__file__], bufsize=0,
                stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=(theirs, self._file.fileno()),
            )  # fmt: skip
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        self._process, settings = process, self._settings
        orders = {
            "pid": os.getpid(), "worker": str(self._identity.id), "path": [str(each) for each in sys.path],
            "memory": self._file.fileno(), "concurrency": settings.concurrency, "signals": theirs,
            "stop_signals": [int(number) for number in taken_signals], "may_end": may_end_process,
            "dsn": self._dsn, "connection_options": connection_options(self._dsn, "deputy"),
            "lease": settings.lease, "grace": settings.grace, "stop_patience": settings.stop_patience,
        }  # fmt: skip
        assert process.stdin
        with process.stdin as pipe:
            pipe.write(marshal.dumps(orders))
        if may_end_process:
            os.set_blocking(ours, False)
            self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(ours, warn_on_full_buffer=False))


def _nameless_file() -> IO[bytes]:
    """In memory where that can be had, because a container may have no folder to write in."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("drydock"), "r+b")
    return tempfile.TemporaryFile()
