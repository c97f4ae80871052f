"""What a rollout costs the queue, read from the times that the database recorded for each claim."""

import shlex
import time
from contextlib import contextmanager

import psutil

from tests.benchmarks.report import Table, ms
from tests.benchmarks.rig import WORKER, poll
from tests.support.processes import DRYDOCK

_LAUNCHER = f"version=$(cat version); touch launched-$version-$$; exec {shlex.join(WORKER)} --version $version"
_FENCE = "select drydock.set_function_enabled('bench', false)"
_BUSY = "select count(*) from drydock.workers where running > 0"
_HANDOVER = """
    select date_part('epoch', max(claimed_at) filter (where claimed_version = 'v1')),
        date_part('epoch', max(ended_at) filter (where claimed_version = 'v1' and outcome = 'completed')),
        (select date_part('epoch', min(started_at)) from drydock.workers where version = 'v2'),
        date_part('epoch', min(claimed_at) filter (where claimed_version = 'v2'))
    from drydock.attempts"""
_LONGEST_GAP = """
    select date_part('epoch', max(gap)) from (
        select claimed_at, claimed_at - lag(claimed_at) over (order by claimed_at) as gap from drydock.attempts
    ) gaps where claimed_at > %s"""


@contextmanager
def _busy_fleet(rig):
    """A supervisor's two workers, with a backlog of jobs that take about 10 ms."""
    with rig.database() as database:
        database.fill(50_000)
        database.settle()
        (rig.folder / "version").write_text("v1")
        for marker in rig.folder.glob("launched-*"):
            marker.unlink()
        supervisor = [*DRYDOCK, "supervise", "--function", "bench", "--workers", "2", "--", "sh", "-c", _LAUNCHER]
        database.start(supervisor, do="stay busy", seconds=0.01)
        poll(lambda: database.value(_BUSY) == 2, every=0.05)
        yield database


def _roll_out(database, runbook, *params):
    given = [f"-p{param}" for param in ("function=bench", "version=v2", "deploy=echo v2 > version", *params)]
    database.start([*DRYDOCK, "run", runbook, "--yes", *given]).finish()
    poll(lambda: database.value("select exists (select from drydock.attempts where claimed_version = 'v2')"), 0.05)


def _update_workers(rig):
    with _busy_fleet(rig) as database:
        _roll_out(database, "update-workers")
        last_claim, last_outcome, registered, first_claim = database.conn.execute(_HANDOVER).fetchone()
        launched = min(marker.stat().st_mtime for marker in rig.folder.glob("launched-v2-*"))
        pause = first_claim - last_claim
        return {"pause": pause, "own": pause - max(last_outcome - last_claim, 0) - (registered - launched)}


def _rolling_update(rig):
    with _busy_fleet(rig) as database:
        began = database.value("select clock_timestamp()")
        _roll_out(database, "rolling-update", "watch=1s", "room_after=200ms")
        return {"gap": database.value(_LONGEST_GAP, began)}


def rollouts(rig):
    ways = {"update-workers": _update_workers, "rolling-update": _rolling_update}
    update, rolling = rig.interleave(ways, lambda name: ways[name](rig)).values()
    return Table(
        ("Two supervised workers, busy with 10 ms jobs", "Result"),
        [
            ("`update-workers`: claiming stops for", ms(update["pause"])),
            ("The same, less the last handlers and the new worker's start-up", ms(update["own"])),
            ("`rolling-update`: the longest gap between claims", ms(rolling["gap"])),
        ],
        {"update-workers adds 500 ms at most": update["own"] <= 0.5, "No gap over 100 ms": rolling["gap"] <= 0.1},
    )


def _timed_under_load(database, workers, statement):
    database.value("select drydock.set_function_enabled('bench', true)")
    time.sleep(0.5)
    poll(lambda: database.value(_BUSY) == workers, every=0.05)
    began = time.perf_counter()
    database.value(statement)
    return time.perf_counter() - began


def _fence_row(database, workers, load, goals):
    psutil.cpu_percent()
    fences = sorted(_timed_under_load(database, workers, _FENCE) for _ in range(11))
    goals[f"A fence in 100 ms, with {load}"] = fences[-1] <= 0.1
    return (
        f"Fence, with {load} (processors {psutil.cpu_percent():.0f}% busy): the median and the slowest of 11",
        f"{ms(fences[5])}, {ms(fences[-1])}",
    )


def fence(rig):
    workers, goals = max(int(50 * rig.scale), 2), {}
    with rig.database() as database:
        database.fill(20_000)
        database.settle()
        database.value("select drydock.create_function('bench', false)")
        for _ in range(workers):
            database.start_worker(do="stay busy", seconds=3)
        poll(lambda: database.value("select count(*) from drydock.workers where listening") == workers, every=0.2)
        _timed_under_load(database, workers, "select")
        time.sleep(3)
        rows = [_fence_row(database, workers, "3 s jobs", goals)]
        database.fill(50_000, lambda n: {"priority": -1, "payload": {"seconds": 0.5}})
        _timed_under_load(database, workers, "select")
        time.sleep(3)
        rows.append(_fence_row(database, workers, "0.5 s jobs", goals))
        deprecation = _timed_under_load(database, workers, "select count(*) from drydock.deprecate_workers('bench')")
        began = time.perf_counter()
        poll(lambda: not database.value("select exists (select from drydock.workers where present)"), every=0.02)
        rows.append(("Deprecating them all, with 0.5 s jobs", ms(deprecation)))
        rows.append(("From then until the last has stopped", ms(time.perf_counter() - began)))
    return Table(("50 worker processes, each running ten jobs (one run)", "Result"), rows, goals)
