"""No runbook leaves a job without a worker unless it is told to."""

import pytest

from drydock import engine
from drydock.db.errors import DrydockError
from drydock.engine.journal.reading import History
from tests.support.runs import SqlWorker, Watcher, enqueue, is_enabled, retired_versions, set_enabled
from tests.support.waiting import scalar

UPDATE = {"function": "emails", "version": "v2", "deploy": "true"}


@pytest.fixture
def old(conn, jobs):
    """v1 runs `send` and `digest`, and a digest is due next week."""
    jobs.add("digest", delay="7 days")
    return SqlWorker(conn, kinds=("send", "digest"))


def stop(conn, worker):
    conn.execute("select drydock.stop_worker(%s)", [worker.id])


def starting(conn, **options):
    return Watcher(during={"confirm": lambda: SqlWorker(conn, **{"version": "v2"} | options)})


def refusal(dsn, conn, runbook, params):
    with pytest.raises(DrydockError) as caught:
        engine.run(runbook, params, operator=Watcher(), dsn=dsn)
    assert History(conn).runs() == []
    return str(caught.value)


@pytest.mark.parametrize("runbook", ["update-workers", "rolling-update", "canary"])
def test_given_kinds_let_preflight_refuse_with_counts(dsn, conn, old, runbook):
    enqueue(conn, "digest"), enqueue(conn, "digest"), enqueue(conn, "send")
    words = refusal(dsn, conn, runbook, UPDATE | {"kinds": "send"})
    assert "3 jobs can be run by the old code, but not by v2" in words
    assert "digest in queue default: 2 ready\n  digest in queue default: 1 scheduled" in words


def test_a_label_that_has_registered_before_is_refused_unless_it_has_gained_the_kind(dsn, conn, old):
    stop(conn, SqlWorker(conn, version="v2"))
    assert "digest in queue default: 1 scheduled" in refusal(dsn, conn, "update-workers", UPDATE)
    assert not engine.preview("update-workers", UPDATE | {"kinds": "send,digest"}, dsn=dsn).warnings


def test_unknown_kinds_are_caught_once_the_new_worker_registers_and_abort_brings_the_old_back(dsn, conn, old):
    outcome = engine.run("update-workers", UPDATE, operator=starting(conn), dsn=dsn)
    assert (outcome.status, outcome.failure.step_id) == ("stopped", "confirm-kinds")
    assert outcome.failure.details == ("digest in queue default: 1 scheduled",)
    assert engine.abort(operator=Watcher(), dsn=dsn).ok
    enqueue(conn, "digest")
    assert SqlWorker(conn, kinds=("digest",)).claim()


def test_a_queue_that_the_new_workers_lack_is_waited_for(dsn, conn):
    SqlWorker(conn), SqlWorker(conn, queue="bulk")
    enqueue(conn, queue="bulk")
    outcome = engine.run("update-workers", UPDATE | {"confirm_timeout": "50ms"}, operator=starting(conn), dsn=dsn)
    assert outcome.failure.details == ("send in queue bulk: 1 ready",)
    SqlWorker(conn, version="v2", queue="bulk")
    assert engine.resume(operator=Watcher(), dsn=dsn).ok


def test_abandoned_kinds_do_not_hold_the_rollout_up(dsn, conn, old):
    params = UPDATE | {"kinds": "send", "abandon": "digest"}
    assert engine.run("update-workers", params, operator=starting(conn), dsn=dsn).ok


def test_another_function_covers_the_jobs_and_is_named_as_a_neighbour(dsn, conn, old):
    SqlWorker(conn, "reports", kinds=("digest",)), SqlWorker(conn, "billing", queue="invoices")
    (warning,) = engine.preview("update-workers", UPDATE | {"kinds": "send"}, dsn=dsn).warnings
    assert warning.splitlines()[1:] == ["  reports also serves queue default"]


def test_jobs_that_nobody_can_run_today_are_named_but_refuse_nothing(dsn, conn, old):
    enqueue(conn, "typo")
    (warning,) = engine.preview("update-workers", UPDATE, dsn=dsn).warnings
    assert "typo in queue default: 1 ready" in warning


def test_a_rollback_only_warns_of_jobs_that_need_the_bad_version_and_may_keep_a_live_label(dsn, conn, old):
    SqlWorker(conn, version="v0")
    params = UPDATE | {"version": "v0"}
    assert "digest in queue default" in engine.preview("rollback", params, dsn=dsn).warnings[0]
    assert engine.run("rollback", params, operator=starting(conn, version="v0"), dsn=dsn).ok
    assert retired_versions(conn) == ["v1"]


@pytest.mark.parametrize(("version", "words"), [("v11", "never run version v11. Did you mean v1?"), ("v1", "already")])
def test_a_rollback_needs_an_earlier_version(dsn, conn, old, version, words):
    assert words in refusal(dsn, conn, "rollback", UPDATE | {"version": version})


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("select drydock.stop_worker(id) from drydock.workers", "1 ready; no live worker runs it"),
        ("select drydock.set_function_enabled('emails', false)", "1 ready; emails is disabled"),
        ("select drydock.set_queue_paused('default', true)", "1 ready; the queue is paused"),
        (
            "select drydock.enqueue('send', '{}', run_at => now() + interval '49h')",
            "1 scheduled; the last is due in 2d",
        ),
    ],
)
def test_a_function_whose_jobs_cannot_drain_is_not_retired(dsn, conn, statement, reason):
    SqlWorker(conn)
    enqueue(conn)
    conn.execute(statement)
    words = refusal(dsn, conn, "retire-function", {"function": "emails"})
    assert "This cannot drain" in words
    assert f"send in queue default: {reason}" in words


def test_workers_that_stop_during_the_wait_end_it_at_once(dsn, conn):
    worker = SqlWorker(conn)
    enqueue(conn)
    watcher = Watcher(during={"backlog": lambda: stop(conn, worker)})
    outcome = engine.run("retire-function", {"function": "emails"}, operator=watcher, dsn=dsn)
    assert (outcome.failure.message, is_enabled(conn)) == ("This cannot drain: 1 job unfinished.", True)


def test_a_retired_function_can_be_brought_back_by_a_rollback(dsn, conn, old):
    params = {"function": "emails", "abandon": "digest"}
    assert engine.run("retire-function", params, operator=Watcher(), dsn=dsn).ok
    assert engine.run("rollback", UPDATE | {"version": "v1"}, operator=Watcher(), dsn=dsn).ok
    assert (retired_versions(conn), is_enabled(conn)) == ([], False)


@pytest.mark.parametrize(
    ("runbook", "params"),
    [
        ("rolling-update", UPDATE),
        ("rollback", UPDATE | {"version": "v0"}),
        ("restart-workers", {"function": "emails", "command": "true"}),
        ("retire-function", {"function": "emails"}),
        ("maintenance-window", {"queue": "default", "command": "true"}),
        ("move-queue", {"queue": "default", "to": "later", "park": "true"}),
        ("recover-stuck-jobs", {"running_for": "1h"}),
        ("replay-dead-jobs", {"queue": "default"}),
    ],
)
def test_a_function_found_disabled_ends_disabled_by_the_same_person(dsn, conn, runbook, params):
    SqlWorker(conn, version="v0"), SqlWorker(conn)
    set_enabled(conn, False)
    outcome = engine.run(runbook, params, operator=Watcher(), dsn=dsn)
    assert outcome.ok, outcome
    assert (is_enabled(conn), scalar(conn, "select changed_by from drydock.worker_functions")) == (False, "on-call")


def test_a_function_is_not_retired_in_favour_of_one_that_is_fenced_too(dsn, conn):
    def fence_the_other():
        conn.execute("select drydock.set_function_enabled('other', false)")

    SqlWorker(conn)
    SqlWorker(conn, function="other")
    enqueue(conn)
    watcher = Watcher(before={"fence": fence_the_other})
    outcome = engine.run("retire-function", {"function": "emails"}, operator=watcher, dsn=dsn)
    assert (outcome.status, outcome.failure.step_id) == ("aborted", "recheck")
