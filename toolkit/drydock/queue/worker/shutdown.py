"""Whether, why and by when a worker is leaving. Safe to change from any thread and from a signal handler."""

import math
import signal
from time import monotonic

from drydock.queue.threads import Bell

OVERTIME = 5.0
"""The most seconds that a shutdown takes beyond the grace period."""


class Shutdown:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.bell = Bell()
        """Wakes the main thread."""
        self.reason = ""
        self.grace_ends = math.inf
        self.error: Exception | None = None
        self.takes_signals = self.was_signalled = False

    @property
    def time_left(self) -> float:
        return max(self.grace_ends + OVERTIME - monotonic(), 0)

    def when_done(self, reason: str) -> None:
        """However long the running handlers take."""
        self.reason = self.reason or reason
        self.bell.ring()

    def within_grace(self, reason: str) -> None:
        self.grace_ends = min(self.grace_ends, monotonic() + self._grace)
        self.when_done(reason)

    def end_grace(self) -> None:
        self.grace_ends = min(self.grace_ends, monotonic())

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.within_grace("it cannot go on")

    def on_signal(self, number: signal.Signals) -> None:
        # Only a second Ctrl-C hurries: a wrapper that forwards SIGTERM often makes it arrive twice.
        if number == signal.SIGINT and self.grace_ends != math.inf:
            self.end_grace()
        self.was_signalled = True
        self.within_grace(f"it received {number.name}")
