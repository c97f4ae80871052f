"""Behind an old snapshot rescans are spaced out. The claims between them still take the jobs that are set free."""

import json
from itertools import pairwise

import pytest

from tests.sql.claiming.test_plans import reads_of
from tests.support.buffers import names
from tests.support.waiting import wait_until_blocked_by

CHURNED = 2000
WIDTHS = [1, 500, 6000]


def cursor_at_the_end(q):
    now = q.value("select clock_timestamp()::text")
    return json.dumps({"priority": 0, "run_at": now, "id": 0, "rescan_at": "2999-01-01"})


def claim_ids(q, worker, cursor, count=10):
    return [job["id"] for job in q.call("claim", worker, count, cursor).jobs or []]


def complete(q, job_id):
    assert q.value("select drydock.complete(id, token) from drydock.live_job where id = %s", job_id) == "applied"


@pytest.mark.parametrize("kinds", WIDTHS)
@pytest.mark.parametrize("key", ["group_key", "concurrency_key"])
def test_jobs_take_their_turns_behind_the_cursor(q, key, kinds):
    q.call("declare_concurrency_limit", "one", 1)
    ids = q.ids(*[{"kind": "k0", key: "one"}] * 4)
    worker = q.worker(kinds=names("k", kinds))
    assert q.claim_ids(worker) == ids[:1]
    cursor = cursor_at_the_end(q)
    for running, following in pairwise(ids):
        assert claim_ids(q, worker, cursor) == []
        complete(q, running)
        assert claim_ids(q, worker, cursor) == [following]


def test_a_parent_runs_when_its_child_has_finished(q):
    parent, _ = q.ids({}, {"parent": 0})
    worker = q.worker()
    q.complete(q.claim(worker))
    assert claim_ids(q, worker, cursor_at_the_end(q)) == [parent]


@pytest.mark.parametrize("barred", [{"queue": "paused"}, {"queue": "other"}, {"kind": "other"}, {"delay": "1 day"}])
def test_a_freed_job_is_left_unless_the_worker_may_run_it(q, barred):
    q.call("set_queue_paused", "paused", True)
    q.ids({"group_key": "g"}, {"group_key": "g", **barred})
    worker = q.worker(queues=["default", "paused"])
    q.complete(q.claim(worker))
    assert claim_ids(q, worker, cursor_at_the_end(q)) == []


def test_freed_jobs_go_by_priority_and_the_rest_wait_for_the_rescan(q):
    *_, ordinary, urgent = q.ids(*[{"group_key": key} for key in "aba"], {"group_key": "b", "priority": -1})
    worker = q.worker()
    q.complete(q.claim(worker))
    cursor, later = cursor_at_the_end(q), q.enqueue()
    assert claim_ids(q, worker, cursor, 1) == [urgent]
    assert q.claim_ids(worker) == [ordinary, later]


def test_a_groups_next_job_costs_no_walk_over_what_the_snapshot_keeps(q, session):
    session().conn.execute("begin isolation level repeatable read; select count(*) from drydock.jobs")
    first, second = q.ids(*[{"group_key": "g"}] * 2)
    worker = q.worker()
    q.claim(worker)
    q.fill(CHURNED)
    q.complete(q.claim(worker, CHURNED))
    q.conn.execute("insert into drydock.nudge (gates) select '{c:gone}' from generate_series(1, %s)", [CHURNED])
    while q.call("settle"):
        pass
    complete(q, first)
    cursor = cursor_at_the_end(q)
    reads = reads_of(q, lambda: q.call("claim", worker, 10, cursor))
    assert q.job(second).status == "running"
    assert sum(reads.values()) < CHURNED / 2, reads


def test_a_rescan_that_finds_nothing_takes_a_new_workers_cursor_off_the_very_front(q):
    front = {"priority": -(2**31), "run_at": "-infinity", "id": 0}
    moved = q.value(
        "select (position_).run_at > now() - interval '1 minute' from drydock._rescan('{}', '{default}',"
        " json_populate_record(null::drydock.claim_cursor, %s))",
        json.dumps(front),
    )
    assert moved


def test_a_slow_search_that_met_another_claim_leaves_the_cursor_before_the_backlog(q, session, background):
    contested, *backlog = q.ids({"kind": "rare"}, *[{"kind": "common"}] * 3)
    q.conn.execute("update drydock.live_job set run_at = run_at - interval '1 hour'")
    worker, other = q.worker(kinds=["rare", "common"]), session()
    cursor = json.dumps({"priority": 0, "run_at": "2000-01-01", "id": 0, "rescan_at": "2999-01-01"})
    with other.conn.transaction():
        other.conn.execute("select from drydock.live_job where id = %s for update", [contested])
        with other.conn.transaction(force_rollback=True):
            other.conn.execute("lock table drydock.live_job in exclusive mode")
            claiming = background(session().call, "claim", worker, 2, cursor)
            wait_until_blocked_by(q.conn, other.conn)
            other.conn.execute("select pg_sleep(0.01)")  # Longer than a search must take to count as slow.
        reply = claiming.result()
        assert [job["id"] for job in reply.jobs] == backlog[:1]
        assert claim_ids(q, worker, reply.next_cursor) == backlog[1:]
