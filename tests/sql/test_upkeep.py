"""Whatever the queue stores, upkeep removes as fast as it can be added."""

from tests.sql.claiming.test_plans import reads_of


def sweep(q):
    """As a worker does when the sweeps fall due: again at once while there is more."""
    q.conn.execute("update drydock.maintenance set due_at = now()")
    for _ in range(100):
        if not q.call("maintain").more:
            return
    raise AssertionError("The sweeps never end.")


def rows_in(q, table):
    return q.value(f"select count(*) from drydock.{table}")


def test_idle_rate_buckets_all_go_in_one_round_however_busy_the_claims(q, session):
    q.call("declare_rate_limit", "quick", 1000)
    q.call("declare_rate_limit", "daily", 1, "1 day")
    q.ids(*[{"rate_key": f"{key}:{n}"} for n in range(200) for key in ("daily", "quick")])
    q.complete(q.claim(q.worker(), 400))
    q.conn.execute("update drydock.rate_bucket set counted_at = now() - interval '2 minutes'")
    q.configure(max_maintenance_batch=10)
    session().value("select pg_advisory_lock(drydock._lock_key('admission', ''))")
    assert reads_of(q, lambda: q.call("maintain"))["rate_bucket_pkey"] < 50
    sweep(q)
    assert q.rows("select left(gate, 7), count(*) from drydock.rate_bucket group by 1") == [("r:daily", 200)]


def test_nothing_is_left_of_what_has_ended(q):
    q.call("declare_concurrency_limit", "kept", 0)
    worker = q.worker()
    waiting, *throttled = q.ids(*[{"concurrency_key": f"kept:{n}"} for n in range(30)])
    assert q.claim(worker) == []
    q.table("cancel_jobs", throttled)
    q.call("stop_worker", worker)
    for n in range(30):
        worker = q.worker(queues=["other"])
        q.enqueue(queue="other", workflow_run=f"run {n}", stage="load")
        held = q.claim(worker)
        q.call("delete_workflow_stages", f"run {n}")
        q.complete(held)
        q.call("stop_worker", worker)
        q.call("close_shard", q.call("create_shard", "other", "2000-01-01", "2000-01-02"))
        q.call("declare_concurrency_limit", f"tenant:{n}", 1)
        q.call("declare_concurrency_limit", f"tenant:{n}", None)
    q.conn.execute("insert into drydock.nudge (groups) select '{gone}' from generate_series(1, 3500)")
    q.configure(
        max_maintenance_batch=4, worker_retention="1 microsecond", completed_retention="0", cancelled_retention="0"
    )
    sweep(q)
    left = {
        "worker": 0,
        "shard": 0,
        "nudge": 0,
        "finished_job": 0,
        "stopping_stage": 0,
        "limits": 1,
        "throttled_lane": 1,
    }
    assert {table: rows_in(q, table) for table in left} == left
    q.call("declare_concurrency_limit", "kept", 1)
    assert q.claim_ids(q.worker()) == [waiting]


def test_large_jobs_are_pruned_a_few_at_a_time_and_without_pause(q):
    q.conn.execute("alter table drydock.finished_job alter result set storage external")
    q.fill(16)
    for job in q.claim(q.worker()):
        q.value("select drydock.complete(%s, %s, to_json(repeat('x', 3000000)))", job.id, job.token)
    q.configure(completed_retention="0")
    first = q.call("maintain")
    assert (0 < first.pruned < 16, first.more) == (True, True)
    sweep(q)
    assert rows_in(q, "finished_job") == 0


def test_prune_and_rescue_say_which_jobs(q):
    worker, (done, dead, cancelled, lost) = q.worker(), q.fill(4)
    q.call("cancel_jobs", [cancelled])
    jobs = q.claim(worker)
    q.complete(jobs[:1])
    q.end("fail", jobs[1], "boom", False)
    q.conn.execute("update drydock.live_job set lease_expires_at = now()")
    assert q.table("rescue_jobs") == [(lost,)]
    assert q.table("prune_jobs", ["dead", "completed"], "0s", 1) == [(done,)]
    assert q.table("prune_jobs", ["dead", "completed", "dead"], "0s") == [(dead,)]
    assert q.statuses([cancelled, lost]) == ["cancelled", "ready"]


def test_a_row_that_cannot_go_stops_no_tidying(q):
    workers = [q.worker() for _ in range(5)]
    for worker in workers:
        q.call("stop_worker", worker)
    q.conn.execute("create table audit (worker uuid references drydock.worker)")
    q.conn.execute("insert into audit values (%s)", [workers[1]])
    q.configure(worker_retention="1 microsecond")
    sweep(q)
    assert q.rows("select id from drydock.worker") == [(workers[1],)]
