from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.conninfo import make_conninfo

from drydock import engine
from drydock.checks.verify import verify
from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError, SubjectHeldError
from drydock.engine.journal.reading import History
from drydock.engine.journal.session import Session
from drydock.engine.steps import events
from tests.support.runs import (
    SqlWorker,
    Watcher,
    enqueue,
    is_enabled,
    replacement_when,
    retired_versions,
    set_enabled,
    write_runbook,
)
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by


def test_a_rollout_ends_enabled_with_the_old_version_barred(rollout, conn):
    enqueue(conn)
    outcome = rollout.run()
    assert (outcome.status, rollout.deploys, is_enabled(conn)) == ("succeeded", 1, True)
    assert rollout.old_worker.claim() == []
    assert SqlWorker(conn, version="v1").claim() == []
    assert len(SqlWorker(conn, version="v2").claim()) == 1
    changes = [(e.step_id, e.data["before"], e.data["after"]) for e in History(conn).events(1) if e.kind == "changed"]
    assert changes == [("fence", True, False), ("retire", False, True), ("restore", False, True)]


def test_a_function_found_disabled_ends_disabled_with_its_owner_and_reason(rollout, conn):
    set_enabled(conn, False)
    outcome = rollout.run(deploy="true")
    assert outcome.status == "succeeded"
    assert "function emails is disabled (as it was found)" in outcome.state
    assert conn.execute("select enabled, changed_by, reason from drydock.worker_functions").fetchall() == [
        (False, "on-call", "incident")
    ]


def test_several_functions_each_get_their_own_value_back(dsn, conn, tmp_path):
    SqlWorker(conn, "emails")
    SqlWorker(conn, "reports")
    set_enabled(conn, False, "reports")
    params = {"function": "emails, reports", "version": "v2", "deploy": f"touch {tmp_path}/shipped"}
    with replacement_when(dsn, tmp_path / "shipped"):
        assert engine.run("update-workers", params, operator=Watcher(), dsn=dsn).ok
    assert (is_enabled(conn, "emails"), is_enabled(conn, "reports")) == (True, False)


def test_the_fence_waits_for_an_open_claim_and_the_drain_then_sees_its_job(rollout, dsn, conn):
    enqueue(conn)
    watcher = Watcher()
    with connect(dsn) as claiming, ThreadPoolExecutor() as pool:
        worker = SqlWorker(claiming)
        with claiming.transaction():
            (claim,) = worker.claim()
            running = pool.submit(rollout.run, watcher)
            wait_until_blocked_by(conn, claiming)
            assert is_enabled(conn)
        progress = wait_until(lambda: [e for e in watcher.seen if isinstance(e, events.StepProgress)])
        assert (progress[0].step_id, progress[0].check.remaining, rollout.deploys) == ("drain", 1, 0)
        worker.complete(claim)
        assert running.result().ok


def test_a_drain_that_times_out_names_only_the_hung_job_and_keeps_the_fence(rollout, conn):
    hung = enqueue(conn)
    (claim,) = rollout.old_worker.claim()
    enqueue(conn)
    conn.execute("select drydock.enqueue(kind => 'send', payload => '{}', run_at => now() + interval '1 day')")
    outcome = rollout.run(drain_timeout="50ms")
    assert (outcome.status, outcome.failure.step_id, is_enabled(conn), rollout.deploys) == (
        "stopped",
        "drain",
        False,
        0,
    )
    (blocker,) = [line for line in outcome.failure.details if line.startswith("job ")]
    assert blocker.startswith(f"job {hung} (send)")
    assert rollout.old_worker.name in blocker
    rollout.old_worker.complete(claim)
    assert rollout.resume().ok
    assert is_enabled(conn)


def test_the_drain_takes_back_the_job_of_a_dead_worker(rollout, conn):
    job = enqueue(conn)
    assert SqlWorker(conn, lease="200ms").claim()
    assert rollout.run().ok
    assert scalar(conn, "select last_error from drydock.jobs where id = %s", job).startswith("LEASE_HEARTBEAT_LOST")


def test_confirm_is_not_satisfied_by_a_worker_that_went_silent(rollout, conn):
    def register_and_die():
        SqlWorker(conn, version="v2")
        conn.execute("update drydock.worker set heartbeat_at = heartbeat_at - interval '5s'")

    outcome = rollout.run(Watcher(before={"retire": register_and_die}), deploy="true", confirm_timeout="50ms")
    assert outcome.failure.step_id == "confirm"
    aborted = rollout.abort()
    assert (retired_versions(conn), is_enabled(conn)) == ([], True)
    assert [line.split(":")[0] for line in aborted.not_undone] == ["deprecate", "deploy"]


def test_rolling_back_admits_the_retired_label_again(rollout, dsn, conn, tmp_path):
    assert rollout.run().ok
    with replacement_when(dsn, tmp_path / "back", version="v1"):
        assert rollout.run(version="v1", deploy=f"touch {tmp_path}/back").ok
    assert retired_versions(conn) == ["v2"]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"function": "emials"}, "Did you mean emails?"),
        ({"version": "v1"}, "already running version v1"),
        ({"version": "v 2"}, "No worker can report"),
        ({"drain_timeout": "10"}, "not a duration"),
        ({"funtion": "emails"}, "Did you mean function?"),
        ({"deploy": " "}, "The command is empty"),
    ],
)
def test_preflight_refuses_before_touching_anything(rollout, conn, params, words):
    revision = scalar(conn, "select revision from drydock.worker_functions")
    with pytest.raises(InvalidInputError) as caught:
        rollout.run(**params)
    assert words in str(caught.value)
    assert (History(conn).runs(), scalar(conn, "select revision from drydock.worker_functions")) == ([], revision)


def test_a_dry_run_reads_live_state_and_writes_nothing(rollout, dsn, conn):
    enqueue(conn)
    rollout.old_worker.claim()
    now = {step.id: step.now for step in engine.preview("update-workers", rollout.params, dsn=dsn).steps}
    assert (now["deprecate"], now["drain"], now["retire"]) == ("1 worker of v1", "1 job running", "would retire v1")
    assert (History(conn).runs(), is_enabled(conn), rollout.deploys) == ([], True, 0)


def test_a_stopped_run_keeps_its_subject(rollout, monkeypatch):
    monkeypatch.setenv("DRYDOCK_ACTOR", "first-operator")
    assert not rollout.run(deploy="false").ok
    with pytest.raises(SubjectHeldError, match=r"held by run 1 .* first-operator at 2"):
        rollout.run()


def test_of_two_runs_that_pass_preflight_together_one_starts(rollout, conn):
    class Overtaken(Watcher):
        def consent(self, preview):
            return not rollout.run(deploy="false").ok

    with pytest.raises(SubjectHeldError):
        rollout.run(Overtaken())
    assert len(History(conn).runs()) == 1


@pytest.mark.parametrize(
    "statement",
    ["select drydock.set_function_enabled('emails', false)", "update drydock.worker_functions set enabled = false"],
)
@pytest.mark.parametrize(("answer", "ends_enabled"), [("keep", False), ("overwrite", True)])
def test_a_manual_disable_during_the_run_stops_the_restore_and_asks(rollout, conn, statement, answer, ends_enabled):
    outcome = rollout.run(Watcher(before={"deploy": lambda: conn.execute(statement)}))
    assert (outcome.failure.step_id, is_enabled(conn)) == ("restore", False)
    assert not rollout.resume().ok
    assert not is_enabled(conn)
    assert rollout.resume(changed=answer).ok
    assert (is_enabled(conn), rollout.deploys) == (ends_enabled, 1)


def test_a_disable_between_record_and_fence_is_not_mistaken_for_the_fence(rollout, conn):
    outcome = rollout.run(Watcher(before={"fence": lambda: set_enabled(conn, False)}))
    assert outcome.failure.step_id == "restore"
    assert "by on-call" in outcome.failure.message


def test_abort_leaves_someone_elses_value_and_says_so(rollout, conn):
    rollout.run(Watcher(before={"deploy": lambda: set_enabled(conn, False)}))
    outcome = rollout.abort()
    assert (outcome.status, is_enabled(conn), retired_versions(conn)) == ("aborted", False, [])
    assert "disabled (set by on-call" in outcome.state[0]


def test_a_fence_that_was_lifted_stops_the_deploy_and_is_put_up_again_only_when_asked(rollout, conn):
    outcome = rollout.run(Watcher(before={"deploy": lambda: set_enabled(conn, True)}))
    assert (outcome.failure.step_id, rollout.deploys) == ("deploy", 0)
    slipped_in = SqlWorker(conn)
    assert not rollout.resume().ok
    assert not rollout.resume(changed="keep").ok
    assert (is_enabled(conn), rollout.deploys) == (True, 0)
    assert rollout.resume(changed="overwrite").ok
    assert (slipped_in.heartbeat(), rollout.deploys, is_enabled(conn)) == ("deprecated", 1, True)


def test_a_job_claimed_while_the_fence_was_briefly_down_stops_the_deploy(rollout, conn):
    def slip_through():
        enqueue(conn)
        set_enabled(conn, True)
        assert SqlWorker(conn).claim()
        set_enabled(conn, False)

    outcome = rollout.run(Watcher(before={"deploy": slip_through}))
    assert ("1 job still running" in outcome.failure.message, rollout.deploys) == (True, 0)


def test_a_function_can_be_fenced_and_restored_twice(run, conn, tmp_path):
    SqlWorker(conn)
    look = "sql: insert into seen select enabled from drydock.worker_functions"
    fenced = f"steps: [record: emails, set_enabled: {{function: emails, value: false}}, {look}, restore: record]"
    write_runbook(tmp_path, fenced, name="part")
    conn.execute("create table seen (enabled boolean)")
    body = f"""
        steps:
          - {{id: one, include: part.yaml}}
          - {{id: two, include: part.yaml}}
          - {{id: between, {look}}}
          - record: emails
          - set_enabled: {{function: emails, value: false}}
          - {{id: nested, include: part.yaml}}
          - {{id: still, {look}}}
          - restore: record
    """
    assert run(body).ok
    assert (scalar(conn, "select array_agg(enabled) from seen"), is_enabled(conn)) == (
        [False, False, True, False, False],
        True,
    )


def test_an_operator_role_can_run_abort_and_verify_under_strict_isolation(rollout, dsn, conn):
    role = f"{conn.info.dbname}_operator"
    conn.execute(f"create role {role}")
    conn.execute("select drydock.grant_access(%s, 'operator')", [role])
    rollout.dsn = make_conninfo(dsn, options=f"-c role={role} -c default_transaction_isolation=serializable")
    assert not rollout.run(deploy="false").ok
    assert rollout.abort().ok
    assert rollout.run().ok
    with Session(rollout.dsn) as session:
        assert [finding for finding in verify(session) if finding.fails] == []


def test_a_lifted_fence_stops_a_step_whatever_its_policy_and_says_how_to_go_on(run, dsn, conn):
    SqlWorker(conn)
    body = """
        steps:
          - record: emails
          - set_enabled: {function: emails, value: false}
          - {id: work, sql: create table worked (), on_failure: warn, if_wrong: Jobs wait behind the fence.}
          - restore: record
    """
    failure = run(body, Watcher(before={"work": lambda: set_enabled(conn, True)})).failure
    assert (failure.step_id, failure.guidance, list(failure.choices)) == ("work", "", ["--changed overwrite"])
    assert engine.resume(operator=Watcher(changed="overwrite"), dsn=dsn).ok
    assert scalar(conn, "select to_regclass('worked')")
