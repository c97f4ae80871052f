"""Groups and trees."""

G = {"group_key": "g"}


def test_a_group_runs_one_job_at_a_time_in_order_whatever_the_priorities(q):
    first, second, third, other = q.ids(G, {**G, "priority": -5}, G, {"group_key": "h"})
    assert q.statuses([first, second]) == ["ready", "throttled"]
    worker = q.worker()
    jobs = q.claim(worker)
    assert ([job.id for job in jobs], q.claim(worker)) == ([first, other], [])
    q.complete(jobs)
    (job,) = q.claim(worker)
    assert job.id == second
    q.end("fail", job, "e")
    assert q.claim(worker) == []
    q.call("retry_jobs", [second])
    q.end("fail", q.claim(worker)[0], "e", False)
    assert q.claim_ids(worker) == [third]


def test_a_job_enqueued_while_its_groups_last_job_completes_is_not_stranded(q, session):
    q.enqueue(**G)
    worker, producer = q.worker(), session()
    running = q.claim(worker)
    with producer.conn.transaction():
        late = producer.enqueue(**G)
        q.complete(running)
        assert q.claim(worker) == []
    assert q.claim_ids(worker) == [late]


def test_an_earlier_job_that_commits_late_waits_for_the_holder(q, session):
    worker, producer = q.worker(), session()
    with producer.conn.transaction():
        slow = producer.enqueue(**G)
        q.enqueue(**G)
        running = q.claim(worker)
    assert q.claim(worker) == []
    q.complete(running)
    assert q.claim_ids(worker) == [slow]


def test_a_head_that_is_locked_when_its_turn_comes_gets_it_later(q, session):
    _, second = q.ids(G, G)
    worker, operator = q.worker(), session()
    q.complete(q.claim(worker))
    with operator.conn.transaction(force_rollback=True):
        operator.call("cancel_jobs", [second])
        assert q.claim(worker) == []
    assert q.claim_ids(worker) == [second]


def test_cancelling_frees_a_group_only_once_the_handler_has_stopped(q):
    first, second, third = q.ids(G, G, G)
    worker = q.worker()
    (job,) = q.claim(worker)
    assert [row.outcome for row in q.table("cancel_jobs", [first, second])] == ["requested", "applied"]
    assert q.claim(worker) == []
    q.call("release", [job.id], [job.token], True)
    assert (q.job(first).status, q.claim_ids(worker)) == ("cancelled", [third])


def test_a_rescheduled_or_revived_job_goes_to_the_back_of_its_group(q):
    first, second, third = q.ids(G, G, G)
    worker = q.worker()
    q.end("reschedule", q.claim(worker)[0], "2000-01-01")
    q.end("fail", q.claim(worker)[0], "e", False)
    q.call("retry_jobs", [second])
    for expected in (third, first, second):
        (job,) = q.claim(worker)
        assert job.id == expected
        q.complete([job])


def test_moving_a_queue_in_batches_keeps_group_order(q):
    first, second, third = q.ids(G, G, G)
    old, new = q.worker(), q.worker(queues=["new"])
    running = q.claim(old)
    assert q.call("move_jobs", "default", "new", max_jobs=1) == (1, second)
    assert q.claim(new) == []
    q.complete(running)
    assert (q.claim(old), q.claim_ids(new)) == ([], [second])
    assert q.call("move_jobs", "default", "new", after_id=second) == (1, third)
    assert (q.claim(new), q.job(first).queue) == ([], "default")


def test_a_parent_runs_last_with_results_that_outlive_its_children_and_its_own_death(q):
    parent, good, bad = q.ids({}, {"parent": 0}, {"parent": 0})
    worker = q.worker()
    a, b = q.claim(worker)
    q.end("complete", a, "1")
    assert (q.claim(worker), q.job(parent).status) == ([], "suspended")
    q.end("fail", b, "boom", False)
    (finalizer,) = q.claim(worker)
    assert finalizer.fields["extra"] == {"children": 2}
    assert (q.call("prune", "completed", "0"), q.call("prune", "dead", "0")) == (1, 1)
    q.end("fail", finalizer, "e", False)
    assert q.table("child_results", parent) == [(good, "k", "completed", 1, None), (bad, "k", "dead", None, "boom")]
    q.call("prune", "dead", "0")
    assert q.table("child_results", parent) == []


def test_the_last_two_children_may_finish_in_overlapping_transactions(q, session):
    parent, _, _ = q.ids({}, {"parent": 0}, {"parent": 0})
    worker, other = q.worker(), session()
    a, b = q.claim(worker)
    with other.conn.transaction():
        other.complete([a])
        q.complete([b])
        assert q.claim(worker) == []
    assert q.claim_ids(worker) == [parent]


def test_a_subtree_is_cancelled_and_retried_together(q):
    ids = root, branch, done, leaf = q.ids({}, {"parent": 0}, {"parent": 1}, {"parent": 1})
    worker = q.worker()
    q.complete(q.claim(worker, 1))
    q.call("cancel_jobs", [root])
    assert q.statuses(ids) == ["cancelled", "cancelled", "completed", "cancelled"]
    q.call("retry_jobs", [root])
    for expected in (leaf, branch, root):
        (job,) = q.claim(worker)
        assert job.id == expected
        q.complete([job])
    assert [(row.child_id, row.status) for row in q.table("child_results", branch)] == [
        (done, "completed"),
        (leaf, "completed"),
    ]


def test_a_parent_waits_again_for_a_child_that_is_retried_and_may_share_its_group(q):
    parent, child = q.ids(G, {**G, "parent": 0})
    worker = q.worker()
    q.end("fail", q.claim(worker)[0], "e", False)
    q.call("settle")
    assert q.job(parent).status == "ready"
    q.call("retry_jobs", [child])
    (job,) = q.claim(worker) or q.claim(worker)
    assert job.id == child
    q.complete([job])
    assert q.claim_ids(worker) == [parent]


def test_a_replacement_joins_the_back_of_its_group(q):
    twin, earlier = q.enqueue(dedup_key="d"), q.enqueue(group_key="g")
    assert q.enqueue(dedup_key="d", on_duplicate="replace", group_key="g") == twin
    assert q.claim_ids(q.worker()) == [earlier]


def test_a_claim_that_sends_a_parent_back_to_wait_asks_for_another(q):
    parent, child = q.ids({"group_key": "g"}, {"kind": "other", "parent": 0})
    q.table("cancel_jobs", [child])
    q.call("settle")
    behind = q.enqueue(group_key="g")
    q.table("retry_jobs", [child])
    worker = q.worker()
    assert (q.call("claim", worker, 10).wait, q.statuses([parent])) == (0, ["suspended"])
    assert q.claim_ids(worker) == [behind]
