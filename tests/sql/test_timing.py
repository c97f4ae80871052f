"""When a job runs again, and when it last changed."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.sql.protocol import refused


def wait_after_a_failure(q, worker):
    (job,) = q.claim(worker)
    wait = q.call("end_claims", "failed", [job.id], [job.token]).retry_delay.total_seconds()
    q.call("retry_jobs", [job.id])
    return wait


def test_backoff_doubles_with_failures_and_with_nothing_else(q):
    worker, _ = q.worker(), q.enqueue(max_attempts=100)
    for expected in (1, 2, 4):
        for outcome in ("retry_later", "defer") * 6:
            q.end(outcome, q.claim(worker)[0], "0s")
        q.claim(worker)
        q.crash()
        assert expected <= wait_after_a_failure(q, worker) <= expected * 1.1


@pytest.mark.parametrize("restart", ["reschedule", "retry"])
def test_backoff_starts_afresh_with_the_attempts(q, restart):
    worker, _ = q.worker(), q.enqueue()
    q.end("retry_later", q.claim(worker)[0], "0s")
    assert [int(wait_after_a_failure(q, worker)) for _ in range(3)] == [1, 2, 4]
    (job,) = q.claim(worker)
    if restart == "reschedule":
        q.end("reschedule", job, "2000-01-01")
    else:
        assert q.call("end_claims", "failed", [job.id], [job.token], retries=[False]).retry_delay is None
        q.call("retry_jobs", [job.id])
    assert [int(wait_after_a_failure(q, worker)) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("outcome", ["defer_until", "retry_at"])
def test_a_job_is_put_off_until_a_time(q, outcome):
    q.enqueue()
    (job,), then = q.claim(q.worker()), datetime.now(UTC) + timedelta(days=1)
    with refused("out of range"):
        q.end(outcome, job, run_at=None)
    assert q.end(outcome, job, run_at=then).outcome == "applied"
    assert q.job(job.id).run_at == then


def test_updated_at_moves_with_every_change_and_not_with_a_heartbeat(q):
    worker, job_id, held = q.worker(queues=["default", "b"]), q.enqueue(), []
    assert q.job(job_id).updated_at == q.job(job_id).enqueued_at
    for change in (
        lambda: q.call("move_jobs", "default", "b"),
        lambda: held.extend(q.claim(worker)),
        lambda: q.end("fail", held.pop(), "boom"),
        lambda: q.call("retry_jobs", [job_id]),
        lambda: q.call("cancel_jobs", [job_id]),
        lambda: q.call("retry_jobs", [job_id]),
        lambda: held.extend(q.claim(worker)),
        lambda: q.call("cancel_jobs", [job_id]),
        lambda: q.end("complete", held.pop()),
    ):
        before = q.job(job_id).updated_at
        q.call("heartbeat", worker, [job.id for job in held], [job.token for job in held])
        assert q.job(job_id).updated_at == before
        change()
        assert q.job(job_id).updated_at > before
