"""A live rollout on a throwaway database, judged from the handlers' own record."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from drydock.checks.fleet.base import Fleet, find_fleet
from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.record import JobId
from drydock.checks.fleet.site import Pace, Shape
from drydock.db.server import throwaway_server
from drydock.engine import api
from drydock.engine.execution.outcome import Outcome
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.steps.inherited import stray_variables
from drydock.engine.steps.operator import Operator

OLD, NEW = "v1", "v2"
PARAMS = {"function": "emails", "version": NEW, "deploy": f"sh ship.sh {NEW}"}
_PACE = Pace(workers=2, jobs_per_second=100, longest_job=0.1)
_RESTART_EVERY = 0.4
_LONG_JOBS = (1.0, 1.5, 2.0, 2.5)
_WARM_JOBS = 100

_STEP_ENDS = "select id, finished_at from drydock_ops.steps where run_id = %s and finished_at is not null"


@dataclass(frozen=True)
class Counts:
    enqueued: int
    completed: int
    lost: int
    run_twice: int
    started_by_old_code_after_fence: int
    """Handlers that old code ran on a claim made after the fence. One claimed just before it may begin just after."""
    claimed_before_fence_finished_after: int
    """What the drain waited for."""
    completed_by_version: dict[str, int]
    cutoff: str
    """The step from which old code counts as late: `fence`, or `drain` where the queue keeps no times of claims."""

    @property
    def are_right(self) -> bool:
        wrong = self.lost or self.run_twice or self.started_by_old_code_after_fence
        return not wrong and self.completed == self.enqueued and bool(self.completed_by_version.get(NEW))


def demonstrate(
    target: str, migrations: Path | None, operator: Operator, narrate: Callable[[str], None]
) -> tuple[Outcome, Counts]:
    fleet_type = find_fleet(target)
    with open_fork_server([fleet_type.__module__]) as fork_server, throwaway_server() as server:
        dsn = server.create_database("demo")
        fleet_type.install(dsn, migrations)
        with fleet_type(fork_server, dsn, Shape(old=OLD), _PACE) as fleet:
            version = fleet.conn.info.server_version // 10_000
            narrate(f"PostgreSQL {version} is up, with supervised workers of {OLD} and a producer.")
            fleet.keep_restarting_old_workers(_RESTART_EVERY)
            narrate(f"A platform that knows nothing of the rollout keeps starting more {OLD} workers.")
            fleet.wait_until(lambda: fleet.record.tally().completed >= _WARM_JOBS, "jobs to complete")
            long_jobs = fleet.enqueue(fleet.lanes[0], *({"seconds": seconds} for seconds in _LONG_JOBS))
            fleet.wait_until(lambda: all(fleet.record.has("started", job) for job in long_jobs), "jobs to start")
            with contextlib.chdir(fleet.site.write_ship_script().parent):
                strays = dict.fromkeys(name for name, _ in stray_variables(dsn, CommandEnvironment()))
                environment = CommandEnvironment(variables=strays)
                outcome = api.run(
                    "update-workers", PARAMS, operator=operator, dsn=dsn, target=target, environment=environment
                )
            if outcome.ok:
                _work_off_the_backlog(fleet)
            return outcome, count_jobs(fleet, outcome.run_id)


def _work_off_the_backlog(fleet: Fleet) -> None:
    time.sleep(1)  # Time for old workers that start after the restore to try their luck.
    fleet.stop_traffic()
    fleet.wait_until(lambda: not _unfinished(fleet), "the backlog to be worked off")


def _unfinished(fleet: Fleet) -> set[JobId]:
    return {job for job, status in fleet.job_statuses().items() if status not in ("completed", "cancelled", "dead")}


def count_jobs(fleet: Fleet, run_id: int) -> Counts:
    """The record says what ran. Only when each claim was made, and when the fence went up, come from the database."""
    fleet.stop_traffic()
    waiting, tally = _unfinished(fleet), fleet.record.tally()
    old = [entry for entry in fleet.record.entries() if entry.version == fleet.shape.old]
    started = {(entry.job, entry.claim): entry.at for entry in old if entry.what == "started"}
    ends: dict[str, datetime] = dict(fleet.conn.execute(_STEP_ENDS, [run_id]).fetchall())
    cutoff, late, awaited = "fence", 0, 0
    # The step is stamped while it holds the lock that every claim needs, so no claim straddles this moment.
    if fenced_at := ends.get("fence"):
        if (allowed := fleet.claims_before(fenced_at)) is None:
            cutoff, drained_at = "drain", ends.get("drain")
            allowed = {claim for claim, at in started.items() if not drained_at or at < drained_at.timestamp()}
        late = len(started.keys() - allowed)
        finished_after = (entry for entry in old if entry.what == "finished" and entry.at > fenced_at.timestamp())
        awaited = sum((entry.job, entry.claim) in allowed for entry in finished_after)
    lost = sum(job not in waiting for job in tally.unfinished)
    return Counts(tally.enqueued, tally.completed, lost, len(tally.run_twice), late, awaited, tally.by_version, cutoff)
