"""A live rollout on a throwaway database, judged from the handlers' own record."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.record import Entry
from drydock.checks.fleet.site import Pace, Shape
from drydock.db.server import throwaway_server
from drydock.engine import api
from drydock.engine.execution.outcome import Outcome
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.steps.inherited import stray_variables
from drydock.engine.steps.operator import Operator
from drydock.systems.native.fleet import NativeFleet

OLD, NEW = "v1", "v2"
PARAMS = {"function": "emails", "version": NEW, "deploy": f"sh ship.sh {NEW}"}
_PACE = Pace(workers=2, jobs_per_second=100, longest_job=0.1)
_RESTART_EVERY = 0.4
_LONG_JOBS = (1.0, 1.5, 2.0, 2.5)
_WARM_JOBS = 100

_FENCED_AT = "select finished_at from drydock_ops.steps where run_id = %s and id = 'fence'"
_CLAIMED_BEFORE = "select job_id, claim_number from drydock.attempts where claimed_at < %s"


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

    @property
    def are_right(self) -> bool:
        wrong = self.lost or self.run_twice or self.started_by_old_code_after_fence
        return not wrong and self.completed == self.enqueued and bool(self.completed_by_version.get(NEW))


@dataclass(frozen=True)
class Demonstration:
    ok: bool
    run: Outcome
    counts: Counts


def demonstrate(operator: Operator, narrate: Callable[[str], None]) -> Demonstration:
    with open_fork_server([NativeFleet.__module__]) as fork_server, throwaway_server() as server:
        dsn = server.create_database("demo")
        NativeFleet.install(dsn, None)
        with NativeFleet(fork_server, dsn, Shape(old=OLD), _PACE) as fleet:
            version = fleet.conn.info.server_version // 10_000
            narrate(f"PostgreSQL {version} is up, with a supervisor, {_PACE.workers} workers of {OLD} and a producer.")
            fleet.keep_restarting_old_workers(_RESTART_EVERY)
            narrate(f"A platform that knows nothing of the rollout keeps starting more {OLD} workers, some slowly.")
            fleet.wait_until(lambda: fleet.record.tally().completed >= _WARM_JOBS, "jobs to complete")
            long_jobs = fleet.enqueue(fleet.lanes[0], *({"seconds": seconds} for seconds in _LONG_JOBS))
            fleet.wait_until(lambda: all(fleet.record.has("started", job) for job in long_jobs), "jobs to start")
            with contextlib.chdir(fleet.site.write_ship_script().parent):
                strays = dict.fromkeys(name for name, _ in stray_variables(dsn, CommandEnvironment()))
                environment = CommandEnvironment(variables=strays)
                outcome = api.run("update-workers", PARAMS, operator=operator, dsn=dsn, environment=environment)
            if outcome.ok:
                _work_off_the_backlog(fleet)
            counts = count_jobs(fleet, outcome.run_id)
    return Demonstration(outcome.ok and counts.are_right, outcome, counts)


def _work_off_the_backlog(fleet: NativeFleet) -> None:
    time.sleep(1)  # Time for old workers that start after the restore to try their luck.
    fleet.stop_traffic()
    unfinished = "select from drydock.jobs where not finished limit 1"
    fleet.wait_until(lambda: fleet.conn.execute(unfinished).fetchone() is None, "the backlog to be worked off")


def count_jobs(fleet: NativeFleet, run_id: int) -> Counts:
    """The record says what ran. Only when each claim was made, and when the fence went up, come from the database."""
    fleet.stop_traffic()
    waiting = {job for (job,) in fleet.conn.execute("select id from drydock.jobs where not finished")}
    tally = fleet.record.tally()
    old = [entry for entry in fleet.record.entries() if entry.version == fleet.shape.old]
    # The step is stamped while it holds the lock that every claim needs, so no claim straddles this moment.
    fenced_at = fleet.conn.execute(_FENCED_AT, [run_id]).fetchall()[0][0]
    late: list[Entry] = []
    awaited: list[Entry] = []
    if fenced_at:
        allowed = set(fleet.conn.execute(_CLAIMED_BEFORE, [fenced_at]))
        late = [entry for entry in old if entry.what == "started" and (entry.job, entry.claim) not in allowed]
        finished_after = (entry for entry in old if entry.what == "finished" and entry.at > fenced_at.timestamp())
        awaited = [entry for entry in finished_after if (entry.job, entry.claim) in allowed]
    lost = [job for job in tally.unfinished if job not in waiting]
    return Counts(
        tally.enqueued, tally.completed, len(lost), len(tally.run_twice), len(late), len(awaited), tally.by_version
    )
