import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.sql.protocol import refused
from tests.support.waiting import wait_until, wait_until_blocked_by


def test_jobs_are_claimed_by_priority_then_age_across_queues_and_kinds(q):
    late, first, second, third, _, _ = q.ids(
        {"priority": 5}, {"priority": -1, "queue": "b"}, {"kind": "j"}, {}, {"kind": "unknown"}, {"queue": "other"}
    )
    worker = q.worker(queues=["default", "b"], kinds=["k", "j"])
    assert q.claim_ids(worker, 2) == [first, second]
    assert q.claim_ids(worker) == [third, late]
    assert q.call("claim", worker, 10).wait is None


def test_a_claim_records_who_made_it_and_completion_keeps_the_result(q):
    job_id = q.enqueue(payload={"a": 1})
    (job,) = q.claim(q.worker())
    assert job.fields == {
        "id": job_id,
        "kind": "k",
        "queue": "default",
        "payload": '{"a": 1}',
        "attempt": 1,
        "max_attempts": 10,
        "claim_number": 1,
        "extra": None,
    }
    assert q.end("complete", job, '{"ok": true}') == "applied"
    row = q.job(job_id)
    assert (row.status, row.result, row.claimed_function, row.claimed_version) == ("completed", {"ok": True}, "f", "v1")


def test_a_batch_is_answered_in_order_and_results_reach_their_own_jobs(q):
    q.fill(3)
    a, b, c = q.claim(q.worker())
    ids, tokens = [c.id, 999, b.id, a.id, c.id], [c.token, 1, b.token + 1, a.token, c.token]
    answers = q.value("select drydock.complete_many(%s, %s, %s::json[])", ids, tokens, list("12345"))
    assert answers == ["applied", "not_found", "superseded", "applied", "superseded"]
    assert [q.job(job.id).result for job in (a, b, c)] == [4, None, 1]


def test_every_write_under_an_old_token_is_refused(q):
    q.enqueue()
    worker = q.worker()
    (old,) = q.claim(worker)
    assert q.crash() == 1
    assert q.job(old.id).last_error.startswith("LEASE_HEARTBEAT_LOST")
    (new,) = q.claim(worker)
    assert q.end("complete", old) == q.end("touch", old) == q.call("complete", old.id, None) == "superseded"
    for outcome, *args in [("fail", "x"), ("defer", "1s"), ("suspend",), ("retry_later", "1s"), ("reschedule", "now")]:
        assert q.end(outcome, old, *args).outcome == "superseded"
    assert q.call("release", [old.id], [old.token]) == ["superseded"]
    assert q.call("heartbeat", worker, [old.id, new.id], [old.token, new.token]) == ("active", ["lost", "held"])
    assert q.complete([new, old]) == ["applied", "superseded"]


def test_failures_back_off_and_then_kill_the_job(q):
    job_id = q.enqueue(max_attempts=3, backoff="10 minutes")
    worker = q.worker()
    for minutes in (10, 20):
        assert q.end("fail", q.claim(worker)[0], "boom") == ("applied", "backoff")
        assert minutes * 59 < q.call("claim", worker, 1).wait <= minutes * 66
        q.call("retry_jobs", [job_id])
    assert q.end("fail", q.claim(worker)[0], "x" * 100_000).status == "dead"
    assert (q.job(job_id).failures, len(q.job(job_id).last_error)) == (3, 8000)
    assert q.rows("select attempt, outcome from drydock.attempts order by 1") == [(n, "failed") for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("outcome", "args", "status", "attempt"),
    [
        ("fail", ["e", False], "dead", 2),
        ("fail", ["e", True, "1 hour"], "backoff", 2),
        ("defer", ["1 hour", "busy"], "scheduled", 1),
        ("suspend", [], "suspended", 1),
        ("retry_later", ["1 hour"], "backoff", 2),
        ("reschedule", ["2999-01-01"], "scheduled", 0),
    ],
)
def test_what_each_outcome_does_to_the_attempt_count(q, outcome, args, status, attempt):
    job_id = q.enqueue()
    worker = q.worker()
    q.end("fail", q.claim(worker)[0], "first", delay="0")
    assert q.end(outcome, q.claim(worker)[0], *args) == ("applied", status)
    assert (q.job(job_id).attempt, q.claim(worker)) == (attempt, [])


def test_a_wake_is_not_lost_whether_it_comes_before_or_after_the_suspension(q):
    job_id = q.enqueue()
    worker = q.worker()
    (job,) = q.claim(worker)
    assert q.call("wake_job", job_id) == "requested"
    assert q.end("suspend", job).status == "ready"
    assert q.end("suspend", q.claim(worker)[0]).status == "suspended"
    assert [q.call("wake_job", target) for target in (job_id, job_id, 999)] == ["applied", "unchanged", "not_found"]
    assert q.claim_ids(worker) == [job_id]


def test_a_scheduled_job_is_claimed_once_due(q):
    job_id = q.enqueue(delay="200 milliseconds")
    worker = q.worker()
    assert wait_until(lambda: q.claim_ids(worker)) == [job_id]
    assert q.job(job_id).claimed_at >= q.job(job_id).run_at


def test_deploys_and_crashes_do_not_spend_attempts_but_crashes_are_bounded(q):
    job_id = q.enqueue(max_attempts=1)
    worker = q.worker()
    for started in (True, True, False):
        (job,) = q.claim(worker)
        q.call("release", [job.id], [job.token], started)
    assert (q.job(job_id).attempt, q.job(job_id).interruptions) == (0, 2)
    while q.claim(worker):
        q.crash()
    row = q.job(job_id)
    assert (row.status, row.crashes, row.failures) == ("dead", 5, 0)


def test_a_job_can_be_given_back_for_later(q):
    q.enqueue()
    (job,) = q.claim(q.worker())
    assert q.call("release", [job.id], [job.token], True, "1 hour") == ["applied"]
    assert (q.job(job.id).status, q.job(job.id).attempt) == ("scheduled", 0)


def test_neighbours_of_a_job_that_kills_its_process_finish(q):
    ids = q.fill(8)
    poison = ids[3]
    worker = q.worker()
    while jobs := q.claim(worker):
        assert len([job for job in jobs if (job.fields["extra"] or {}).get("alone")]) <= 1
        if poison in [job.id for job in jobs]:
            q.crash()
        else:
            q.complete(jobs)
    assert q.statuses(ids) == ["completed"] * 3 + ["dead"] + ["completed"] * 4


def test_no_heartbeat_extends_the_absolute_cap(q):
    job_id = q.enqueue()
    worker = q.worker()
    (job,) = q.claim(worker)
    q.configure(claim_cap="1 microsecond")
    q.call("heartbeat", worker, [job.id], [job.token])
    assert q.call("maintain").rescued == 1
    assert (q.job(job_id).status, q.job(job_id).last_error[:18]) == ("dead", "LEASE_ABSOLUTE_CAP")


def test_a_heartbeat_renews_only_what_it_names_and_passes_over_locked_jobs(q, session):
    q.fill(3)
    worker = q.worker()
    named, locked, unnamed = q.claim(worker)
    before = q.job(named.id).lease_expires_at
    handler = session()
    with handler.conn.transaction():
        handler.end("complete", locked)
        assert q.call("heartbeat", worker, [named.id, locked.id], [named.token] * 2).answers == ["held", "held"]
    assert q.job(named.id).lease_expires_at > before == q.job(unnamed.id).lease_expires_at
    q.end("touch", unnamed, "5 hours")
    assert q.job(unnamed.id).lease_expires_at > datetime.now(UTC) + timedelta(hours=4)


def test_a_renewal_holds_off_the_sweep_and_is_forgotten_with_its_claim(q):
    q.fill(2)
    worker = q.worker()
    renewed, lapsed = q.claim(worker)
    q.call("heartbeat", worker, [renewed.id] * 2, [renewed.token] * 2)
    q.conn.execute("update drydock.live_job set lease_expires_at = now()")
    assert (q.call("rescue"), q.job(renewed.id).status, q.job(lapsed.id).status) == (1, "running", "ready")
    q.end("complete", renewed)
    q.call("rescue")
    assert q.conn.execute("select from drydock.renewal").rowcount == 0


def test_a_claim_whose_reply_was_lost_is_given_back_even_if_still_under_way(q, session, background):
    held, lost = q.fill(2)
    worker = q.worker()
    q.claim(worker, 1)
    slow = session()
    with slow.conn.transaction():
        slow.claim(worker)
        released = background(session().call, "release_unheld", worker, [held])
        wait_until_blocked_by(q.conn, slow.conn)
    assert released.result() == 1
    assert (q.statuses([held, lost]), q.job(lost).attempt, q.job(lost).crashes) == (["running", "ready"], 0, 0)


def test_a_job_that_commits_behind_the_cursor_is_found_at_the_next_rescan(q):
    q.fill(2)
    worker = q.worker()
    cursor = json.loads(q.call("claim", worker, 1).next_cursor)
    urgent = q.enqueue(priority=-1)
    slow = q.call("claim", worker, 5, json.dumps({**cursor, "rescan_at": "2999-01-01"}))
    assert (len(slow.jobs), slow.wait > 0) == (1, True)
    due = q.call("claim", worker, 5, json.dumps({**cursor, "rescan_at": "2000-01-01"}))
    assert [job["id"] for job in due.jobs] == [urgent]


def test_a_claim_without_a_cursor_starts_at_the_very_front_and_knows_when_more_is_due(q):
    worker = q.worker()
    assert q.call("claim", worker, 5).wait is None
    ids = [q.enqueue(priority=priority) for priority in (2**31 - 1, 0, -(2**31))]
    q.enqueue(delay="1 hour")
    reply = q.call("claim", worker, 5)
    assert [job["id"] for job in reply.jobs] == ids[::-1]
    assert 3000 < reply.wait <= 3600


def test_a_claim_is_bounded_in_jobs_and_in_bytes(q):
    ids = q.ids(*[{"payload": "x" * 600}] * 5)
    worker = q.worker()
    with refused("jobs to claim", "54000"):
        q.claim(worker, 2001)
    q.configure(max_claim_bytes=1000)
    assert [q.claim_ids(worker) for _ in range(3)] == [ids[:2], ids[2:4], ids[4:]]


def test_history_is_bounded(q):
    q.configure(max_history=2)
    q.enqueue()
    worker = q.worker()
    for _ in range(5):
        q.end("defer", q.claim(worker)[0], "0")
    assert q.rows("select claim_number from drydock.attempts order by 1") == [(4,), (5,)]


@pytest.mark.parametrize(("long_crashes", "others_go_on"), [(2, True), (3, True), (4, False)])
def test_a_long_suspect_holds_up_only_the_likely_culprit_unless_it_is_near_death(q, long_crashes, others_go_on):
    worker, (long, culprit, *bystanders) = q.worker(), q.fill(4)
    crashes = "update drydock.live_job set crashes = case id when %s then %s when %s then 3 else 2 end"
    q.conn.execute(crashes, [long, long_crashes, culprit])
    held = q.claim(worker)
    assert ([job.id for job in held], q.claim(worker)) == ([long], [])
    q.conn.execute("update drydock.live_job set claimed_at = claimed_at - interval '1 minute'")
    for bystander in bystanders if others_go_on else ():
        (job,) = q.claim(worker)
        assert (job.id, q.claim(worker), q.complete([job])) == (bystander, [], ["applied"])
    assert q.claim(worker) == []
    q.complete(held)
    assert q.claim_ids(worker) == [culprit]
