"""Drydock beside its peers: draining, enqueueing and picking up."""

import statistics
from typing import NamedTuple

from tests.benchmarks.chart import drain_chart
from tests.benchmarks.report import Table, ms, rate
from tests.benchmarks.rig import drain_rate
from tests.benchmarks.systems import DRYDOCK, GRAPHILE, PGQUEUER, System


class Entry(NamedTuple):
    system: System
    is_tuned: bool

    def __str__(self):
        return f"{self.system}, {self.system.best_in_words if self.is_tuned else 'defaults'}"

    @property
    def jobs(self):
        return self.system.drain_jobs[not self.is_tuned]


def drain(rig):
    def measure(entry):
        system, jobs = entry.system, rig.sized(entry.jobs)
        with system.database(rig) as database:
            system.produce(database, "fill", jobs=jobs)
            database.settle()
            worker = system.start_worker(database, system.best if entry.is_tuned else {}, do="work", jobs=jobs)
            return {"rate": drain_rate(database, worker, jobs, system.is_drained)}

    systems = [DRYDOCK, *rig.peers]
    results = rig.interleave([Entry(system, is_tuned) for system in systems for is_tuned in (True, False)], measure)
    rows, goals = [], {}
    for entry, figures in results.items():
        ratio = figures["rate"] / results[PGQUEUER, True]["rate"]
        if entry.system is DRYDOCK:
            goals[f"{entry}: 2 times tuned PgQueuer"] = ratio >= 2
        rows.append((str(entry), f"{rig.sized(entry.jobs):,}", rate(figures["rate"]), f"{ratio:.2f}"))
    if GRAPHILE in rig.peers:
        ratio = max(results[DRYDOCK, is_tuned]["rate"] for is_tuned in (True, False)) / results[GRAPHILE, True]["rate"]
        goals[f"1.6 times tuned graphile-worker ({ratio:.2f})"] = ratio >= 1.6
    chart = drain_chart({each.name: (results[each, True]["rate"], results[each, False]["rate"]) for each in systems})
    return Table(("System and settings", "Jobs", "Jobs/s", "Ratio to tuned PgQueuer"), rows, goals, chart)


def enqueue(rig):
    def measure(system):
        with system.database(rig) as database:
            # Plans made for tables that were analysed while empty would cost Procrastinate nine tenths of its rate.
            system.produce(database, "fill", jobs=rig.sized(5000))
            database.settle()
            producer = system.produce(database, "enqueue", jobs=rig.sized(20_000), singles=rig.sized(1000))
            return {way: producer.reported(way) for way in ("bulk", "single")}

    results = rig.interleave([DRYDOCK, *rig.peers], measure)
    bulk, single = (results[DRYDOCK][way] / results[PGQUEUER][way] for way in ("bulk", "single"))
    return Table(
        ("System", "In batches of 5,000, jobs/s", "One at a time, jobs/s"),
        [
            *((system.name, rate(figures["bulk"]), rate(figures["single"])) for system, figures in results.items()),
            ("Drydock ÷ PgQueuer", f"{bulk:.2f}", f"{single:.2f}"),
        ],
        {"In batches, 2.5 times PgQueuer": bulk >= 2.5, "One at a time, level with PgQueuer": single >= 1},
    )


def pick_up(rig):
    def measure(system):
        jobs = rig.sized(300)
        with system.database(rig) as database:
            database.settle()
            worker = system.start_worker(database, {}, do="pick up", jobs=jobs)
            system.produce(database, "wake")
            worker.reported("first_call")
            system.produce(database, "trickle", jobs=jobs)
            cuts = statistics.quantiles(worker.reported("delays"), n=100, method="inclusive")
            return {"p50": cuts[49] * 1000, "p99": cuts[98] * 1000}

    results = rig.interleave([DRYDOCK, *rig.peers], measure, is_close=True)
    ratios = [results[DRYDOCK][cut] / results[PGQUEUER][cut] for cut in ("p50", "p99")]
    return Table(
        ("System", "Median", "99th percentile"),
        [
            *((system.name, ms(cuts["p50"] / 1000), ms(cuts["p99"] / 1000)) for system, cuts in results.items()),
            ("Drydock ÷ PgQueuer", *(f"{ratio:.2f}" for ratio in ratios)),
        ],
        {"The median, level with PgQueuer": ratios[0] <= 1, "The 99th percentile, likewise": ratios[1] <= 1},
    )
