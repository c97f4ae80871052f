"""Flawed rollouts, with literal names and timeouts that no test could sit out."""

import pytest

from tests.support.runs import write_runbook

STEPS = {
    "record": "record: {function: billing}",
    "fence": "set_enabled: {function: billing, value: false}",
    "deprecate": "deprecate: {function: billing}",
    "drain": "drain: {function: billing, timeout: 1h}",
    "deploy": "deploy: {command: ./ship.sh}",
    "retire": "retire: {function: billing, keep: '2027.1'}",
    "restore": "restore: {from: record}",
    "confirm": "confirm: {function: billing, version: '2027.1', timeout: 1h}",
    "enable": "set_enabled: {function: billing, value: true}",
    "purge": "sql: \"delete from drydock.live_job where state = 'ready'\"",
    "raw-fence": "sql: update drydock.worker_functions set enabled = false",
    "unindex": "sql: drop view drydock.shards",
}


@pytest.fixture
def problems(rehearse, tmp_path):
    def play(steps, cell):
        body = "steps:\n" + "".join(f"  - id: {step}\n    {STEPS[step]}\n" for step in steps.split())
        [result] = rehearse(write_runbook(tmp_path, body), cell=cell, patience=3600).results
        assert (result.status == "failed") == bool(result.problems)
        return {problem.rule: str(problem) for problem in result.problems}

    return play


@pytest.mark.parametrize(
    ("steps", "start", "rule", "words"),
    [
        pytest.param(
            "record deprecate drain deploy restore confirm", "enabled",
            "old-code", "started on billing v1 after the deploy had begun", id="no fence and no retire",
        ),
        pytest.param(
            "record fence deprecate drain deploy restore confirm", "enabled",
            "old-code", "Old code got back in", id="no retire",
        ),
        pytest.param(
            "record fence deprecate drain deploy retire enable confirm", "disabled",
            "state", "function billing was disabled before the run, and ended enabled", id="restore to true",
        ),
        pytest.param(
            "record fence deprecate deploy retire restore confirm", "enabled",
            "not-drained", "Old code was still running when the deploy began", id="no drain",
        ),
        pytest.param(
            "record drain fence deprecate deploy retire restore confirm", "enabled",
            "not-drained", "behind a fence", id="drain before the fence",
        ),
        pytest.param(
            "record fence deprecate drain deploy retire confirm", "enabled",
            "state", "was enabled before the run, and at step confirm is still disabled", id="no restore",
        ),
        pytest.param(
            "record fence deprecate drain deploy retire confirm restore", "enabled",
            "unfinished", "Restore first, then confirm", id="confirm behind the fence",
        ),
        pytest.param("record fence purge restore", "enabled", "lost-job", "vanished from the queue", id="lost jobs"),
        pytest.param("record unindex", "enabled", "verify", "drydock.shards", id="schema drift"),
    ],
)  # fmt: skip
def test_a_mutant_is_caught_without_any_interruption(problems, steps, start, rule, words):
    assert words in problems(steps, f"{start}/clean")[rule]


def test_a_flaw_that_only_an_abort_shows(problems):
    found = problems("raw-fence deprecate enable", "enabled/raw-fence/after/abort")
    assert "was enabled before the run, and after the abort is disabled" in found["state"]


def test_a_timeout_too_short_for_the_machine_does_not_fail_a_sound_runbook(problems, monkeypatch):
    monkeypatch.setitem(STEPS, "drain", "drain: {function: billing, timeout: 1ms}")
    assert not problems("record fence deprecate drain deploy retire restore confirm", "enabled/clean")
