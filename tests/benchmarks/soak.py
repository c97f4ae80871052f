"""Steady mixed traffic for ten minutes, to see that nothing grows without bound."""

import json
import sys
import time

import psutil

from tests.benchmarks.report import Table
from tests.support.processes import DRYDOCK

_SECONDS = 600
_MOMENTS = 5
_TICKS_A_SECOND = 5
_JOBS_A_TICK = 40
_WORKER = [*DRYDOCK, "worker", "tests.benchmarks.programs.flaky:app", "--function", "bench", "--version", "v1"]
_SET_UP = """
    update drydock.settings set completed_retention = '20s', dead_retention = '20s';
    select drydock.declare_concurrency_limit('tenant', 5), drydock.declare_rate_limit('tenant', 100)"""
_SIZES = """
    select relname, pg_table_size(oid) / 1e6::float8, pg_indexes_size(oid) / 1e6::float8 from pg_class
    where relnamespace = 'drydock'::regnamespace and relkind = 'r' order by 1"""
_FIGURES = ("Tables", "Indexes", "Worker's memory")


def _job(n):
    """Keys keep changing, as customers' do, so that whatever is kept for each key would pile up."""
    special = {
        0: {"group_key": f"group:{n // 100}"},
        1: {"group_key": f"group:{n // 100}"},
        2: {"dedup_key": f"key:{n // 20}"},
        3: {"concurrency_key": f"tenant:{n // 1000}", "rate_key": f"tenant:{n // 1000}"},
    }
    # One job in 50 fails once, and one in 500 until it is dead.
    failures = 2 if n % 499 == 0 else int(n % 51 == 0)
    return {"kind": "job", "payload": {"failures": failures}, "max_attempts": 2} | special.get(n % 10, {})


def _send(database, ticks, began):
    for tick in ticks:
        time.sleep(max(began + tick / _TICKS_A_SECOND - time.monotonic(), 0))
        jobs = [_job(n) for n in range(tick * _JOBS_A_TICK, (tick + 1) * _JOBS_A_TICK)]
        database.value("select count(*) from drydock.enqueue_many(%s)", json.dumps(jobs))


def _megabytes(database, worker):
    sizes = database.conn.execute(_SIZES).fetchall()
    large = (f"{name} {table:.2f} + {indexes:.2f}" for name, table, indexes in sizes if table + indexes > 0.1)
    print(f"  {', '.join(large)}", file=sys.stderr, flush=True)
    _, tables, indexes = zip(*sizes, strict=True)
    return sum(tables), sum(indexes), psutil.Process(worker.pid).memory_info().rss / 1e6


def soak(rig):
    ticks = max(int(_SECONDS * rig.scale * _TICKS_A_SECOND / _MOMENTS), 1)
    moments = {}
    with rig.database() as database:
        database.conn.execute(_SET_UP)
        worker = database.start(_WORKER)
        began = time.monotonic()
        for moment in range(_MOMENTS):
            _send(database, range(moment * ticks, (moment + 1) * ticks), began)
            moments[(moment + 1) * ticks] = _megabytes(database, worker)
        unfinished = database.value("select count(*) from drydock.jobs where not finished")
    *earlier, last = moments.values()
    # Vacuum comes once a minute and may shorten a table, so the end is held against the peak up to the middle.
    highest = [max(figures) for figures in zip(*earlier[: _MOMENTS // 2 + 1], strict=True)]
    goals = {
        f"{name}: at most a tenth more at the end than by the middle": end <= 1.1 * middle
        for name, middle, end in zip(_FIGURES, highest, last, strict=True)
    }
    goals["The worker keeps up"] = unfinished < 5 * _TICKS_A_SECOND * _JOBS_A_TICK
    rows = [
        (f"{tick / _TICKS_A_SECOND / 60:.2g} min", f"{tick * _JOBS_A_TICK:,}", *(f"{size:.1f} MB" for size in sizes))
        for tick, sizes in moments.items()
    ]
    return Table(("After", "Jobs sent", *_FIGURES), rows, goals)
