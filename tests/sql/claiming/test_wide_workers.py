"""A worker with many queues and kinds finds its lanes in the indexes. It reads little, and misses nothing."""

import json
import random

import pytest

from tests.support.buffers import buffers_of_a_claim, names


@pytest.fixture
def wide(q):
    return q.worker(queues=names("q", 40), kinds=names("k", 40))


def job(n, **options):
    return {"queue": f"q{n}", "kind": f"k{n}", **options}


@pytest.mark.parametrize(("queues", "kinds"), [(1, 1000), (1000, 1), (100, 1000)])
@pytest.mark.parametrize("ready", [0, 3])
def test_a_wide_worker_reads_about_as_much_as_a_narrow_one(q, queues, kinds, ready):
    narrow = buffers_of_a_claim(q, q.worker(), [{}] * ready)
    worker = q.worker(queues=names("q", queues), kinds=names("k", kinds))
    jobs = [{"queue": f"q{n * 37 % queues}", "kind": f"k{n * 371 % kinds}"} for n in range(ready)]
    assert buffers_of_a_claim(q, worker, jobs) <= 3 * narrow


def test_no_worker_reads_the_backlog_of_others(q, wide):
    workers = [q.worker(), wide]
    before = [buffers_of_a_claim(q, worker) for worker in workers]
    for options in ({}, {"delay": "1 day"}):
        q.enqueue_many(*[{"queue": f"other{n}", **options} for n in range(1000)])
        for queue in ("default", "q1"):
            q.enqueue_many(*[{"queue": queue, "kind": f"other{n}", **options} for n in range(1000)])
    for worker, alone in zip(workers, before, strict=True):
        assert buffers_of_a_claim(q, worker) <= 2 * alone


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_worker_claims_all_of_its_jobs_in_order_and_no_others(q, seed):
    chance = random.Random(seed)
    # A language's collation sorts these otherwise than the indexes do.
    words = [first + second for first in "aB_zé" for second in ("", "-a", "A", "b", " ", "9")]
    queues, kinds = chance.sample(words, 20), chance.sample(words, 15)
    jobs = [
        {"queue": chance.choice(words), "kind": chance.choice(words), "priority": chance.randrange(3)}
        for _ in range(200)
    ]
    ids, worker = q.ids(*jobs), q.worker(queues=queues, kinds=kinds)
    q.call("set_queue_paused", queues[0], True)
    own = [
        (each["priority"], job_id)
        for job_id, each in zip(ids, jobs, strict=True)
        if each["queue"] in queues[1:] and each["kind"] in kinds
    ]
    claimed = [job_id for _ in range(20) for job_id in q.claim_ids(worker, 10)]
    assert claimed == [job_id for _, job_id in sorted(own)]


def test_a_wide_worker_takes_jobs_as_they_fall_due(q, wide):
    soon, _ = q.ids(job(7, delay="1 hour"), job(3, delay="2 hours"))
    assert 3000 < q.call("claim", wide, 5).wait <= 3600
    q.conn.execute("update drydock.live_job set run_at = now() where id = %s", [soon])
    assert q.claim_ids(wide) == [soon]


@pytest.mark.parametrize("key", ["group_key", "concurrency_key"])
def test_a_wide_worker_follows_a_key_from_lane_to_lane(q, wide, key):
    q.call("declare_concurrency_limit", "one", 1)
    for expected in q.ids(*[job(n, **{key: "one"}) for n in (5, 30, 2)]):
        held = q.claim(wide)
        assert ([each.id for each in held], q.claim(wide)) == ([expected], [])
        q.complete(held)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_wide_worker_keeps_to_a_fairness_cap(q, wide, is_sharded):
    q.call("declare_fairness", "q9", "tenant", 2)
    shard = q.call("create_shard", "q9", "2000-01-01", "2999-01-01")
    for _ in range(3):
        if is_sharded:
            q.call(
                "schedule_in_shard", shard, json.dumps({"kind": "k9", "payload": {"tenant": 1}, "run_at": "2001-01-01"})
            )
        else:
            q.enqueue_many(job(9, payload={"tenant": 1}))
    held = q.claim(wide)
    assert (len(held), q.claim(wide)) == (2, [])
    q.complete(held)
    assert len(q.claim(wide)) == 1


def test_a_wide_canary_gets_its_share(q, wide):
    canary = q.worker("v2", queues=names("q", 40), kinds=names("k", 40))
    q.call("set_version_share", "f", "v2", 0.1)
    q.fill(2000, "k4", queue="q8")
    tried = len(q.claim(canary, 2000))
    assert 150 < tried < 250
    assert len(q.claim(wide, 2000)) == 2000 - tried
