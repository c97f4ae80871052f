"""Each operation's arguments and answer. The model test covers how they combine."""

import math
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from drydock import DecodingError, InvalidInputError, InvalidLimitError, InvalidWorkerNameError
from drydock.db.connect import connect
from tests.support.waiting import scalar, wait_until_blocked_by

PAST, LATER = datetime(2001, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)


def claimed(client, worker, count=1, **options):
    client.enqueue_many([{"kind": "k", **options}] * count)
    return client.claim(worker, count).jobs


def expire_leases(conn):
    conn.execute("update drydock.live_job set lease_expires_at = now() where token is not null")


def test_every_outcome_is_applied_once(either, worker):
    endings = [
        (lambda job: either.complete(job, {"ok": True}), "completed", 1),
        (lambda job: either.fail(job, ValueError("x"), delay="1h"), "backoff", 1),
        (lambda job: either.fail(job, "x", retry=False), "dead", 1),
        (lambda job: either.defer(job, 3600, "busy"), "scheduled", 0),
        (lambda job: either.suspend(job), "suspended", 0),
        (lambda job: either.suspend(job, LATER, "approval"), "suspended", 0),
        (lambda job: either.retry_later(job, timedelta(hours=1)), "backoff", 1),
        (lambda job: either.reschedule(job, LATER), "scheduled", 0),
    ]
    for job, (end, status, attempt) in zip(claimed(either, worker, len(endings)), endings, strict=True):
        assert either.touch(job, "2h") == "applied"
        ended = end(job)
        assert (ended.outcome, ended.status, either.get_job(job.id).attempt) == ("applied", status, attempt)
        assert (end(job).outcome, end((999, job.token)).outcome) == ("superseded", "not_found")
    assert either.get_job(1).result == {"ok": True}
    assert [(a.outcome, a.detail, a.claimed_by) for a in either.attempts(4)] == [
        ("deferred", "busy", socket.gethostname())
    ]


def test_claims_are_renewed_completed_and_given_back_in_batches(client, worker):
    jobs = claimed(client, worker, 6, payload=[1], tags=["t"])
    assert (jobs[0].payload, jobs[0].tags) == ([1], ("t",))
    assert [ended.outcome for ended in client.complete_many(jobs[:2], ['a"\\', None])] == ["applied"] * 2
    assert [job.result for job in client.list_jobs(status="completed").jobs] == ['a"\\', None]
    client.cancel(jobs[2].id)
    assert client.heartbeat(worker, jobs[1:4]).answers == ["lost", "cancel", "held"]
    assert client.release(jobs[1:4], started=True) == ["superseded", "applied", "applied"]
    assert client.release_unheld(worker, [jobs[4].id]) == 1
    assert client.worker_died(worker) == 1
    client.stop_worker(worker)
    assert (client.claim(worker).state, client.heartbeat(worker).state) == ("stopped", "stopped")
    assert [(job.interruptions, job.crashes) for job in client.list_jobs(status="ready").jobs] == [
        (1, 0),
        (0, 1),
        (0, 0),
    ]


def test_completion_joins_the_callers_transaction(client, worker, conn):
    [job] = claimed(client, worker)
    with conn.transaction(force_rollback=True):
        assert client.complete(job, conn=conn).outcome == "applied"
    assert client.get_job(job.id).status == "running"


def test_a_bad_result_is_refused_and_any_error_is_stored(client, worker):
    for bad, job in zip(("\x00", "\ud800", math.nan, "x" * 10_000_000), claimed(client, worker, 4), strict=True):
        with pytest.raises(InvalidInputError, match=r"result(\.a| is)"):
            client.complete(job, {"a": bad})
        assert client.fail(job, RuntimeError(bad), retry=False).status == "dead"
        assert client.get_job(job.id).last_error.startswith("RuntimeError: ")


def test_an_unreadable_payload_costs_only_its_own_job(client, worker, conn):
    # Too deep for Python 3.11, and out of range for the later ones, which recurse further.
    conn.execute("select drydock.enqueue('k', repeat('[', 5000) || '1e999' || repeat(']', 5000))")
    client.enqueue("k", 1)
    bad, good = client.claim(worker, 2).jobs
    assert good.payload == 1
    with pytest.raises(DecodingError, match="job 1"):
        bad.payload  # noqa: B018
    assert client.list_jobs().jobs[0].payload_json.startswith("[[")


def test_refusals_are_typed(client, worker):
    with pytest.raises(InvalidWorkerNameError):
        client.register_worker("f", "v1", kinds=["k"], name="no spaces")
    with pytest.raises(InvalidInputError, match="not a job status"):
        client.list_jobs(status="failed")
    for too_large in (
        lambda: client.claim(worker, 2001),
        lambda: client.list_jobs(limit=1001),
        lambda: client.list_shards(limit=1001),
        lambda: client.cancel_many(range(1001)),
        lambda: client.retry_dead(limit=5001),
        lambda: client.prune("dead", 0, limit=5001),
        lambda: client.rescue(limit=-1),
    ):
        with pytest.raises(InvalidLimitError):
            too_large()


def test_pages_follow_their_cursor_and_need_every_tag(client):
    client.enqueue_many({"kind": "k", "tags": ["a", "bb"][: n % 3]} for n in range(9))
    first = client.list_jobs(tags=["bb", "a"], limit=2)
    rest = client.list_jobs(tags="bb", limit=2, after=first.cursor)
    assert ([job.id for job in first.jobs + rest.jobs], rest.cursor) == ([3, 6, 9], None)
    assert client.list_jobs(ids=[]).jobs == [] and client.get_job(10) is None


def test_a_stale_target_is_a_result(client):
    client.enqueue_many([{"kind": "k"}] * 3)
    seen = client.list_jobs().jobs
    client.cancel(seen[1])
    changes = client.cancel_many([seen[2], seen[1], 9, (1, seen[0].revision)], reason="r")
    assert [(c.id, c.outcome) for c in changes] == [(3, "applied"), (2, "stale"), (9, "not_found"), (1, "applied")]
    assert [c.outcome for c in client.retry_many([seen[0], (3, changes[0].revision)])] == ["stale", "applied"]
    assert client.cancel_many([]) == []


def test_a_key_is_held_through_every_live_state(either, worker, conn):
    def again():
        return either.enqueue("k", dedup_key="K").outcome

    [first] = claimed(either, worker, dedup_key="K", max_attempts=2)
    assert (again(), either.enqueue("k", dedup_key="K", on_duplicate="replace").outcome) == ("ignored", "refused")
    assert (either.fail(first, "x", delay="1h").status, again()) == ("backoff", "ignored")
    either.retry(first.id)
    either.claim(worker)
    expire_leases(conn)
    assert (either.rescue(), again()) == (1, "ignored")
    assert (either.fail(either.claim(worker).jobs[0], "x").status, again()) == ("dead", "inserted")
    [twin, other] = claimed(either, worker) + either.claim(worker).jobs
    either.fail(other, "x", retry=False)
    assert either.retry(first.id).outcome == "conflict"
    assert [change.outcome for change in either.retry_dead(error_contains="x")] == ["conflict", "applied"]
    either.complete(twin)
    assert either.retry(first.id).outcome == "applied"


@pytest.mark.parametrize(("commits", "outcome"), [(True, "replaced"), (False, "inserted")])
def test_an_uncommitted_twin_is_waited_for(client, dsn, conn, commits, outcome):
    with connect(dsn) as holder, ThreadPoolExecutor() as threads:
        with holder.transaction(force_rollback=not commits):
            client.enqueue("k", "old", dedup_key="K", conn=holder)
            second = threads.submit(client.enqueue, "k", "new", dedup_key="K", on_duplicate="replace")
            wait_until_blocked_by(conn, holder)
        assert second.result().outcome == outcome
    assert [job.payload for job in client.list_jobs().jobs] == ["new"]


def test_a_tree_is_answered_in_its_own_shape(client, worker):
    leaves = [{"kind": "k", "payload": name} for name in "ab"]
    tree, lone = client.enqueue_many(
        [{"kind": "k", "children": [{"kind": "k", "children": leaves}, leaves[0]]}, leaves[1]]
    )
    inner = tree.children[0]
    assert ([job.id for job in tree.children], [job.id for job in inner.children], lone.id) == ([2, 5], [3, 4], 6)
    a, b = client.claim(worker, 2).jobs
    client.complete(a, 7)
    client.fail(b, "boom", retry=False)
    assert not client.settle()
    assert client.get_job(inner.id).status == "ready"
    assert [(c.id, c.result, c.error) for c in client.child_results(inner.id)] == [(3, 7, None), (4, None, "boom")]


def test_an_override_outlives_a_new_declaration(client, worker):
    client.declare_fairness("default", "tenant.id", 1)
    client.declare_rate_limit("r", 60, "1m", burst=5)
    client.override_limit("concurrency", "c", 2, reason="incident")
    client.declare_concurrency_limit("c", 9)
    found = [(limit.scope, limit.declared, limit.in_force) for limit in client.list_limits()]
    assert found == [("concurrency", 9, 2), ("fairness", 1, 1), ("rate", 1, 1)]
    assert len(claimed(client, worker, 5, concurrency_key="c")) == 2


def test_a_shard_is_consumed_by_its_owner_and_taken_over(either, worker, conn):
    shard = either.create_shard("default", PAST, LATER)
    late, early, gone = (either.schedule_in_shard(shard, "k", n, run_at=PAST + timedelta(n)) for n in (2, 1, 3))
    with pytest.raises(InvalidInputError, match="outside the window"):
        either.schedule_in_shard(shard, "k", run_at=LATER)
    assert either.close_shard(shard) and either.schedule_in_shard(shard, "k") is None
    assert either.remove_from_shard(shard, gone) and either.get_shard(shard).jobs == 2
    assert [job.id for job in either.due_in_shard(shard)] == [early, late]

    other = either.register_worker("f", "v1", kinds="k").id
    token = either.acquire_shard(shard, worker)
    assert either.acquire_shard(shard, other) is None
    started = either.start_shard_attempt(shard, token, early)
    assert (started.outcome, started.job.payload, started.job.shard_id) == ("applied", 1, shard)
    assert either.start_shard_attempt(shard, token, gone).outcome == "not_found"
    assert either.retry_later(started.job, "1h").outcome == "applied"

    conn.execute("update drydock.shard set lease_expires_at = now()")
    taken = either.acquire_shard(shard, other)
    assert either.start_shard_attempt(shard, token, late).outcome == "ownership_lost"
    assert [found.owner for found in either.list_shards(queue="default")] == [other]
    assert (either.release_shard(shard, token), either.release_shard(shard, taken)) == (False, True)


def test_a_schedule_is_checked_and_keeps_its_pause(client, conn):
    with pytest.raises(InvalidInputError, match="not a cron expression"):
        client.declare_schedule("s", "every day", "k")
    client.declare_schedule("s", "@daily", "k", [1], queue="q", retention="1h", catch_up="all")
    conn.execute("update drydock.schedules set cursor_at = %s", [PAST])
    [schedule] = client.list_schedules()
    assert schedule.next_at == PAST + timedelta(1)
    conn.execute("select drydock.fire_schedule('s', %s, %s, null)", [PAST, [schedule.next_at]])
    job = client.get_job(client.schedule_ticks("s")[0].job_id)
    assert (job.payload, job.queue, job.retention) == ([1], "q", timedelta(hours=1))
    client.pause_schedule("s")
    client.declare_schedule("s", "@hourly", "k")
    assert [(found.cron, found.paused) for found in client.list_schedules()] == [("@hourly", True)]


def test_maintenance_prunes_by_retention_and_moves_in_batches(client, worker):
    client.complete_many(claimed(client, worker, 2, retention=0) + claimed(client, worker))
    assert (client.prune_expired(limit=1), client.maintain().pruned) == (1, 1)
    client.enqueue_many([{"kind": "k"}] * 3)
    first = client.move_jobs("default", "other", limit=2)
    assert (first.moved, client.move_jobs("default", "other", after=first.cursor).moved) == (2, 1)


def test_records_have_every_column(client, conn):
    client.enqueue("k")
    for record, table, internal in (
        (client.get_job(1), "jobs", "finished"),
        (client.settings(), "settings", "only_row"),
    ):
        columns = scalar(conn, f"select to_json(t) from drydock.{table} t")
        assert {name.removesuffix("_json") for name in (*record.__struct_fields__, internal)} == set(columns)
