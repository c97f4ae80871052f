"""A workflow stage never runs beside the job that it replaced."""

import pytest

STAGE = {"workflow_run": "import", "stage": "load"}

BETWEEN = {
    "nothing": lambda q: None,
    "cancel": lambda q: q.call("cancel_workflow", "import"),
    "delete": lambda q: q.call("delete_workflow_stages", "import"),
    "another enqueue": lambda q: q.enqueue(**STAGE),
    "enqueue and delete": lambda q: (
        q.enqueue(**STAGE),
        q.call("delete_workflow_stages", "import"),
        q.call("maintain"),
    ),
}
ENDINGS = {
    "complete": lambda q, job: q.end("complete", job),
    "fail": lambda q, job: q.end("fail", job, "boom"),
    "release": lambda q, job: q.call("release", [job.id], [job.token], True),
    "crash": lambda q, job: q.crash(),
}


@pytest.mark.parametrize(
    ("between", "ending"), [*((each, "release") for each in BETWEEN), *(("nothing", each) for each in ENDINGS)][1:]
)
def test_the_new_job_waits_until_the_old_claim_has_ended(q, between, ending):
    worker = q.worker(queues=["default", "other"])
    q.enqueue(**STAGE)
    (old,) = q.claim(worker)
    BETWEEN[between](q)
    new = q.enqueue(queue="other", **STAGE)
    unrelated = q.enqueue(workflow_run="import", stage="extract")
    assert (q.claim_ids(worker), q.claim_ids(worker)) == ([unrelated], [])
    assert q.job(new).status == "throttled"
    ENDINGS[ending](q, old)
    assert new in q.claim_ids(worker)


def test_it_still_waits_after_it_was_cancelled_and_retried(q):
    worker = q.worker()
    q.enqueue(**STAGE)
    old = q.claim(worker)
    new = q.enqueue(**STAGE)
    q.call("cancel_jobs", [new])
    q.call("retry_jobs", [new])
    assert q.claim(worker) == []
    q.complete(old)
    assert q.claim_ids(worker) == [new]


def test_an_ending_that_commits_after_the_new_job_was_parked_frees_it(q, session):
    worker, handler = q.worker(), session()
    q.enqueue(**STAGE)
    old = q.claim(worker)
    new = q.enqueue(**STAGE)
    with handler.conn.transaction():
        handler.complete(old)
        assert q.claim(worker) == []
    assert q.claim_ids(worker) == [new]


def test_the_replaced_job_cannot_be_retried_beside_its_successor(q):
    worker = q.worker()
    q.enqueue(**STAGE)
    (old,) = q.claim(worker)
    new = q.enqueue(**STAGE)
    ENDINGS["release"](q, old)
    assert q.call("retry_jobs", [old.id]).outcome == "unchanged"
    assert q.claim_ids(worker) == [new]
