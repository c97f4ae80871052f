"""A claim and its acknowledgement read in proportion to their batch, whatever else the tables hold.

The functions' plans are first made while the tables are empty and analysed as such, as they are on a quiet queue.
"""

import json

import pytest

BATCH = 20
BALLAST = 2000

READS = """
    select relname, pg_stat_get_xact_tuples_returned(oid) from pg_class
    where relnamespace = 'drydock'::regnamespace and relkind in ('r', 'i')
"""


def reads_of(q, action):
    """The rows that each table and index gave up. Inside one transaction the counters only rise."""
    with q.conn.transaction():
        before = dict(q.rows(READS))
        action()
        return {name: count - before[name] for name, count in q.rows(READS) if count > before[name]}


def add_ballast(q):
    q.fill(BALLAST, queue="done")
    q.complete(q.claim(q.worker(queues=["done"]), BALLAST))
    q.fill(BALLAST, queue="busy")
    q.claim(q.worker(queues=["busy"]), BALLAST)
    q.fill(BALLAST, run_at="2999-01-01")
    q.fill(BALLAST, "unknown")
    q.call("declare_concurrency_limit", "shut", 0)
    q.enqueue_many(*[{"concurrency_key": "shut"}] * BALLAST)
    q.enqueue_many({"group_key": "stuck", "delay": "1 day"}, *[{"group_key": "stuck"}] * BALLAST)


@pytest.mark.parametrize("feature", [None, "group_key", "concurrency_key", "rate_key"])
def test_claim_and_acknowledge_use_their_indexes(q, feature):
    def enqueue(count):
        q.enqueue_many(*[{feature: f"key:{n % 100}"} if feature else {} for n in range(count)])

    def work():
        assert q.complete(q.claim(worker, BATCH)) == ["applied"] * BATCH

    q.call("declare_concurrency_limit", "key", 5)
    q.call("declare_rate_limit", "key", 1000)
    worker = q.worker(kinds=["k", "j"])
    q.conn.execute("vacuum analyze")
    for _ in range(2):
        enqueue(BATCH)
        work()

    add_ballast(q)
    while q.call("claim", worker, BATCH).wait < 1:
        pass
    enqueue(BALLAST)
    work()
    work()
    reads = reads_of(q, work)
    assert reads["live_job_ready"] >= BATCH
    assert {"live_job", "finished_job"}.isdisjoint(reads)
    assert sum(reads.values()) < BALLAST / 2, reads


def test_a_worker_that_keeps_up_reads_one_of_the_jobs_that_are_not_due(q):
    worker = q.worker()
    q.conn.execute("vacuum analyze")
    q.claim(worker, BATCH)
    q.fill(BALLAST, run_at="2999-01-01")
    q.fill(1)
    reads = reads_of(q, lambda: q.claim(worker, BATCH))
    assert (reads["live_job_scheduled"], reads["live_job_ready"], "live_job" in reads) == (1, 1, False)


def test_the_cursor_spares_a_claim_the_entries_that_an_old_snapshot_keeps(q, session):
    q.fill(BALLAST + 3 * BATCH)
    worker, reader = q.worker(), session()
    reader.conn.execute("begin isolation level repeatable read; select count(*) from drydock.jobs")
    q.claim(worker, BALLAST)
    cursor = json.loads(q.call("claim", worker, BATCH).next_cursor)
    resumed = json.dumps({**cursor, "rescan_at": "2999-01-01"})
    assert reads_of(q, lambda: q.call("claim", worker, BATCH, resumed))["live_job_ready"] <= 2 * BATCH
    assert reads_of(q, lambda: q.claim(worker, BATCH))["live_job_ready"] > BALLAST
