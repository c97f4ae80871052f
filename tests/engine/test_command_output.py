"""All of a command's output is shown, and showing it never holds up the run."""

import resource
import signal
import subprocess
import time

import pytest

from drydock.db import redaction
from drydock.engine.journal.reading import History
from drydock.engine.steps import events
from tests.support.processes import DRYDOCK
from tests.support.runs import Watcher, is_enabled, set_enabled, start_run_signalled_in, write_runbook
from tests.support.waiting import scalar, wait_until

FENCED = """
    params: {token: {type: secret}}
    steps:
      - record: emails
      - set_enabled: {function: emails, value: false}
      - {id: ship, shell: "seq 1000000; echo {{ token }}; echo last"}
      - restore: record
"""
DAEMON = "(until test -e go; do sleep 0.02; done; seq 100000 && touch wrote) &"


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", [])
    monkeypatch.setenv("TOKEN", "hunter2")


def test_reopening_the_output_loses_none(run):
    watcher = Watcher()
    body = "steps: [{shell: 'echo 1; echo 2; echo FATAL >/dev/stderr; echo 3 | tee /dev/stdout; printf end; false'}]"
    assert list(run(body, watcher).failure.details) == watcher.output() == ["1", "2", "FATAL", "3", "3", "end"]


def test_a_daemon_neither_hangs_the_step_nor_dies_when_it_writes_later(dsn, cli, tmp_path):
    cli("run", write_runbook(tmp_path, f"steps: [{{shell: '{DAEMON}'}}]"), "--yes")
    (tmp_path / "go").touch()
    wait_until((tmp_path / "wrote").exists)


def test_a_command_can_go_on_writing_after_its_executor_is_killed(dsn, cli, tmp_path):
    runbook = write_runbook(tmp_path, f"steps: [{{id: ship, shell: '{DAEMON} wait'}}]")
    start_run_signalled_in(cli, "ship", signal.SIGKILL, runbook, {}).wait()
    (tmp_path / "go").touch()
    wait_until((tmp_path / "wrote").exists)


def test_the_run_ends_while_nobody_reads_and_then_every_line_is_shown(dsn, conn, cli, tmp_path):
    conn.execute("select drydock.create_function('emails')")
    command = [*DRYDOCK, "run", write_runbook(tmp_path, FENCED), "--yes"]
    with subprocess.Popen(command, env=cli.env | {"TOKEN": "hunter2"}, stdout=subprocess.PIPE, text=True) as executor:
        try:
            wait_until(lambda: scalar(conn, "select status = 'succeeded' from drydock_ops.runs"))
            assert is_enabled(conn)
        finally:
            shown = executor.communicate()[0]
    lines = [line.removeprefix("    | ") for line in shown.splitlines() if line.startswith("    | ")]
    assert lines == [*map(str, range(1, 1_000_001)), "***", "last"]
    assert "succeeded" in shown.rpartition("| last")[2]
    assert History(conn).steps(1)[2].output["output"].endswith("\n1000000\n***\nlast")


def test_nor_does_a_slow_operator_hold_the_fence_and_an_interruption_skips_to_the_end(run, conn):
    class Slow(Watcher):
        def notify(self, event):
            super().notify(event)
            if isinstance(event, events.CommandOutput) and not self.changed:
                time.sleep(0.01)
                if scalar(conn, "select status = 'succeeded' from drydock_ops.runs"):
                    self.changed = "keep"
                    raise KeyboardInterrupt

    conn.execute("select drydock.create_function('emails')")
    set_enabled(conn, True)
    watcher = Slow()
    assert run(FENCED, watcher).ok
    assert watcher.output()[-3:] == ["1000000", "***", "last"]
    assert any("skipped" in event.message for event in watcher.seen if isinstance(event, events.Notice))


def test_a_long_or_redrawn_line_does_not_spoil_its_neighbours(run):
    watcher = Watcher()
    body = r"""steps: [{shell: "echo a; head -c 900000 /dev/zero; printf '\\n1%%\\r2%%\\r\\nb\\n'; false"}]"""
    assert run(body, watcher).failure.details == ("(a line of over 64 KiB is not shown)", "2%", "b")
    assert watcher.output() == ["a", "(a line of over 64 KiB is not shown)", "2%", "b"]


def test_masking_never_swallows_lines(dsn, cli, tmp_path):
    (tmp_path / "lines").write_text("password='\nkept\n'\n")
    assert "    | kept\n" in cli("run", write_runbook(tmp_path, "steps: [{shell: cat lines}]"), "--yes").output


def test_what_a_stopped_command_prints_while_it_clears_up_is_kept(run, tmp_path):
    (tmp_path / "ship.sh").write_text(
        "trap 'sleep 0.4; echo half deployed; exit' TERM; touch ready; while :; do sleep 0.05; done"
    )
    watcher = Watcher(during={"ship": lambda: wait_until((tmp_path / "ready").exists)})
    outcome = run(
        f"steps: [{{id: ship, shell: {{command: 'cd {tmp_path}; sh ship.sh; true', timeout: 1ms}}}}]", watcher
    )
    assert outcome.failure.details[-1] == watcher.output()[-1] == "half deployed"


def test_a_failed_command_is_heard_through_a_helper_that_is_slow(run):
    outcome = run("steps: [{shell: 'echo FATAL | (sleep 0.3; cat) & exit 3'}]", Watcher())
    assert outcome.failure.details == ("FATAL",)


def test_output_that_does_not_fit_on_the_disk_is_said_to_be_lost_and_leaks_no_half_secret(dsn, conn, cli, tmp_path):
    body = "params: {token: {type: secret}}\nsteps: [{shell: 'yes {{ token }} | head -n 100000'}]"
    done = subprocess.run(
        [*DRYDOCK, "run", write_runbook(tmp_path, body), "--yes"],
        env=cli.env | {"TOKEN": "hunter2"}, stdout=subprocess.PIPE, text=True, check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (80_006, 80_006)),
    )  # fmt: skip
    assert "hunt" not in done.stdout
    for text in (done.stdout, History(conn).steps(1)[0].output["output"]):
        assert text.count("the rest of the output is lost") == 1
