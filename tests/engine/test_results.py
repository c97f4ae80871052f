"""What a later step gets of an earlier one is what that one gave, or the run says why not."""

import json

import pytest

from drydock import engine
from drydock.db import redaction
from tests.support.runs import Watcher
from tests.support.waiting import scalar


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", [])


def test_numeric_results_are_numbers_and_bytes_come_back_as_they_were(run, conn):
    body = r"""
        steps:
          - {id: found, sql: 'select sum(n::bigint) as total, avg(n) as mean, ''\x00ff''::bytea as raw
                              from generate_series(1, 4) n'}
          - when: steps.found.row.total > 9 and steps.found.row.mean < 3
            sql: create table kept as select {{ steps.found.row.raw }}::bytea
    """
    assert run(body).ok
    assert scalar(conn, "table kept") == b"\x00\xff"


@pytest.mark.parametrize(
    "source", ["sql: select 'postgresql://app:hunter2@db' as output", "shell: echo postgresql://app:hunter2@db"]
)
def test_a_masked_result_can_be_tested_but_not_passed_on(run, conn, source):
    result = "steps.old.row.output" if source.startswith("sql") else "steps.old.output"
    body = f"""
        steps:
          - id: old
            {source}
          - {{id: test, when: "'@db' in {result}", sql: create table urls (url text)}}
          - {{id: use, sql: "insert into urls values ({{{{ {result} | trim }}}})"}}
    """
    failure = run(body).failure
    assert (failure.step_id, "was not stored" in failure.message) == ("use", True)
    assert conn.execute("table urls").fetchall() == []


def test_asterisks_and_unique_lists_are_passed_on(run):
    watcher = Watcher()
    body = """steps: [{id: a, shell: "echo '***'"}, {id: b, shell: "echo {{ [steps.a.output, 1, 1] | unique }}"}]"""
    assert run(body, watcher).ok
    assert watcher.output() == ["***", "*** 1"]


def test_a_secret_that_is_a_json_document_does_not_mask_every_brace(run, monkeypatch):
    monkeypatch.setenv("KEY", json.dumps({"private_key": "s3cr3t"}, indent=2))
    watcher = Watcher()
    assert run("params: {key: {type: secret}}\nsteps:\n- shell: echo {}; echo {{ key }}", watcher).ok
    assert watcher.output() == ["{}", "{", "  ***", "}"]


def test_a_secret_that_occurs_in_a_steps_id_does_not_break_the_run(run, monkeypatch):
    monkeypatch.setenv("TOKEN", "smoke")
    assert run("params: {token: {type: secret}}\nsteps: [{id: smoke-test, shell: 'true'}]").ok


def test_a_step_is_repeated_over_connection_strings_without_naming_their_passwords(run, conn, tmp_path):
    urls = ["postgresql://app:hunter2@db", "postgresql://app:hunter3@db"]
    body = "params: {url: {many: true}}\nsteps: [{for_each: '{{ url }}', shell: 'echo {{ item }} >> got'}]"
    assert run(body, url=urls).ok
    assert (tmp_path / "got").read_text().split() == urls
    assert "hunter" not in str(conn.execute("table drydock_ops.steps").fetchall())


@pytest.mark.parametrize(("policy", "status"), [("warn", "succeeded"), ("abort", "aborted"), ("stop", "stopped")])
def test_an_error_from_postgresql_is_a_failure_of_its_step(run, policy, status):
    outcome = run(f"steps: [{{sql: select 1 / 0, on_failure: {policy}, if_wrong: Call the owner.}}]")
    assert outcome.status == status
    assert policy == "warn" or outcome.failure.guidance == "Call the owner."


def test_a_lost_connection_is_not_passed_over(run, dsn):
    outcome = run("steps: [{sql: select pg_terminate_backend(pg_backend_pid()), on_failure: warn}]")
    assert (outcome.status, engine.abort(operator=Watcher(), dsn=dsn).ok) == ("stopped", True)
