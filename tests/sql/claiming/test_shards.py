import json

import pytest

from tests.sql.protocol import refused
from tests.support.waiting import wait_until_blocked_by


@pytest.fixture
def shard(q):
    return q.call("create_shard", "default", "2000-01-01", "2999-01-01")


def schedule(q, shard, run_at="2001-01-01", **job):
    return q.call("schedule_in_shard", shard, json.dumps({"kind": "k", "run_at": run_at, **job}))


def expire_owner(q):
    q.conn.execute("update drydock.shard set lease_expires_at = now() - interval '1s'")


def test_a_shard_takes_jobs_inside_its_window_until_it_is_closed(q, session, background, shard):
    with refused("outside the window"):
        schedule(q, shard, "2999-01-01")
    producer = session()
    with producer.conn.transaction():
        schedule(producer, shard)
        closing = background(session().call, "close_shard", shard)
        wait_until_blocked_by(q.conn, producer.conn)
    assert closing.result()
    assert (schedule(q, shard), q.value("select jobs from drydock.shards")) == (None, 1)


def test_an_ordinary_worker_owns_a_shard_and_runs_it_in_due_order(q, shard):
    second, first, _ = (schedule(q, shard, f"{year}-01-01") for year in (2002, 2001, 2998))
    owner, other = q.worker(), q.worker()
    (job,) = q.claim(owner, 1)
    assert (job.id, job.fields["extra"], q.claim(other)) == (first, {"shard_id": shard}, [])
    assert q.end("retry_later", job, "1 hour").status == "backoff"
    expire_owner(q)
    assert q.claim_ids(other) == [second]
    assert q.rows("select owner, jobs, running from drydock.shards") == [(other, 3, 1)]


def test_an_owner_gives_way_when_it_is_fenced_or_lacks_the_kind(q, shard):
    ids = [schedule(q, shard, kind=kind) for kind in "kjj"]
    knows_k, knows_j, elsewhere = q.worker(), q.worker(kinds=["j"]), q.worker(function="g", kinds=["j"])
    assert (q.claim_ids(knows_k), q.claim(knows_k), q.claim_ids(knows_j, 1)) == (ids[:1], [], ids[1:2])
    q.call("set_function_enabled", "f", False)
    q.call("heartbeat", knows_j)
    assert q.claim_ids(elsewhere) == ids[2:]


def test_a_shard_driven_by_hand(q, shard):
    first, second, removed = (schedule(q, shard) for _ in range(3))
    worker, heir = q.worker(), q.worker()
    token = q.call("acquire_shard", shard, worker)
    assert q.call("acquire_shard", shard, heir) is None
    assert [q.call("remove_from_shard", shard, removed) for _ in range(2)] == [True, False]
    assert [row.id for row in q.table("due_in_shard", shard)] == [first, second]
    started = q.call("start_shard_attempt", shard, token, first)
    assert (started.outcome, started.job["attempt"]) == ("applied", 1)
    assert q.call("start_shard_attempt", shard, token, first).outcome == "not_found"
    assert q.call("reschedule", first, started.token, "2998-01-01") == ("applied", "scheduled")
    q.call("set_queue_paused", "default", True)
    assert q.call("start_shard_attempt", shard, token, second).outcome == "blocked"
    expire_owner(q)
    inherited = q.call("acquire_shard", shard, heir)
    assert q.call("start_shard_attempt", shard, token, second).outcome == "ownership_lost"
    assert [q.call("release_shard", shard, each) for each in (token, inherited)] == [False, True]


def test_limits_hold_inside_a_shard(q, shard):
    q.call("declare_concurrency_limit", "c", 1)
    _, second = (schedule(q, shard, concurrency_key="c") for _ in range(2))
    worker = q.worker()
    (job,) = q.claim(worker)
    assert q.claim(worker) == []
    q.complete([job])
    assert q.claim_ids(worker) == [second]


def test_a_shard_that_waits_for_a_limit_holds_up_no_other(q):
    q.call("declare_concurrency_limit", "shut", 0)
    blocked, free = (q.call("create_shard", "default", "2000-01-01", "2100-01-01") for _ in range(2))
    q.call("schedule_in_shard", blocked, '{"kind": "k", "concurrency_key": "shut"}')
    job = q.call("schedule_in_shard", free, '{"kind": "k"}')
    worker = q.worker()
    assert q.claim_ids(worker, 1) == [job]
    q.call("declare_concurrency_limit", "shut", 1)
    assert len(q.claim(worker, 1)) == 1
