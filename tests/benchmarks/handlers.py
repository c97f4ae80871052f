"""What a handler's style and outcome cost, and what `job.transaction()` costs beside a bare connection."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from tests.benchmarks.report import Table, rate
from tests.benchmarks.rig import drain_rate
from tests.support.processes import DRYDOCK

_PROGRAM = "tests.benchmarks.programs.handlers"
# The log goes to a file of its own, which the benchmark does not spend its time reading.
_WORKER = ["sh", "-c", 'exec "$@" 2>worker.log', "sh", *DRYDOCK, "worker", f"{_PROGRAM}:app"]
_ALL_ENDED = "select not exists (select from drydock.live_job where state = 'running')"


class Case(NamedTuple):
    name: str
    handler: str | None
    jobs: int
    least_share: float = 0
    spec: Callable[[int], dict] | None = None

    def __str__(self):
        return self.name


OUTCOMES = [
    Case("`async def`, does nothing", "plain", 50_000),
    Case("`def`, does nothing", "blocking", 50_000),
    Case("Returns a result", "with_result", 50_000),
    Case("Has a traceparent", "plain", 20_000, spec=lambda n: {"traceparent": f"00-{n + 1:032x}-{n + 1:016x}-01"}),
    Case("Defers its job", "deferring", 20_000),
    Case("Raises, which is logged and stored with its traceback", "raising", 20_000, 0.15, lambda n: {"backoff": "1h"}),
]
TRANSACTIONS = [
    Case("No queue: one psycopg connection", None, 8000),
    Case("`job.transaction()` in a `def`", "transaction", 8000, 0.9),
    Case("`job.transaction()` in an `async def`", "async_transaction", 8000, 0.9),
    Case("On Django's connection", "in_django", 8000),
    Case("On a SQLAlchemy session", "in_sqlalchemy", 8000),
]


def measure(rig, case):
    jobs = rig.sized(case.jobs)
    with rig.database() as database:
        database.conn.execute("create table effects (job_id bigint primary key)")
        if not case.handler:
            return {"rate": database.start([sys.executable, "-m", _PROGRAM], do="bare", jobs=jobs).reported("rate")}
        database.fill(jobs, case.spec)
        database.settle()
        command = [*_WORKER, "--function", "bench", "--version", "v1"]
        worker = database.start(command, do=case.handler, jobs=jobs, database=database.conn.info.dbname)
        return {"rate": drain_rate(database, worker, jobs, _ALL_ENDED)}


def _shares(rig, cases, headings):
    results = rig.interleave(cases, lambda case: measure(rig, case), is_close=True)
    shares = {case: figures["rate"] / results[cases[0]]["rate"] for case, figures in results.items()}
    goals = {f"{case}: {case.least_share}": shares[case] >= case.least_share for case in cases if case.least_share}
    return Table(headings, [(case.name, rate(results[case]["rate"]), f"{shares[case]:.2f}") for case in cases], goals)


def handlers(rig):
    return _shares(rig, OUTCOMES, ("The handler", "Jobs/s", "Ratio to the first row"))


def transactions(rig):
    return _shares(rig, TRANSACTIONS, ("One insert and its commit", "Commits/s", "Ratio to the first row"))
