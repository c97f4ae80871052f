"""What a claim reads when its worker serves many queues and kinds, or when other workers' jobs fill many."""

from typing import NamedTuple

from tests.benchmarks.report import Table
from tests.sql.protocol import Queue
from tests.support.buffers import buffers_of_a_claim, names


class Case(NamedTuple):
    name: str
    queues: int
    kinds: int
    ready: int = 0
    foreign: int = 0
    most_times: int | None = 10


NARROW = Case("1 queue and 1 kind", 1, 1, most_times=None)
CASES = [
    NARROW,
    Case("1,000 kinds", 1, 1000),
    Case("1,000 queues", 1000, 1),
    Case("100 queues and 1,000 kinds", 100, 1000),
    Case("1 queue and 1 kind, claiming 5 jobs", 1, 1, ready=5, most_times=None),
    Case("100 queues and 1,000 kinds, claiming 5 jobs", 100, 1000, ready=5, most_times=None),
    Case("1 queue and 1 kind, beside 100,000 jobs in 1,000 others", 1, 1, foreign=100_000, most_times=2),
    Case("100 queues and 1,000 kinds, beside the same", 100, 1000, foreign=100_000),
]


def _foreign_job(n):
    return {"queue": f"other{n % 1000}"} if n % 2 else {"queue": "q0", "kind": f"other{n % 2000}"}


def _buffers(rig, case):
    queues, kinds = names("q", case.queues), names("k", case.kinds)
    with rig.database() as database:
        if case.foreign:
            database.fill(rig.sized(case.foreign), _foreign_job)
        database.settle()
        q = Queue(database.conn)
        jobs = [{"queue": queues[n * 17 % len(queues)], "kind": kinds[n * 171 % len(kinds)]} for n in range(case.ready)]
        return buffers_of_a_claim(q, q.worker(queues=queues, kinds=kinds), jobs)


def wide(rig):
    read = {case: _buffers(rig, case) for case in CASES}
    return Table(
        ("One claim by a worker with", "Buffers read", "Times the first row"),
        [(case.name, f"{read[case]:,}", f"{read[case] / read[NARROW]:.1f}") for case in CASES],
        {
            f"{case.name}: {case.most_times} times": read[case] <= case.most_times * read[NARROW]
            for case in CASES
            if case.most_times
        },
    )
