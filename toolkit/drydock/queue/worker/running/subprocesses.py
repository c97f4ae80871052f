"""Failures that a stop may have caused. A signal to a worker's whole group also ends its handlers' subprocesses."""

from collections import deque
from collections.abc import Callable
from resource import RUSAGE_CHILDREN, getrusage
from time import monotonic

from drydock.queue.logs import log
from drydock.queue.worker.claim import INTERRUPTED, Claim
from drydock.queue.worker.shutdown import Shutdown

_SIGNAL_LAG = 1.0
"""Seconds by which a subprocess may get its signal before the worker does."""


class SubprocessFailures:
    """What a handler makes of its subprocess's death is up to it, so the error cannot tell. Only the timing can."""

    def __init__(self, shutdown: Shutdown, record: Callable[[Claim], None]) -> None:
        self._shutdown, self._record = shutdown, record
        self._waiting: deque[Claim] = deque()
        self._usage_at_start = getrusage(RUSAGE_CHILDREN)
        self._has_subprocesses = False
        self._looked_at = 0.0
        self.own_pid: int | None = None
        """The worker's own subprocess, which does not count."""

    def add(self, job: Claim) -> None:
        """Where handlers use subprocesses, a failure waits to see whether a signal follows."""
        if self._shutdown.takes_signals and job.may_be_refunded and self._are_subprocesses_used():
            self._waiting.append(job)
        else:
            self._record(job)

    def release(self, now: float) -> None:
        """For the main thread, which has handled any signal that has arrived."""
        while self._waiting and (self._shutdown.was_signalled or now > self._waiting[0].ended_at + _SIGNAL_LAG):
            job = self._waiting.popleft()
            if self._shutdown.was_signalled:
                log.info("%r goes back at no cost: the signal may have ended its subprocess.", job)
                job.outcome = INTERRUPTED
            self._record(job)

    def _are_subprocesses_used(self) -> bool:
        if not self._has_subprocesses:
            # A child that has ended and been reaped shows in the usage.
            self._has_subprocesses = self._has_child() or getrusage(RUSAGE_CHILDREN) != self._usage_at_start
        return self._has_subprocesses

    def _has_child(self) -> bool:
        import psutil

        # A look reads the whole process table, and failures can come by the thousand.
        if monotonic() < self._looked_at + _SIGNAL_LAG and not self._shutdown.was_signalled:
            return False
        found = any(child.pid != self.own_pid for child in psutil.Process().children())
        self._looked_at = monotonic()
        return found
