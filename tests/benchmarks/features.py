"""What groups and limits cost, as a share of the plain rate."""

from collections.abc import Callable
from typing import NamedTuple

from tests.benchmarks.report import Table, rate
from tests.benchmarks.rig import drain_rate
from tests.benchmarks.systems import DRYDOCK

_JOBS = 50_000
_KINDS = ("job", *(f"job{n}" for n in range(1, 10)))
_ROOMY_KEYS = "select drydock.declare_concurrency_limit('tenant', 10000)"


class Case(NamedTuple):
    name: str
    spec: Callable[[int], dict] | None = None
    limit: str | None = None
    least_share: float | None = 0.5
    jobs: int = _JOBS
    blocked: int = 0
    kinds: tuple[str, ...] = ("job",)

    def __str__(self):
        return self.name


def _tenant_key(n):
    return {"concurrency_key": f"tenant:{n % 100}"}


PLAIN = Case("Plain jobs", least_share=None)
KEYED = Case("Concurrency limit, 100 keys", _tenant_key, _ROOMY_KEYS)
BLOCKED = Case("The same, behind a blocked key with 100,000 jobs", _tenant_key, _ROOMY_KEYS, blocked=100_000)
CASES = [
    PLAIN,
    Case("Ten kinds", lambda n: {"kind": _KINDS[n % 10]}, least_share=None, kinds=_KINDS),
    Case("10,000 groups", lambda n: {"group_key": f"group:{n % 10_000}"}),
    Case("10 deep groups, so 10 jobs at a time", lambda n: {"group_key": f"group:{n % 10}"}, None, None, jobs=2000),
    Case("Fairness cap, 100 tenants", lambda n: {"payload": {"tenant": n % 100}},
         "select drydock.declare_fairness('default', 'tenant', 10000)"),
    Case("Rate limit, 100 keys", lambda n: {"rate_key": f"tenant:{n % 100}"},
         "select drydock.declare_rate_limit('tenant', 1000000)"),
    KEYED,
    BLOCKED,
]  # fmt: skip


def measure(rig, case):
    jobs = rig.sized(case.jobs)
    with rig.database() as database:
        if case.limit:
            database.value(case.limit)
        is_drained = DRYDOCK.is_drained
        if case.blocked:
            database.value("select drydock.declare_concurrency_limit('blocked', 0)")
            database.fill(rig.sized(case.blocked), lambda n: {"concurrency_key": "blocked"})
            last_blocked = database.value("select max(id) from drydock.jobs")
            is_drained = f"select not exists (select from drydock.jobs where not finished and id > {last_blocked})"
        database.fill(jobs, case.spec)
        database.settle()
        worker = database.start_worker(jobs=jobs, kinds=case.kinds)
        return {"rate": drain_rate(database, worker, jobs, is_drained)}


def features(rig):
    results = rig.interleave(CASES, lambda case: measure(rig, case), is_close=True)
    shares = {case: figures["rate"] / results[PLAIN]["rate"] for case, figures in results.items()}
    goals = {f"{case}: {case.least_share:.0%}": shares[case] >= case.least_share for case in CASES if case.least_share}
    # A tenth is what two runs of the same case differ by.
    goals["A blocked key slows no other"] = shares[BLOCKED] >= 0.9 * shares[KEYED]
    rows = [(case.name, rate(results[case]["rate"]), f"{shares[case]:.0%}") for case in CASES]
    return Table(("Jobs", "Jobs/s", "Of the plain rate"), rows, goals)
