"""Nothing of a command that was cut short takes effect after its undo, its retry, or the word that it is done."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
from psycopg.types.json import Jsonb

from drydock import engine
from drydock.processes import tree
from drydock.processes.tree import is_running
from tests.support.runs import Watcher, start_run_signalled_in, write_runbook
from tests.support.trees import ESCAPES, HIDDEN, SETSID, SLOW, descendant, linux_only
from tests.support.waiting import wait_until

UNLESS_IT_RUNS = "if kill -0 $(cat pid); then touch overlapped; fi; touch undone"


@pytest.fixture
def book(tmp_path):
    def write(command, on_failure="stop", **arguments):
        step = {
            "id": "ship",
            "on_failure": on_failure,
            "shell": {"command": command, "undo": UNLESS_IT_RUNS} | arguments,
        }
        return write_runbook(tmp_path, f"steps: [{json.dumps(step)}]")

    yield write
    if (tmp_path / "pid").exists():
        tree.send(filter(None, [tree.find_process(int((tmp_path / "pid").read_text()))]), signal.SIGKILL)


@pytest.fixture
def orphaned(cli, book, tmp_path):
    """Kills the executor in the middle of the command. Returns the descendant."""

    def start(command, **arguments):
        start_run_signalled_in(cli, "ship", signal.SIGKILL, book(command, **arguments), {}).wait()
        return descendant(tmp_path)

    return start


@pytest.mark.parametrize("command", ESCAPES)
def test_a_timeout_ends_every_descendant(dsn, book, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    found = []
    watcher = Watcher(during={"ship": lambda: found.append(descendant(tmp_path))})
    outcome = engine.run(book(command, timeout="100ms"), operator=watcher, dsn=dsn)
    assert ("was stopped" in outcome.failure.message, is_running(found[0])) == (True, False)


@linux_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_so_does_an_interruption(dsn, cli, book, tmp_path, number):
    executor = cli.start("run", book(f"{HIDDEN}; sleep 600"), "--yes")
    slow = descendant(tmp_path)
    executor.send_signal(number)
    assert (executor.wait(), is_running(slow)) == (1, False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_comes_twice_leaves_the_command_its_time_to_clear_up(dsn, cli, book, tmp_path, number):
    """`timeout` signals its child and then the group, and a terminal that closes does so beside its shell."""
    tidy = "touch told; until test -e go; do sleep 0.02; done; sleep 0.3; touch tidied; exit"
    executor = cli.start("run", book(f"trap '{tidy}' TERM; touch ready; while :; do sleep 0.05; done"), "--yes")
    for sign in ("ready", "told"):
        wait_until((tmp_path / sign).exists)
        executor.send_signal(number)
    (tmp_path / "go").touch()
    assert (executor.wait(), (tmp_path / "tidied").exists()) == (1, True)


def test_a_lost_lease_ends_every_descendant(conn, cli, book, tmp_path):
    executor = cli.start("run", book(f"({SETSID} {SLOW} &); sleep 600"), "--yes")
    slow = descendant(tmp_path)
    conn.execute("update drydock_ops.runs set executor_token = gen_random_uuid()")
    assert (executor.wait(), is_running(slow)) == (3, False)


@pytest.mark.parametrize("command", ESCAPES)
def test_abort_ends_what_a_killed_executor_left_before_the_undo(dsn, orphaned, tmp_path, command):
    slow = orphaned(command)
    assert engine.abort(operator=Watcher(), dsn=dsn).ok
    assert (is_running(slow), (tmp_path / "undone").exists(), (tmp_path / "overlapped").exists()) == (
        False,
        True,
        False,
    )


def test_so_does_an_abort_that_skips_the_undo(dsn, orphaned):
    slow = orphaned(f"{SLOW}; true")
    assert engine.abort(operator=Watcher(), dsn=dsn, skip=["ship"]).ok
    assert not is_running(slow)


@pytest.mark.parametrize(("code", "lives"), [(3, False), (0, True)])
def test_abort_ends_what_a_failed_command_left_but_not_a_successful_ones_daemon(dsn, run, book, tmp_path, code, lives):
    assert not run(f"steps: [{{shell: {json.dumps(f'{SETSID} {SLOW} & exit {code}')}}}, {{assert: select false}}]").ok
    slow = descendant(tmp_path)
    assert engine.abort(operator=Watcher(), dsn=dsn).ok
    assert is_running(slow) is lives


@pytest.mark.parametrize("policy", ["warn", "abort"])
def test_with_a_survivor_nothing_is_called_stopped_or_undone(dsn, book, tmp_path, monkeypatch, policy):
    def refuse(process, number):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as as_if_another_users:
        as_if_another_users.setattr(psutil.Process, "send_signal", refuse)
        as_if_another_users.setattr(tree, "_TIME_TO_DIE", 0.1)
        as_if_another_users.setattr("drydock.engine.steps.leftovers._GRACE", 0)
        watcher = Watcher(during={"ship": lambda: descendant(tmp_path)})
        stopped = engine.run(book(f"{SETSID} {SLOW}; true", policy, timeout="100ms"), operator=watcher, dsn=dsn)
        for outcome, status in ((stopped, "stopped"), (engine.abort(operator=Watcher(), dsn=dsn), "aborting")):
            assert outcome.status == status
            assert f"{descendant(tmp_path).pid} (" in outcome.failure.message.partition("could not be stopped")[2]
        assert "still running" in engine.abort(operator=Watcher(), dsn=dsn, skip=["ship"]).not_undone[0]
    assert not (tmp_path / "undone").exists()


def test_a_command_is_not_taken_as_done_or_passed_over_while_it_runs(dsn, orphaned):
    slow = orphaned(f"{SLOW}; true", on_failure="warn")
    for answer in (None, "done"):
        outcome = engine.resume(operator=Watcher(in_doubt=answer, vouched=(str(slow.pid),)), dsn=dsn)
        assert (outcome.status, f"{slow.pid} (" in outcome.failure.message) == ("stopped", True)
    slow.kill()
    assert engine.resume(operator=Watcher(in_doubt="done"), dsn=dsn).ok


@linux_only
def test_nor_while_a_descendant_does_unless_that_is_vouched_for(dsn, cli, orphaned):
    daemon = orphaned(HIDDEN)
    assert f"--in-doubt done --vouch {daemon.pid}" in cli("resume", "--yes", "--in-doubt", "done", expect=1).output
    cli("resume", "--yes", "--in-doubt", "done", "--vouch", daemon.pid)
    assert is_running(daemon)


def test_a_probe_that_finds_it_done_leaves_its_daemon_alone(dsn, orphaned):
    daemon = orphaned(f"{SLOW} &", probe="test -e pid")
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert is_running(daemon)


def test_a_command_is_repeated_only_once_nothing_of_it_is_left(dsn, orphaned):
    slow = orphaned(f"test -e pid || ({SETSID} {SLOW} &)", repeatable=True)
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert not is_running(slow)


def test_an_attempt_that_was_journalled_by_its_pid_alone_is_found(dsn, conn, cli, run, book, tmp_path):
    assert not run("steps: [{id: ship, shell: 'false'}]").ok
    variables = {"DRYDOCK_RUN": "1", "DRYDOCK_STEP": "ship", "DRYDOCK_DSN": dsn}
    leader = cli.spawn(["sh", "-c", f"{SLOW} &"], env=variables)
    process = {"host": socket.gethostname(), "pid": leader.pid, "created": psutil.Process(leader.pid).create_time()}
    conn.execute("update drydock_ops.steps set memo = %s", [Jsonb({"command": {"exit": None, "process": process}})])
    other_databases = cli.spawn(["sleep", "600"], env=variables | {"DRYDOCK_DSN": "dbname=other"})
    slow, _ = descendant(tmp_path), leader.wait()
    assert f"{slow.pid} (" in engine.resume(operator=Watcher(in_doubt="done"), dsn=dsn).failure.message
    assert engine.abort(operator=Watcher(), dsn=dsn).ok
    assert (is_running(slow), other_databases.poll()) == (False, None)


def test_later_steps_and_a_resume_follow_a_link_that_the_deploy_moved(dsn, run, tmp_path, monkeypatch):
    for release in ("v1", "v2", "v3"):
        (tmp_path / release).mkdir()
    (current := tmp_path / "current").symlink_to("v1")
    monkeypatch.chdir(current)
    monkeypatch.setenv("PWD", str(current))
    assert not run(f"steps: [{{id: link, shell: ln -sfn v2 {current}}}, {{shell: 'pwd > ran; test -e ../go'}}]").ok
    current.unlink()
    current.symlink_to("v3")
    os.chdir(tmp_path)
    Path("go").touch()
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert [(tmp_path / release / "ran").read_text() for release in ("v2", "v3")] == [f"{current}\n"] * 2
    assert not (tmp_path / "v1" / "ran").exists()
