from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from tests.sql.protocol import refused


def end(q, ending, jobs, **columns):
    return q.table("end_claims", ending, [job.id for job in jobs], [job.token for job in jobs], **columns)


def test_each_failure_of_a_batch_keeps_its_own_error_time_and_fate(q):
    q.ids(*[{"backoff": "1h"}] * 4)
    a, b, c, d = q.claim(q.worker())
    q.complete([b])
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    answers = end(
        q, "failed", [d, b, a, c, d], details=["d", "b", None, "c", "again"],
        run_ats=[tomorrow, None, None, None, None], retries=[True, True, None, False, False],
    )  # fmt: skip
    assert [row[:2] for row in answers] == [
        ("applied", "backoff"), ("superseded", None), ("applied", "backoff"), ("applied", "dead"), ("superseded", None),
    ]  # fmt: skip
    assert [row.retry_delay and round(row.retry_delay / timedelta(hours=1)) for row in answers] == [
        24,
        None,
        1,
        None,
        None,
    ]
    errors = ["No error was given.", None, "c", "d"]
    assert [q.job(job.id).last_error for job in (a, b, c, d)] == errors
    assert [row.detail for row in q.rows("select detail from drydock.attempts order by job_id")] == errors


def test_a_batch_with_a_bad_ending_or_time_changes_nothing(q):
    q.fill(2)
    jobs = q.claim(q.worker())
    with refused("cannot end as 'crashed'"):
        end(q, "crashed", jobs)
    with refused("out of range"):
        end(q, "deferred", jobs, run_ats=[datetime.now(UTC)])
    assert end(q, "failed", []) == []
    assert q.statuses([job.id for job in jobs]) == ["running"] * 2


def test_a_completion_that_is_not_applied_can_stop_the_commit_behind_it(q):
    q.fill(1)
    [job] = q.claim(q.worker())
    q.end("complete_or_raise", job)
    with pytest.raises(psycopg.Error) as caught:
        q.end("complete_or_raise", job)
    assert (caught.value.sqlstate, q.job(job.id).status) == ("DD003", "completed")
