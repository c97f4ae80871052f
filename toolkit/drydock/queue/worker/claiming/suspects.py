"""How long a worker pauses its claims for a suspect: a job that has crashed twice, and may be killing its process.

The pause keeps the next crash from counting against other jobs. It is rationed, since two crashes make suspects of
a whole batch. Without it a suspect is still safe from the others, because SQL gives a worker only one at a time.
"""

from collections.abc import Callable
from time import monotonic

from drydock.durations import format_duration
from drydock.queue.link import log
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.shared import Shared

_MOST_SAVED = 3.0
_LEAST_USEFUL = 1.0
_SHARE = 0.1
"""Each second of ordinary work earns this many seconds of pause."""


class Isolation:
    def __init__(self, shared: Shared, is_stopped: Callable[[], bool]) -> None:
        self._shared, self._is_stopped = shared, is_stopped
        self._saved, self._saved_at = _MOST_SAVED, monotonic()
        self._long_jobs: set[Claim] = set()
        """They have outlasted one wait, so no later suspect waits for them."""

    def allowance(self, suspect: Claim) -> float:
        """Seconds for which claims may pause for it, or 0."""
        shared, crashes = self._shared, suspect.extra.crashes if suspect.extra else 0
        [(fatal,)] = shared.claim_link.call("select max_crashes from drydock.settings")
        now = monotonic()
        self._saved, self._saved_at = min(self._saved + (now - self._saved_at) * _SHARE, _MOST_SAVED), now
        # If the next crash makes it dead, it gets a whole pause even when the ration is spent.
        ration = _MOST_SAVED if crashes + 1 >= fatal else self._saved
        seconds = min(ration, shared.settings.lease) if ration >= _LEAST_USEFUL else 0
        how = f"alone; claims pause for up to {format_duration(seconds)}" if seconds else "apart from other such jobs"
        log.warning("%r was held by a worker that died, %d times. It runs %s.", suspect, crashes, how)
        return seconds

    def run(self, suspect: Claim, seconds: float, start: Callable[[], None], is_pointless: Callable[[], bool]) -> None:
        held, began = self._shared.held, monotonic()
        self._long_jobs &= held.copy()
        self._wait(lambda: held.copy() <= self._long_jobs | {suspect} or is_pointless(), began + seconds / 2)
        self._long_jobs = held.copy() - {suspect}
        try:
            start()
            self._wait(lambda: suspect not in held, began + seconds)
        finally:
            self._saved_at = monotonic()
            self._saved = max(self._saved - (self._saved_at - began), 0)

    def _wait(self, condition: Callable[[], bool], deadline: float) -> None:
        while not (condition() or self._is_stopped() or monotonic() > deadline):
            self._shared.claim_now.wait(0.05)
