"""Fires the schedules that are due, going round them by name in short batches."""

from collections import deque
from datetime import datetime
from time import monotonic
from typing import NamedTuple

import msgspec

from drydock.db.errors import ConfigurationError, DrydockError
from drydock.queue.cron import Cron
from drydock.queue.link import Link, is_too_slow, is_transient, log

_DUE = "select name, cron, timezone, cursor_at, max_catch_up, checked_at from drydock.due_schedules(%s, %s::int)"
# An enqueue waits for an uncommitted one with its key. Going in key order, as producers do, rules out a deadlock.
_FIRE = """
    select count(drydock.fire_schedule(name, cursor_at, instants, next_at, omitted)) from (
        select given.* from json_to_recordset(%s::json)
            given (name text, cursor_at timestamptz, instants timestamptz[], next_at timestamptz, omitted int),
            lateral (select s.job from drydock.schedules s where s.name = given.name limit 1) s
        order by s.job ->> 'dedup_key' collate "C", s.job ->> 'workflow_run' collate "C", s.job ->> 'stage' collate "C"
    ) in_order"""
_BATCH = 200
"""Schedules, and also instants, in one statement."""
_LONGEST_CALCULATION = 0.1


class _Firing(msgspec.Struct):
    name: str
    cursor_at: datetime
    instants: list[datetime]
    omitted: int
    next_at: datetime | None


class _Due(NamedTuple):
    name: str
    expression: str
    timezone: str
    cursor_at: datetime
    max_catch_up: int
    checked_at: datetime


class Scheduler:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._reached = ""
        self._page: deque[_Due] = deque()
        self._halves: list[list[_Firing]] = []
        """Of batches that failed. One bad schedule must not stop the others."""
        self._complained_of: set[tuple[str, str]] = set()

    def fire_some(self) -> bool:
        """Says whether more may be due."""
        if self._halves:
            self._fire(self._halves.pop())
        elif firings := self._next_firings():
            self._fire(firings)
        return bool(self._halves or self._page or self._reached)

    def _next_firings(self) -> list[_Firing]:
        if not self._page:
            self._page.extend(map(_Due._make, self._link.call(_DUE, (self._reached, _BATCH))))
            self._reached = self._page[-1].name if len(self._page) == _BATCH else ""
        firings, instants, deadline = [], 0, monotonic() + _LONGEST_CALCULATION
        while self._page and instants < _BATCH and monotonic() < deadline:
            schedule = self._page.popleft()
            try:
                cron = Cron(schedule.expression, schedule.timezone, stored=True)
            except ConfigurationError as error:
                self._complain(schedule.name, f"cannot fire. {error}")
                continue
            if cron.flaw:
                self._complain(schedule.name, f"fires, but not as it reads, and cannot be declared again: {cron.flaw}.")
            due = cron.due(schedule.cursor_at, schedule.checked_at, schedule.max_catch_up)
            firings.append(_Firing(schedule.name, schedule.cursor_at, *due))
            instants += len(due.instants)
        return firings

    def _fire(self, firings: list[_Firing]) -> None:
        try:
            self._link.call(_FIRE, (msgspec.json.encode(firings).decode(),))
        except DrydockError as error:
            is_deadlock = getattr(error, "sqlstate", None) == "40P01"
            if len(firings) > 1 and (not is_transient(error) or is_too_slow(error) or is_deadlock):
                self._halves += [firings[len(firings) // 2 :], firings[: len(firings) // 2]]
            elif is_transient(error):
                raise
            else:
                self._complain(firings[0].name, f"cannot fire. {error}")

    def _complain(self, name: str, complaint: str) -> None:
        if (name, complaint) not in self._complained_of:
            self._complained_of.add((name, complaint))
            log.error("The schedule %s %s", name, complaint)
