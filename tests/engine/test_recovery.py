import os
import signal

import psutil
import pytest

from drydock import engine
from drydock.bundled import PROCEDURES
from drydock.db.errors import InvalidInputError, SubjectHeldError
from drydock.engine.journal.reading import History
from drydock.processes.tree import is_running
from tests.support.network import Proxy, pgbouncer
from tests.support.runs import (
    Watcher,
    enqueue,
    is_enabled,
    retired_versions,
    set_enabled,
    start_run_signalled_in,
    write_runbook,
)
from tests.support.waiting import scalar, wait_until

STEPS = ["record", "fence", "deprecate", "drain", "deploy", "retire", "restore", "confirm"]


def kill_in(step, cli, params, runbook="update-workers"):
    executor = start_run_signalled_in(cli, step, signal.SIGKILL, runbook, params)
    assert executor.wait() == -signal.SIGKILL, executor.output


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("enabled", [True, False], ids=["enabled", "disabled"])
@pytest.mark.parametrize("recovery", ["resume", "abort"])
def test_after_sigkill_in_any_step_the_recorded_value_comes_back(rollout, cli, conn, step, enabled, recovery):
    set_enabled(conn, enabled)
    kill_in(step, cli, rollout.params)
    if step == "deploy":
        wait_until(lambda: rollout.deploys)
    outcome = rollout.resume(in_doubt="done") if recovery == "resume" else rollout.abort()
    assert outcome.ok, outcome
    assert is_enabled(conn) is enabled
    assert retired_versions(conn) == (["v1"] if recovery == "resume" else [])
    assert rollout.deploys == int(recovery == "resume" or STEPS.index(step) >= STEPS.index("deploy"))
    assert scalar(conn, "select count(*) from drydock_ops.held_subjects") == 0


def test_an_in_doubt_deploy_is_repeated_only_when_asked(rollout, cli, conn):
    kill_in("deploy", cli, rollout.params)
    wait_until(lambda: rollout.deploys)
    for _ in range(2):
        outcome = rollout.resume()
        assert list(outcome.failure.choices) == ["--in-doubt done", "--in-doubt retry"]
    assert (rollout.deploys, is_enabled(conn)) == (1, False)
    assert rollout.resume(in_doubt="retry").ok
    assert rollout.deploys == 2


def test_a_retry_first_stops_what_is_left_of_the_earlier_attempt(rollout, cli, conn):
    kill_in("deploy", cli, rollout.params | {"deploy": "sleep 600"})
    leftover = psutil.Process(History(conn).steps(1)[4].memo["command"]["process"]["pid"])
    assert "still running on this machine" in rollout.resume().failure.message
    assert rollout.resume({"deploy": rollout.params["deploy"]}, in_doubt="retry").ok
    assert not is_running(leftover)


@pytest.mark.parametrize(
    ("settles", "runs", "ok"),
    [("probe: 'true'", 1, True), ("repeatable: true", 2, True), ("probe: exit 7", 1, False),
     ("probe: test $(wc -l < log) = 2", 2, True)],
)  # fmt: skip
def test_a_probe_or_repeatable_settles_the_doubt(dsn, cli, tmp_path, settles, runs, ok):
    runbook = write_runbook(tmp_path, f"steps:\n- id: work\n  shell:\n    command: echo >> log\n    {settles}")
    kill_in("work", cli, {}, runbook)
    assert engine.resume(operator=Watcher(), dsn=dsn).ok is ok
    assert (tmp_path / "log").read_text() == "\n" * runs


def test_a_failed_deploy_is_not_in_doubt_and_can_be_corrected(rollout):
    outcome = rollout.run(deploy="echo no such image; exit 3")
    assert (outcome.failure.message, outcome.failure.details) == ("The command exited 3.", ("no such image",))
    with pytest.raises(InvalidInputError, match="only durations and commands"):
        rollout.resume({"function": "other"})
    assert rollout.resume({"deploy": rollout.params["deploy"]}).ok


def test_a_frozen_executor_is_taken_over_and_its_later_writes_fail(rollout, cli, conn):
    frozen = start_run_signalled_in(cli, "drain", signal.SIGSTOP, "update-workers", rollout.params)
    os.waitpid(frozen.pid, os.WUNTRACED)
    assert rollout.abort().ok
    frozen.send_signal(signal.SIGCONT)
    frozen.wait_for_output("was taken over")
    assert (rollout.deploys, is_enabled(conn)) == (0, True)
    assert "taken over" in [event.kind for event in History(conn).events(1)]


def test_a_live_executor_cannot_be_taken_over(rollout):
    def intrude():
        with pytest.raises(SubjectHeldError, match="is executing it now"):
            rollout.abort()

    assert rollout.run(Watcher(before={"deploy": intrude})).ok


def test_a_connection_lost_during_the_drain_does_not_let_the_deploy_run(rollout, dsn, conn):
    with Proxy(dsn) as proxy:
        outcome = engine.run(
            "update-workers", rollout.params, operator=Watcher(during={"drain": proxy.cut}), dsn=proxy.dsn
        )
    assert "connection was lost" in outcome.failure.message
    assert (rollout.deploys, is_enabled(conn)) == (0, False)
    assert rollout.resume().ok


def test_a_connection_lost_while_the_deploy_runs_leaves_no_doubt(rollout, dsn):
    with Proxy(dsn) as proxy:
        assert engine.run(
            "update-workers", rollout.params, operator=Watcher(during={"deploy": proxy.cut}), dsn=proxy.dsn
        ).ok


def test_a_rollout_works_through_a_transaction_pooler(rollout, local_server, dsn):
    with pgbouncer(local_server, dsn, pool_size=2) as pooled:
        assert not engine.run("update-workers", rollout.params | {"deploy": "false"}, operator=Watcher(), dsn=pooled).ok
        assert engine.resume(None, {"deploy": rollout.params["deploy"]}, operator=Watcher(), dsn=pooled).ok


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_fence_and_prints_the_commands(rollout, cli, conn, number):
    enqueue(conn)
    (claim,) = rollout.old_worker.claim()
    executor = cli.start(
        "run", "update-workers", "--yes", *(f"-p{name}={value}" for name, value in rollout.params.items())
    )
    executor.wait_for_output("[drain]")
    executor.send_signal(number)
    assert executor.wait() == 1
    assert "function emails is disabled (set by this run; it was found enabled)" in executor.output
    assert "drydock resume 1 --yes" in executor.output
    assert "drydock abort 1 --yes" in executor.output
    rollout.old_worker.complete(claim)
    cli("resume", "1", "--yes")
    assert is_enabled(conn)


@pytest.fixture
def stopped_copy(rollout, dsn, tmp_path):
    """A run of a user's copy of update-workers that stopped at its deploy."""
    path = tmp_path / "mine.yaml"
    path.write_text((PROCEDURES / "update-workers.yaml").read_text())
    rollout.params["deploy"] = f"test -e {tmp_path}/fixed && {rollout.params['deploy']}"
    assert not engine.run(path, rollout.params, operator=Watcher(), dsn=dsn).ok
    (tmp_path / "fixed").touch()
    return path


def test_an_edited_runbook_cannot_be_resumed_but_can_be_aborted(rollout, conn, stopped_copy):
    stopped_copy.write_text("this is: [not even yaml")
    with pytest.raises(InvalidInputError, match="has been edited"):
        rollout.resume()
    assert rollout.abort().ok
    assert is_enabled(conn)


def test_saving_a_runbook_with_crlf_and_a_bom_is_no_edit(rollout, stopped_copy):
    stopped_copy.write_text(stopped_copy.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert rollout.resume().ok


def test_a_machine_without_the_file_resumes_from_the_journal(rollout, stopped_copy):
    stopped_copy.unlink()
    assert rollout.resume().ok


def test_abort_runs_undos_last_first_behind_the_fence_and_can_skip_one(rollout, dsn, conn, tmp_path):
    conn.execute("create table undone (step text, enabled boolean)")
    note = "insert into undone select '{}', enabled from drydock.worker_functions"
    runbook = write_runbook(tmp_path, f"""
        steps:
          - record: emails
          - set_enabled: {{function: emails, value: false}}
          - {{id: one, sql: {{run: select 1, undo: "{note.format("one")}"}}}}
          - {{id: two, shell: {{command: "true", undo: "false"}}}}
          - {{id: three, sql: {{run: select 1, undo: "{note.format("three")}"}}}}
          - assert: select false
          - restore: record
    """)  # fmt: skip
    assert not engine.run(runbook, operator=Watcher(), dsn=dsn).ok
    assert (rollout.abort().status, is_enabled(conn)) == ("aborting", False)
    with pytest.raises(InvalidInputError, match="half undone"):
        rollout.resume()
    assert engine.abort(operator=Watcher(), dsn=dsn, skip=["two"]).ok
    assert conn.execute("table undone").fetchall() == [("three", False), ("one", False)]
    assert is_enabled(conn)
