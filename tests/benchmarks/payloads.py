"""Draining jobs with larger payloads, beside PgQueuer."""

from typing import NamedTuple

from tests.benchmarks.report import Table, rate
from tests.benchmarks.rig import drain_rate
from tests.benchmarks.systems import DRYDOCK, PGQUEUER


class Size(NamedTuple):
    kilobytes: int
    jobs: int
    least_ratio: float
    peer_batch: int


SIZES = [Size(1, 30_000, 2, 2000), Size(100, 1000, 1, 200)]


def measure(rig, system, size):
    jobs = rig.sized(size.jobs)
    settings = {} if system is DRYDOCK else system.best | {"batch_size": size.peer_batch}
    with system.database(rig) as database:
        system.produce(database, "fill", jobs=jobs, payload_bytes=size.kilobytes * 1000)
        database.settle()
        worker = system.start_worker(database, settings, do="read", jobs=jobs)
        return {"rate": drain_rate(database, worker, jobs, system.is_drained)}


def drain_payloads(rig):
    rows, goals = [], {}
    for size in SIZES:
        results = rig.interleave([DRYDOCK, PGQUEUER], lambda system, size=size: measure(rig, system, size))
        ours, theirs = (figures["rate"] for figures in results.values())
        rows.append((f"{size.kilobytes} KB", rate(ours), rate(theirs), f"{ours / theirs:.2f}"))
        goals[f"{size.kilobytes} KB: {size.least_ratio} times PgQueuer"] = ours / theirs >= size.least_ratio
    return Table(("Payload", "Drydock, jobs/s", "PgQueuer, jobs/s", "Ratio"), rows, goals)
