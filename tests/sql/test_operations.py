from tests.sql.protocol import refused
from tests.support.waiting import wait_until_blocked_by


def test_listing_filters_and_pages_across_live_and_finished_jobs(q):
    both, _, also, last = q.ids({"tags": ["a", "b"]}, {"tags": ["a"]}, {"tags": ["b", "c", "a"]}, {"queue": "x"})
    q.complete(q.claim(q.worker(), 1))

    def listed(**filters):
        return [row.job["id"] for row in q.table("list_jobs", **filters)]

    assert listed(tags=["b", "a"]) == [both, also]
    assert listed(tags=["b", "a"], after_id=both) == [also]
    assert listed(statuses=["completed"]) == listed(max_jobs=1) == [both]
    assert listed(queue="x", statuses=["ready", "dead"]) == listed(ids=[last, 99]) == [last]
    with refused("'done' is not a job status"):
        listed(statuses=["done"])
    with refused("page size", "54000"):
        listed(max_jobs=1001)


def test_a_stale_or_missing_target_is_a_result_and_the_rest_of_the_batch_applies(q):
    done, moved, fresh = q.fill(3)
    seen = [q.job(job_id).revision for job_id in (fresh, moved, fresh)]
    worker = q.worker()
    q.complete(q.claim(worker, 1))
    q.end("defer", q.claim(worker, 1)[0], "1 hour")
    results = q.table("cancel_jobs", [fresh, moved, fresh, done, 99], [*seen, None, None], "obsolete")
    assert [row.outcome for row in results] == ["applied", "stale", "stale", "unchanged", "not_found"]
    assert (q.job(fresh).status, q.job(fresh).reason) == ("cancelled", "obsolete")
    retried = q.call("retry_jobs", [fresh], [results[0].revision])
    assert (retried.outcome, retried.status, retried.revision > results[0].revision) == ("applied", "ready", True)


def test_cancelling_a_running_job_tells_its_worker_and_outlasts_a_crash(q, session):
    job_id = q.enqueue()
    worker, listener = q.worker(), session().conn
    (job,) = q.claim(worker)
    listener.execute("listen drydock")
    q.call("cancel_jobs", [job_id])
    assert next(listener.notifies(timeout=30)).payload == f"c:{worker}"
    assert q.call("heartbeat", worker, [job.id], [job.token]).answers == ["cancel"]
    q.crash()
    assert q.job(job_id).status == "cancelled"


def test_a_batch_that_waits_for_one_job_holds_none_of_the_others(q, session, background):
    ids = q.fill(2)
    first, second = q.claim(q.worker())
    acker = session()
    with acker.conn.transaction():
        acker.complete([second])
        cancelling = background(session().table, "cancel_jobs", ids)
        wait_until_blocked_by(q.conn, acker.conn)
        assert acker.complete([first]) == ["applied"]
    assert [row.outcome for row in cancelling.result()] == ["unchanged", "unchanged"]


def test_dead_jobs_are_retried_by_filter_in_bounded_batches(q):
    ids = q.fill(4)
    for job, error in zip(q.claim(q.worker()), ["100% down", "bug", "100% down", "100% down"], strict=True):
        q.end("fail", job, error, False)
    assert q.table("retry_dead_jobs", error_contains="0% d", max_jobs=2) == [(ids[0], "applied"), (ids[2], "applied")]
    assert q.table("retry_dead_jobs", queue="other") == q.table("retry_dead_jobs", died_before="2000-01-01") == []
    assert (q.statuses(ids), q.job(ids[0]).attempt) == (["ready", "dead", "ready", "dead"], 0)


def test_maintenance_prunes_by_retention_in_batches_and_keeps_dead_jobs(q):
    dead, kept, *_ = q.ids({}, {"retention": "1 year"}, {"retention": "0"}, {}, {})
    worker = q.worker()
    q.end("fail", q.claim(worker, 1)[0], "e", False)
    q.complete(q.claim(worker))
    assert q.call("prune_expired") == 1
    q.configure(completed_retention="0", max_maintenance_batch=1, worker_retention="1 microsecond")
    q.call("stop_worker", worker)
    assert [q.call("maintain")[1:] for _ in range(3)] == [(1, True), (1, True), (0, False)]
    assert q.rows("select id from drydock.jobs order by id") == [(dead,), (kept,)]
    assert q.call("heartbeat", worker).state == "unknown"
    with refused("batch size", "54000"):
        q.call("rescue", 2)
    with refused("cannot be pruned"):
        q.call("prune", "ready", "0")


def test_counts_agree_with_the_jobs_view(q):
    q.ids({}, {}, {}, {}, {"kind": "j"}, {"delay": "1 day"}, {"parent": 5})
    done, dead, failed, _ = q.claim(q.worker(), 4)
    q.complete([done])
    q.end("fail", dead, "e", False)
    q.end("fail", failed, "e", delay="1 hour")
    q.call("set_queue_paused", "empty", True)
    assert [row[:-1] for row in q.table("queue_counts")] == [
        ("default", False, 2, 0, 1, 1, 0, 1, 1, 1),
        ("empty", True, 0, 0, 0, 0, 0, 0, 0, 0),
    ]
    assert [row[1:] for row in q.table("waiting_kinds")] == [
        ("j", "ready", 1),
        ("k", "backoff", 1),
        ("k", "ready", 1),
        ("k", "suspended", 1),
    ]
