"""The tasks that every worker shares: rescuing, pruning and firing schedules. SQL paces them across the fleet."""

from collections.abc import Callable
from time import monotonic

from drydock.db.errors import DrydockError
from drydock.queue.link import RECONNECT_GRACE, Link, RetryPacer, log
from drydock.queue.worker.scheduler import Scheduler
from drydock.queue.worker.shared import Shared
from drydock.wording import count


class _PeriodicTask:
    def __init__(self, activity: str, interval: float, batch: Callable[[], bool]) -> None:
        """`batch` does a bounded amount, and says whether more remains."""
        self._batch, self._interval, self._trouble = batch, interval, RetryPacer(activity, interval)
        self.due_at = 0.0

    def run_if_due(self, shared: Shared) -> None:
        if monotonic() < self.due_at:
            return
        try:
            more = self._batch()
            self._trouble.over()
        except DrydockError as error:
            more = False
            if not shared.shutdown.reason:
                self._trouble.pause_after(error)
        self.due_at = 0 if more else monotonic() + self._interval


def run_upkeep(shared: Shared) -> None:
    """The tasks take turns, a batch each, so that no backlog in one delays the other."""
    link, interval = shared.outcome_link, shared.settings.sweep_interval
    tasks = [
        _PeriodicTask("sweep", interval, lambda: _may_sweep(shared) and _sweep(link)),
        _PeriodicTask("fire schedules", interval, Scheduler(link).fire_some),
    ]
    while not shared.shutdown.reason:
        for task in tasks:
            task.run_if_due(shared)
        # Even with more to do, outcomes get their turn on the connection.
        shared.closed.wait(max(min(task.due_at for task in tasks) - monotonic(), min(0.02, interval)))


def _may_sweep(shared: Shared) -> bool:
    """After an outage, a sweep that came before the workers' heartbeats would take away jobs that they still hold."""
    now, lease = monotonic(), shared.settings.lease
    return now - shared.beat_at < lease / 2 and now - shared.back_at > min(RECONNECT_GRACE, lease)


def _sweep(link: Link) -> bool:
    [(rescued, more)] = link.call("select rescued, more from drydock.maintain()")
    if rescued:
        log.warning("Rescued %s whose lease had run out.", count(rescued, "job"))
    return bool(more)
