"""Every way of enqueueing: with each option, through each interface, and by the size of batches and payloads."""

import dataclasses
import sys
import time

from tests.benchmarks.report import Table, rate
from tests.benchmarks.systems import DRYDOCK, PGQUEUER
from tests.support import processes

_PRODUCER = (sys.executable, "-m", "tests.benchmarks.programs.interfaces")
_WAYS = ("single", "bulk")

_OPTIONS = {
    "none": "None",
    "tags": "Two tags",
    "traceparent": "A traceparent",
    "dedup": "A dedup key",
    "stage": "A workflow stage",
}
_INTERFACES = {
    "bare": "No queue: an insert and its commit, on psycopg",
    "client": "`Client`",
    "async_client": "`AsyncClient`",
    "sql": "SQL: `enqueue` and `enqueue_batch`",
    "on_psycopg": "`conn=`, psycopg",
    "on_asyncpg": "`conn=`, asyncpg",
    "on_django": "`conn=`, Django",
    "on_sqlalchemy": "`conn=`, a SQLAlchemy session",
}
# The bytes of a payload, the jobs in a batch, the jobs in all, and the least ratio to PgQueuer.
_SIZES = {
    "Tiny payloads, batches of 500": (0, 500, 30_000, 2.5),
    "1 KB payloads, batches of 500": (1000, 500, 15_000, 2),
    "100 KB payloads, batches of 50": (100_000, 50, 300, 1),
}


def _rates(rig, system, jobs, singles, **order):
    with system.database(rig) as database:
        system.produce(database, "fill", jobs=rig.sized(1000))
        database.settle()
        if system is DRYDOCK:
            system = dataclasses.replace(DRYDOCK, program=_PRODUCER)
        producer = system.produce(database, "enqueue", jobs=rig.sized(jobs), singles=rig.sized(singles), **order)
        return {way: producer.reported(way) for way in _WAYS}


def _beside(figures, base):
    return [cell for way in _WAYS for cell in (rate(figures[way]), f"{figures[way] / base[way]:.2f}")]


def options(rig):
    results = rig.interleave(
        _OPTIONS, lambda each: _rates(rig, DRYDOCK, 20_000, 1000, interface="client", options=each, batch=1000)
    )

    def share(option, way):
        return results[option][way] / results["none"][way]

    return Table(
        ("Each job's option", "One at a time, jobs/s", "Ratio", "In batches of 1,000, jobs/s", "Ratio"),
        [(words, *_beside(results[each], results["none"])) for each, words in _OPTIONS.items()],
        {
            "Dedup keys in batches: 0.35 of the plain rate": share("dedup", "bulk") >= 0.35,
            "Stages in batches: 0.25 of the plain rate": share("stage", "bulk") >= 0.25,
            "One job with a dedup key: 0.8 of the plain rate": share("dedup", "single") >= 0.8,
        },
    )


def interfaces(rig):
    results = rig.interleave(_INTERFACES, lambda each: _rates(rig, DRYDOCK, 15_000, 1000, interface=each, batch=1000))
    with rig.database() as database:
        command = rig.interleave(["command"], lambda _: {"single": _command_rate(database)})["command"]["single"]
    bare = results["bare"]
    return Table(
        ("Interface", "One at a time, jobs/s", "Ratio", "In batches of 1,000, jobs/s", "Ratio"),
        [
            *((words, *_beside(results[each], bare)) for each, words in _INTERFACES.items()),
            ("`drydock jobs enqueue`, a process for each job", f"{command:.1f}", "", "", ""),
        ],
        {"One job with conn=: 0.75 of an insert": results["on_psycopg"]["single"] >= 0.75 * bare["single"]},
    )


def _command_rate(database):
    began = time.perf_counter()
    database.start([*processes.DRYDOCK, "jobs", "enqueue", "job", '{"n": 1}']).finish()
    return 1 / (time.perf_counter() - began)


def sizes(rig):
    rows, goals = [], {}
    for words, (size, batch, jobs, least) in _SIZES.items():
        order = {"jobs": jobs, "singles": 0, "interface": "client", "payload_bytes": size, "batch": batch}
        results = rig.interleave([DRYDOCK, PGQUEUER], lambda system, order=order: _rates(rig, system, **order))
        ours, theirs = results[DRYDOCK]["bulk"], results[PGQUEUER]["bulk"]
        rows.append((words, rate(ours), rate(theirs), f"{ours / theirs:.2f}"))
        goals[f"{words}: {least} times PgQueuer"] = ours >= least * theirs
    return Table(("Jobs", "`Client`, jobs/s", "PgQueuer, jobs/s", "Ratio"), rows, goals)
