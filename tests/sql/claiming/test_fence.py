import uuid

import psycopg
import pytest

from tests.sql.protocol import refused
from tests.support.waiting import wait_until_blocked_by

FENCES = {
    "select drydock.set_function_enabled('f', false)": "fenced",
    "update drydock.worker_functions set enabled = false": "fenced",
    "delete from drydock.worker_functions": "fenced",
    "select drydock.deprecate_workers('f')": "deprecated",
    "update drydock.worker set deprecated_at = now()": "deprecated",
    "select drydock.set_version_retired('f', 'v1', true)": "retired",
    "update drydock.function_versions set retired = true": "retired",
    "select drydock.set_queue_paused('default', true)": "active",
    "insert into drydock.queues (queue, paused) values ('default', true)": "active",
}


@pytest.mark.parametrize(("fence", "state"), FENCES.items())
def test_a_fence_waits_for_the_claim_under_way_and_no_claim_overtakes_it(q, session, background, fence, state):
    q.fill(3)
    worker, other, claimer = q.worker(), q.worker(), session()
    with claimer.conn.transaction():
        assert claimer.claim(worker, 1)
        fencing = background(session().conn.execute, fence)
        wait_until_blocked_by(q.conn, claimer.conn)
        assert q.claim(other) == []
    fencing.result()
    assert q.value("select sum(running) from drydock.workers") == 1
    reply = q.call("claim", other, 5)
    assert (reply.state, reply.jobs, q.call("heartbeat", other).state) == (state, None, state)


def test_a_claim_in_a_transaction_begun_before_the_fence_still_sees_it(q, session):
    q.enqueue()
    worker, claimer = q.worker(), session()
    with claimer.conn.transaction():
        claimer.value("select count(*) from drydock.jobs")
        q.call("set_function_enabled", "f", False)
        assert claimer.claim(worker) == []
    claimer.conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    with refused("READ COMMITTED", "25000"), claimer.conn.transaction():
        claimer.claim(worker)


def test_retirement_is_dated_after_the_last_claim(q, session, background):
    q.fill(2)
    worker, claimer = q.worker(), session()
    with claimer.conn.transaction():
        claimer.claim(worker, 1)
        retiring = background(session().call, "set_version_retired", "f", "v1", True)
        wait_until_blocked_by(q.conn, claimer.conn)
        claimer.claim(worker, 1)
    assert retiring.result() == q.value("select revision from drydock.function_versions")
    assert q.value("select retired_at > (select max(claimed_at) from drydock.jobs) from drydock.function_versions")
    q.call("set_version_retired", "f", "v1", False)
    assert q.value("select retired_at from drydock.function_versions") is None


def test_starting_a_worker_changes_no_operator_state(q):
    q.enqueue()
    q.worker()
    q.call("set_function_enabled", "f", False, "ann", "incident")
    q.call("set_version_share", "f", "v1", 0.5, "ann", "canary")
    state = """select to_jsonb(f) as f, to_jsonb(v) - '{kinds,last_started_at}'::text[] as v
               from drydock.worker_functions f, drydock.function_versions v"""
    before = q.rows(state)
    late = q.worker(kinds=["k", "j"])
    assert (q.rows(state), q.claim(late)) == (before, [])
    assert q.value("select kinds from drydock.function_versions") == ["j", "k"]
    q.call("set_function_enabled", "f", True)
    assert q.claim(late)


@pytest.mark.parametrize(
    ("table", "column", "setter"),
    [
        ("worker_functions", "enabled", ["set_function_enabled", "f"]),
        ("function_versions", "retired", ["set_version_retired", "f", "v1"]),
        ("queues", "paused", ["set_queue_paused", "default"]),
        ("schedules", "paused", ["set_schedule_paused", "s"]),
    ],
)
def test_every_write_gets_a_new_revision_and_its_own_author(q, table, column, setter):
    q.worker()
    q.call("declare_schedule", "s", "* * * * *", '{"kind": "k"}')
    read = f"select revision, changed_by, reason from drydock.{table}"
    first, second = (q.call(*setter, True, "ann", "why") for _ in range(2))
    assert (q.rows(read), first < second) == ([(second, "ann", "why")], True)
    q.conn.execute(f"update drydock.{table} set {column} = {column}")
    (raw,) = q.rows(read)
    assert (raw.revision > second, raw.changed_by, raw.reason) == (True, q.conn.info.user, None)
    q.conn.execute(
        f"with gone as (delete from drydock.{table} returning *) insert into drydock.{table} select * from gone"
    )
    assert q.value(read) > raw.revision


def test_deprecation_picks_versions(q):
    v1, v2, v3, elsewhere = q.worker("v1"), q.worker("v2"), q.worker("v3"), q.worker("v1", "g")
    assert q.table("deprecate_workers", "f", ["v1"]) == [(v1,)]
    assert q.table("deprecate_workers", "f", spare=["v3"]) == [(v2,)]
    assert {row.id for row in q.rows("select id from drydock.workers where alive")} == {v3, elsewhere}
    assert q.call("claim", uuid.uuid4(), 1).state == "unknown"
    with refused("no worker function named 'typo'"):
        q.table("deprecate_workers", "typo")


def test_deprecation_picks_single_workers(q):
    first, second = q.worker("v1"), q.worker("v1")
    assert q.table("deprecate_workers", "f", ids=[first]) == [(first,)]
    assert [row.id for row in q.rows("select id from drydock.workers where alive")] == [second]


def test_a_worker_takes_its_hosts_name_and_a_bad_name_is_refused(q):
    q.call("register_worker", uuid.uuid4(), None, "f", "v1", ["default"], ["k"], host="web-1")
    assert q.value("select name from drydock.workers") == "web-1"
    with refused("not a valid worker name"):
        q.call("register_worker", uuid.uuid4(), "two words", "f", "v1", ["default"], ["k"])


def test_two_supervisors_share_one_count_of_starts(q, session, background):
    def reserve(queue=q, debounce="0", startup="1 hour"):
        return queue.call("reserve_worker_starts", "f", 3, debounce, startup)

    q.worker()
    first = session()
    with first.conn.transaction():
        assert reserve(first) == 2
        second = background(reserve, session())
        wait_until_blocked_by(q.conn, first.conn)
    assert second.result() == 0
    started = q.worker()
    assert reserve() == 0
    q.call("stop_worker", started)
    assert (reserve(debounce="1 hour"), reserve(), reserve(), reserve(startup="0")) == (0, 1, 0, 2)
    q.table("deprecate_workers", "f")
    assert reserve(startup="0") == 3
    q.call("cancel_worker_start", "f")
    assert reserve() == 1
    q.call("set_function_enabled", "f", False)
    assert reserve(startup="0") == 0
    q.call("set_function_enabled", "f", True)
    assert reserve(debounce="1 hour") == 3


def test_a_worker_seen_to_die_loses_its_jobs_at_once(q):
    job_id = q.enqueue()
    worker = q.worker()
    q.claim(worker)
    assert q.call("worker_died", worker) == 1
    assert (q.job(job_id).status, q.value("select present from drydock.workers")) == ("ready", False)


def test_a_canary_gets_its_share_however_eager_it_is(q):
    q.fill(2000)
    stable, canary = q.worker("v1"), q.worker("v2")
    q.call("set_version_share", "f", "v2", 0.1)
    tried = q.claim(canary, 2000)
    assert 150 < len(tried) < 250
    q.end("fail", tried[0], "bug", delay="0")
    q.complete(tried[1:])
    assert q.claim(canary) == []
    assert len(q.claim(stable, 2000)) == 2000 - len(tried) + 1
    assert q.table("version_outcomes", "f", "-infinity") == [("v2", len(tried) - 1, 1, 0)]


@pytest.mark.parametrize("survivor", ["v1", "v2"])
def test_a_canary_strands_nothing_when_a_side_is_gone_or_lacks_the_kind(q, survivor):
    workers = {version: q.worker(version, kinds=["k", version]) for version in ("v1", "v2")}
    q.call("set_version_share", "f", "v2", 0.5)
    own = q.fill(20, survivor)
    worker = workers.pop(survivor)
    assert q.claim_ids(worker) == own
    shared = q.fill(20)
    q.call("stop_worker", *workers.values())
    assert q.claim_ids(worker) == shared
