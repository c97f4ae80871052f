"""The chores that every worker shares: rescuing, pruning and firing schedules. SQL paces them across the fleet."""

from collections.abc import Callable
from datetime import datetime
from time import monotonic

from drydock.db.errors import DrydockError
from drydock.phrases import count
from drydock.queue.cron import Cron
from drydock.queue.link import SETTLING, Link, Trouble, is_passing, log
from drydock.queue.worker.parts import Parts

_DUE = "select name, cron, timezone, cursor_at, max_catch_up, checked_at from drydock.due_schedules()"
_FIRE = "select drydock.fire_schedule(%s, %s, %s::timestamptz[], %s::timestamptz, %s::int)"


def keep_up(parts: Parts) -> None:
    link, interval = parts.outcome_link, parts.settings.sweep_interval
    sweeping, scheduling = Trouble("sweep", interval), Trouble("fire schedules", interval)
    complained_of: set[tuple[str, ...]] = set()
    while not parts.departure.reason:
        more = _may_sweep(parts) and _attempt(sweeping, parts, lambda: _sweep(link))
        _attempt(scheduling, parts, lambda: fire_due_schedules(link, complained_of))
        # Even with more to do, outcomes get their turn on the connection.
        parts.closed.wait(min(0.02, interval) if more else interval)


def _may_sweep(parts: Parts) -> bool:
    """After an outage, a sweep that came before the workers' heartbeats would take away jobs that they still hold."""
    now, lease = monotonic(), parts.settings.lease
    return now - parts.beat_at < lease / 2 and now - parts.back_at > min(SETTLING, lease)


def _attempt(trouble: Trouble, parts: Parts, chore: Callable[[], bool | None]) -> bool:
    try:
        more = chore()
    except DrydockError as error:
        if not parts.departure.reason:
            trouble.pause_after(error)
        return False
    trouble.over()
    return bool(more)


def _sweep(link: Link) -> bool:
    [(rescued, more)] = link.call("select rescued, more from drydock.maintain()")
    if rescued:
        log.warning("Rescued %s whose lease had run out.", count(rescued, "job"))
    return bool(more)


def fire_due_schedules(link: Link, complained_of: set[tuple[str, ...]]) -> None:
    for name, expression, timezone, cursor, most, now in link.call(_DUE):
        try:
            _fire(link, name, Cron(expression, timezone), cursor, now, most)
        except DrydockError as error:
            # One bad schedule must not stop the others.
            if is_passing(error):
                raise
            if (complaint := (name, error.message)) not in complained_of:
                complained_of.add(complaint)
                log.error("The schedule %s cannot fire. %s", name, error)


def _fire(link: Link, name: str, cron: Cron, cursor: datetime, now: datetime, most: int) -> None:
    due = cron.due(cursor, now, most)
    link.call(_FIRE, (name, cursor, due.instants, due.next_at, due.omitted))
