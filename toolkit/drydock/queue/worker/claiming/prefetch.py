"""How far to claim ahead: as many jobs as this worker has lately got through in a tenth of a second.

Quick jobs thus come in large batches, and slow ones are claimed only for a free slot.
"""

from time import monotonic

HORIZON = 0.1
LONGEST_WAIT = 3 * HORIZON
"""A job that has found no slot by then goes back, for other workers to take."""

_MOST_BYTES = 4_000_000


class Prefetch:
    def __init__(self, most: int) -> None:
        self._most = most
        self._window_began = monotonic()
        self._last_window = 0
        self.quick_jobs = 0
        """Finished within HORIZON, since the window began."""

    def ahead(self, job_bytes: float) -> int:
        now = monotonic()
        if (elapsed := now - self._window_began) >= HORIZON:
            self._last_window = int(self.quick_jobs * HORIZON / elapsed)
            self._window_began, self.quick_jobs = now, 0
        return min(max(self._last_window, self.quick_jobs), self._most, int(_MOST_BYTES / max(job_bytes, 1)))
