import json
import sys

import pytest

from drydock import engine
from drydock.cli.common import connection_words
from drydock.engine.journal.reading import History
from tests.support.runs import SqlWorker, Watcher, is_enabled, set_enabled, write_runbook

ROLLOUT = ("run", "update-workers", "-p", "function=emails", "-p", "version=v2")


@pytest.fixture
def worker(conn):
    return SqlWorker(conn)


def test_without_a_terminal_a_run_needs_yes(cli, conn, worker):
    refused = cli(*ROLLOUT, "-p", "deploy=true", expect=2)
    assert "Fence emails" in refused.stdout
    assert "add --yes" in refused.stderr
    assert json.loads(cli("runs", "--json").stdout) == []


def test_a_failed_run_shows_in_status_holds_its_subject_and_is_reported(cli, dsn, conn, worker):
    failed = cli(
        *ROLLOUT,
        "-p",
        r"deploy=printf '[red]x\033[2J\n'; false",
        "--yes",
        "--json",
        env={"DRYDOCK_ACTOR": "night-shift"},
        expect=1,
    )
    assert json.loads(failed.stdout)["failure"]["step_id"] == "deploy"
    assert r"| [red]x\x1b[2J" in failed.stderr
    status = cli("status", expect=1).stdout
    assert "disabled by night-shift" in status
    assert "drydock resume 1" in status
    assert "give again: --dsn" in cli("status", "--dsn", dsn, expect=1).stdout
    assert "night-shift" in cli(*ROLLOUT, "-p", "deploy=true", "--yes", expect=3).stderr
    assert "cannot be undone" in cli("abort", "--yes").stdout
    assert json.loads(cli("status", "--json").stdout)["functions"][0]["enabled"] is True
    report = cli("report", "1").stdout
    assert "function emails: enabled -> disabled" in report
    assert "function emails: disabled -> enabled" in report
    assert "aborted" in cli("runs").stdout


def test_function_disable_records_who_and_why(cli, conn, worker):
    cli("function", "disable", "emails", "--reason", "bounces", env={"DRYDOCK_ACTOR": "night-shift"})
    assert conn.execute("select enabled, changed_by, reason from drydock.worker_functions").fetchall() == [
        (False, "night-shift", "bounces")
    ]
    assert "Did you mean emails?" in cli("function", "enable", "email", expect=2).stderr
    cli("function", "enable", "emails")
    assert is_enabled(conn)


def test_an_environment_gives_the_connection_and_parameter_defaults(cli, dsn, conn, worker, tmp_path):
    set_enabled(conn, False)
    (tmp_path / "drydock.yaml").write_text(
        "params: {function: emails, unrelated: 1}\n"
        "environments:\n  staging:\n    dsn_env: STAGING\n    params: {deploy: touch staged, version: v0}\n"
    )
    elsewhere = {"DRYDOCK_DSN": "host=/nonexistent"}
    assert "Export STAGING" in cli("status", "--env", "staging", env=elsewhere, expect=2).stderr
    assert "Did you mean staging?" in cli("status", "--env", "stagin", expect=2).stderr
    done = cli(
        "run", "update-workers", "--env", "staging", "-p", "version=v2", "--yes", env=elsewhere | {"STAGING": dsn}
    )
    assert "v2 may claim" in done.stdout
    assert "function emails is disabled (as it was found)" in done.stdout
    assert (tmp_path / "staged").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("status", "--dsn", "postgresql://app:hunter2@/app?host=/nonexistent"), "Cannot connect"),
        (("runs", "--dsn", "postgresql://app:hunter2@[oops"), "malformed"),
        (("status",), "Run: drydock install"),
        ((*ROLLOUT, "-p", "deploy"), "has no NAME="),
        (ROLLOUT, "Add: -p deploy=COMMAND"),
        (("run", "update-worker"), "Did you mean update-workers"),
    ],
)
def test_bad_input_gives_one_message_and_no_password(cli, empty_dsn, arguments, words):
    refused = cli(*arguments, expect=2)
    assert words in refused.stderr
    assert refused.stderr.count("error:") == 1
    assert "hunter2" not in refused.output


def test_a_new_runbook_passes_lint_and_is_never_overwritten(cli, tmp_path):
    cli("new", "reindex")
    cli("new", "ship", "--from", "update-workers")
    assert "2 runbooks checked: 0 problems" in cli("lint", ".").stdout
    cli("new", "reindex", expect=2)


def test_run_lints_first(cli, conn, worker, tmp_path):
    runbook = write_runbook(tmp_path, "steps:\n- set_enabled: {function: emails, value: false}")
    assert "book.yaml:3: Step set_enabled changes" in cli("lint", runbook, expect=1).stdout
    assert "book.yaml:3" in cli("run", runbook, "--yes", expect=2).stderr
    assert is_enabled(conn)


@pytest.mark.parametrize("password", ["password='two hunter2'", "password = hunter2", "password=$hunter2"])
def test_the_next_commands_name_the_database_without_its_password(password):
    shown = connection_words(f"host=db {password}", None)
    assert "hunter2" not in shown
    assert "host=db" in shown


def test_a_refusal_says_that_its_commands_need_the_same_environment(cli, dsn, tmp_path):
    (tmp_path / "drydock.yaml").write_text("environments: {production: {dsn_env: DRYDOCK_DSN}}")
    runbook = write_runbook(tmp_path, "steps: [shell: 'false']")
    assert not engine.run(runbook, operator=Watcher(), dsn=dsn).ok
    assert "--env production" in cli("run", runbook, "--env", "production", "--yes", expect=3).output


def test_a_run_goes_on_when_the_reader_of_its_output_has_gone(cli, dsn, conn, tmp_path):
    runbook = write_runbook(tmp_path, "steps: [shell: 'until test -e gone; do sleep 0.02; done; echo more']")
    command = f"{sys.executable} -m drydock run {runbook} --yes | (grep -q Executing; exec <&-; touch gone)"
    cli.spawn(["sh", "-c", command]).wait()
    assert History(conn).run(1).status == "succeeded"


def test_status_tells_the_workers_of_one_host_apart(cli, conn):
    register = "select drydock.register_worker(gen_random_uuid(), null, 'f', 'v1', '{q}', '{k}', '1h', 'web', %s)"
    for pid in (101, 102):
        conn.execute(register, [pid])
    status = cli("status").stdout
    assert "web pid 101" in status and "web pid 102" in status
