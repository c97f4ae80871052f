"""Jobs that run one after another, behind an old snapshot that keeps the index entries of many finished jobs."""

import json
import statistics
import time
from contextlib import nullcontext

from drydock.db.connect import connect
from tests.benchmarks.report import Table, ms
from tests.benchmarks.rig import poll
from tests.benchmarks.volume import _add_finished

_JOBS = 30
_CHURNED = 150_000
_RUNS = 5
_LIMITS = "select drydock.declare_concurrency_limit('one', 1), drydock.declare_rate_limit('one', 200, burst => 1)"
_FINISHED = "select max(finished_at) - min(enqueued_at) from drydock.jobs where id = any(%s) having bool_and(finished)"
CASES = {
    "One group": [[{"group_key": "one"}] * _JOBS],
    "One group, and 30 plain jobs that overtake it": [[{"group_key": "one"}] * _JOBS + [{}] * _JOBS],
    "One concurrency key, with a limit of 1": [[{"concurrency_key": "one"}] * _JOBS],
    "One rate key, at 200 a second": [[{"rate_key": "one"}] * _JOBS],
    "Plain jobs, each sent when the last has finished": [[{}]] * _JOBS,
}


def _seconds(database, batches):
    """From each batch's enqueue until its last job has finished, by the database's clock."""
    total = 0
    for batch in batches:
        jobs = json.dumps([{"kind": "job"} | job for job in batch])
        ids = database.value("select array_agg(id) from drydock.enqueue_many(%s)", jobs)
        [took] = poll(lambda ids=ids: database.conn.execute(_FINISHED, [ids]).fetchone(), every=0.01)
        total += took.total_seconds()
    return total


def _measure(rig, has_snapshot):
    with rig.database() as database, connect(database.dsn, deadline=None) as reader:
        database.value(_LIMITS)
        with reader.transaction() if has_snapshot else nullcontext():
            if has_snapshot:
                reader.execute("set transaction isolation level repeatable read; select from drydock.settings")
            _add_finished(database, rig.sized(_CHURNED))
            database.settle()
            database.start_worker()
            _seconds(database, [[{}]])
            time.sleep(0.2)
            # The mean, since a median would hide a stall that comes only now and then.
            return {name: statistics.mean(_seconds(database, CASES[name]) for _ in range(_RUNS)) for name in CASES}


def turns(rig):
    results = rig.interleave(["no snapshot", "snapshot"], lambda case: _measure(rig, case == "snapshot"))
    free, behind = results.values()
    return Table(
        ("30 jobs, after 150,000 others", "With no snapshot", "Behind a snapshot", "Ratio"),
        [(name, ms(free[name]), ms(behind[name]), f"{behind[name] / free[name]:.1f}") for name in CASES],
        {f"{name}: 3 times": behind[name] <= 3 * free[name] for name in CASES},
    )
