"""What the gate costs each queue: its drain rate with the gate open, and the stop in claims during a rollout."""

import os
import time

from drydock import engine
from drydock.checks.fleet.base import find_fleet
from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.site import Pace, Shape
from tests.benchmarks.report import Table, ms, rate
from tests.benchmarks.rig import drain_rate
from tests.benchmarks.systems import gated_systems
from tests.support.processes import DRYDOCK
from tests.support.runs import Watcher


def _drain(rig, system, is_gated):
    jobs = rig.sized(max(system.drain_jobs[0], 3000))
    with system.database(rig) as database:
        system.produce(database, "fill", jobs=jobs)
        if is_gated:
            database.start([*DRYDOCK, "install", "--target", system.name.lower()]).finish()
        database.settle()
        worker = system.start_worker(database, system.best, do="work", jobs=jobs)
        return {"rate": drain_rate(database, worker, jobs, system.is_drained)}


def _rollout(rig, target):
    fleet_type, moments = find_fleet(target), {}
    fleet_type.install(dsn := rig.server.create_database("rollout"), None)
    with (
        open_fork_server([fleet_type.__module__]) as fork_server,
        fleet_type(fork_server, dsn, Shape(), Pace(jobs_per_second=100, longest_job=0.02)) as fleet,
    ):

        def await_start_up():
            fleet.settle()
            moments["up"] = time.time()

        # A job that outlasts the fence, so that the stop is counted from a handler's end.
        [last] = fleet.enqueue(fleet.lanes[0], {"seconds": 1.5})
        fleet.wait_until(lambda: fleet.record.has("started", last), "a job to start")
        watcher = Watcher(before={"deploy": lambda: moments.update(deploy=time.time()), "retire": await_start_up})
        params = {"function": "emails", "version": "v2", "deploy": fleet.deploy_command()}
        outcome = engine.run("update-workers", params, operator=watcher, dsn=dsn, target=target)
        assert outcome.ok, outcome
        fleet.wait_until(lambda: fleet.record.tally().by_version.get("v2"), "the new code to run a job")
        ended = max(e.at for e in fleet.record.entries() if (e.what, e.version) == ("finished", "v1"))
        started = min(e.at for e in fleet.record.entries() if (e.what, e.version) == ("started", "v2"))
    rig.server.drop_database("rollout")
    return {"stop": started - ended - (moments["up"] - moments["deploy"])}


def _row(rig, system, goals):
    rates = rig.interleave([False, True], lambda is_gated: _drain(rig, system, is_gated), is_close=True)
    bare, gated = rates[False]["rate"], rates[True]["rate"]
    [stop] = rig.interleave([system.name.lower()], lambda target: _rollout(rig, target)).values()
    goals[f"{system}: 0.95 of its rate"] = gated / bare >= 0.95
    goals[f"{system}: claims stop for under 1 s"] = stop["stop"] <= 1
    return f"{system}, {system.best_in_words}", rate(bare), rate(gated), f"{gated / bare:.2f}", ms(stop["stop"])


def gate(rig):
    os.environ["NODE_PATH"] = str(rig.folder / "node_modules")
    headings = ("Queue and settings", "Jobs/s, no gate", "Jobs/s, open gate", "Ratio", "A rollout stops claims for")
    goals = {}
    return Table(headings, [_row(rig, system, goals) for system in gated_systems(rig.peers)], goals)
