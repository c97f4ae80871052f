"""How long to wait where the database cannot tell."""

from dataclasses import dataclass
from datetime import timedelta

HEARTBEAT = timedelta(seconds=5)
DEFAULT_DEBOUNCE = timedelta(seconds=6)
STALL_MARGIN = timedelta(seconds=30)
"""What pgflow adds to a task's timeout before it takes the task for stalled."""

_INVOCATION = timedelta(seconds=60)  # pgflow's own limit for a start to be answered.
_EDGE_FUNCTION = timedelta(seconds=420)  # Supabase ends an Edge Function after 400 s at most.
LONGEST_HANDLER = timedelta(days=1)


@dataclass(frozen=True)
class Bounds:
    """One function's. A debounce below the real worker's heartbeat can only be a stand-in's, and scales them all."""

    debounce: timedelta
    is_process: bool = False

    @property
    def scale(self) -> float:
        return 1.0 if self.debounce >= HEARTBEAT else self.debounce / DEFAULT_DEBOUNCE

    @property
    def round_trip(self) -> timedelta:
        """A heartbeat interval and a poll: the longest that a worker which is not busy goes unheard."""
        return 2 * self.debounce

    @property
    def silence(self) -> timedelta:
        """A worker that has gone unheard for this long is dead, or is in a handler and reports before it polls."""
        return 10 * self.debounce

    @property
    def start(self) -> timedelta:
        return _INVOCATION * self.scale

    @property
    def survival(self) -> timedelta:
        """How long a new worker must last to count as started."""
        return DEFAULT_DEBOUNCE * self.scale / 3

    def handler(self, timeout: timedelta = timedelta(0)) -> timedelta:
        """pgflow never stops a handler, so only its platform bounds it, and nothing bounds a process."""
        return max(LONGEST_HANDLER if self.is_process else _EDGE_FUNCTION * self.scale, timeout + STALL_MARGIN)
