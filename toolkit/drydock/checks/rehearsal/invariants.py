"""A rehearsal's invariants, for a test that drives the fleet itself."""

import math

from drydock.checks.fleet.base import Fleet
from drydock.checks.rehearsal import judge
from drydock.checks.rehearsal.model import Problem
from drydock.engine.journal.session import Session

_FIRST_ABORT = "select min(at) from drydock_ops.events where kind = 'aborting'"


class Invariants:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.remember_state()

    def remember_state(self) -> None:
        """Take the present state as the one to come back to."""
        with Session(self._fleet.dsn, self._fleet.target) as session:
            self._state = judge.fences(judge.read_state(session, self._fleet))

    def problems(
        self, *, versions_overlap: bool = False, leaves_changes: bool = False, deploys: int = 1
    ) -> list[Problem]:
        """`deploys` is how often the deploy command may have run."""
        fleet = self._fleet
        ran = sum(entry.name == judge.DEPLOY_BEGAN for entry in fleet.record.entries())
        [(aborted_at,)] = fleet.conn.execute(_FIRST_ABORT)
        for function in fleet.shape.functions if ran else ():
            fleet.start_stray(function)
            if not (aborted_at or versions_overlap):
                fleet.offer_jobs_to_old_code(function)
        fleet.settle()
        until = aborted_at.timestamp() if aborted_at else math.inf
        with Session(fleet.dsn, fleet.target) as session:
            return [
                *(() if versions_overlap else judge.old_code(fleet, until)),
                *judge.changed_state(session, {} if leaves_changes else self._state),
                *judge.lost_jobs(fleet, may_cancel=leaves_changes),
                *([Problem("command-twice", f"The deploy command ran {ran} times.")] if ran > deploys else []),
                *judge.inconsistencies(session),
            ]

    def assert_hold(self, *, versions_overlap: bool = False, leaves_changes: bool = False, deploys: int = 1) -> None:
        __tracebackhide__ = True
        if found := self.problems(versions_overlap=versions_overlap, leaves_changes=leaves_changes, deploys=deploys):
            raise AssertionError("\n\n".join(map(str, found)))
