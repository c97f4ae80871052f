"""An open run can always be undone, and its undos run on what the step ran on."""

import pytest

from drydock import engine
from drydock.checks.verify import verify
from drydock.db.errors import SubjectHeldError
from drydock.engine.journal import writing as journal
from drydock.engine.journal.session import Session
from tests.support.runs import SqlWorker, Watcher, enqueue, is_enabled, set_enabled, write_runbook
from tests.support.waiting import scalar, wait_until

UNDONE_AFTER_THE_RESTORE = """
    steps:
      - record: emails
      - set_enabled: {function: emails, value: false}
      - drain: {function: emails, timeout: 50ms}
      - id: change
        sql: {run: select 1, undo: create table seen as select enabled from drydock.worker_functions}
      - restore: record
      - assert: select false
"""


def test_a_run_whose_function_was_deleted_can_be_aborted(rollout, dsn, conn):
    def delete():
        conn.execute("delete from drydock.worker_functions")

    outcome = rollout.run(Watcher(before={"deploy": delete}))
    assert "function emails no longer exists" in outcome.state
    with Session(dsn) as session:
        assert [finding.check for finding in verify(session)] == ["abandoned-run"]
    assert rollout.abort().ok
    assert scalar(conn, "select count(*) from drydock.worker_functions") == 0


def test_the_other_values_are_restored_when_one_function_was_deleted(rollout, conn):
    def delete():
        conn.execute("delete from drydock.worker_functions where function_name = 'reports'")

    SqlWorker(conn, "reports")
    assert not rollout.run(Watcher(before={"restore": delete}), function="emails,reports").ok
    assert rollout.abort().ok
    assert is_enabled(conn)
    assert not scalar(conn, "select bool_or(retired) from drydock.function_versions where function_name = 'emails'")


def test_an_abort_names_the_workers_of_another_version_that_it_leaves(rollout, dsn, conn, cli):
    assert rollout.run(version="v3", confirm_timeout="50ms").failure.step_id == "confirm"
    SqlWorker(conn, version="v2")
    said = cli("abort", "--yes", "--dsn", dsn).stdout
    assert "function emails has live workers of v2, taking jobs (the run found v1)" in said
    assert "then type: drydock run restart-workers -p function=emails\n" in said
    assert "With each command, give again: --dsn" in said


@pytest.mark.parametrize(("version", "remarks"), [("v1", 0), ("v2", 1)])
def test_an_abort_does_not_say_that_a_disabled_function_takes_jobs(rollout, conn, version, remarks):
    set_enabled(conn, False)
    assert not rollout.run(deploy="false").ok
    SqlWorker(conn, version=version), SqlWorker(conn, "reports", "v9")
    said = [line for line in rollout.abort().state if "live workers" in line]
    assert len(said) == remarks and all("v2, which will take jobs once it is enabled" in line for line in said)


def test_an_undo_after_the_restore_runs_behind_the_fence_and_the_drain(run, dsn, conn):
    worker = SqlWorker(conn)
    assert not run(UNDONE_AFTER_THE_RESTORE).ok
    enqueue(conn)
    (claim,) = worker.claim()
    assert "1 job still running" in engine.abort(operator=Watcher(), dsn=dsn).failure.message
    worker.complete(claim)
    assert engine.abort(operator=Watcher(), dsn=dsn).ok
    assert (scalar(conn, "table seen"), is_enabled(conn)) == (False, True)


def test_an_undo_does_not_run_while_someone_else_has_lifted_the_fence(run, dsn, conn):
    SqlWorker(conn)
    assert not run(UNDONE_AFTER_THE_RESTORE).ok
    set_enabled(conn, True)
    assert list(engine.abort(operator=Watcher(), dsn=dsn).failure.choices) == ["--changed overwrite"]
    assert (scalar(conn, "select to_regclass('seen')"), is_enabled(conn)) == (None, True)
    assert engine.abort(operator=Watcher(changed="overwrite"), dsn=dsn).ok
    assert (scalar(conn, "table seen"), is_enabled(conn)) == (False, True)


def test_an_undo_with_asterisks_is_run(run, dsn):
    assert not run("""steps: [shell: {command: "false", undo: "echo '*** back ***'"}]""").ok
    watcher = Watcher()
    assert engine.abort(operator=watcher, dsn=dsn).not_undone == ()
    assert watcher.output() == ["*** back ***"]


@pytest.mark.parametrize(
    "step",
    ["sql: {run: select 1, undo: \"insert into urls values ('postgresql://app:hunter2@db')\"}",
     "shell: {command: 'true', undo: 'echo postgresql://app:hunter2@db'}"],
)  # fmt: skip
def test_an_undo_is_never_run_with_its_password_masked(dsn, conn, tmp_path, step):
    conn.execute("create table urls (url text)")
    path = write_runbook(tmp_path, f"steps:\n- id: change\n  {step}\n- assert: select false")
    assert not engine.run(path, operator=Watcher(), dsn=dsn).ok
    path.unlink()
    watcher = Watcher()
    assert "was not stored" in engine.abort(operator=watcher, dsn=dsn).failure.message
    assert (conn.execute("table urls").fetchall(), watcher.output()) == ([], [])
    assert engine.abort(operator=Watcher(), dsn=dsn, skip=["change"]).ok


def test_a_statement_does_not_outlive_its_killed_executor_and_keep_the_run(dsn, conn, cli, tmp_path):
    runbook = write_runbook(tmp_path, "steps: [sql: {run: select pg_sleep(600), timeout: 10m}]")
    executor = cli.start("run", runbook, "--yes")
    sleeping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    wait_until(lambda: scalar(conn, sleeping))
    executor.kill()
    executor.wait()
    conn.execute("update drydock_ops.runs set lease_expires_at = now()")
    assert engine.abort(operator=Watcher(), dsn=dsn).ok


def test_a_takeover_that_is_kept_waiting_names_the_process_to_end(run, dsn, conn, monkeypatch):
    assert not run("steps: [assert: select false]").ok
    monkeypatch.setattr(journal, "LOCK_TIMEOUT", 1)
    with conn.transaction():
        conn.execute("select from drydock_ops.runs for key share")
        with pytest.raises(SubjectHeldError, match=rf"pg_terminate_backend\({conn.info.backend_pid}\)"):
            engine.abort(operator=Watcher(), dsn=dsn)
