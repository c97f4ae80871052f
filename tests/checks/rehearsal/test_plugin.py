import subprocess
import sys

USER_TESTS = """
import sys

def test_an_unrelated_test_pays_for_nothing(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("drydock")
    loaded = {name for name in sys.modules if name.startswith(("drydock", "psycopg"))}
    assert loaded == {"drydock", "drydock.lazy", "drydock.pytest_plugin"}

def test_a_rollout(drydock_fleet, drydock_invariants):
    from drydock import engine
    params = {"function": "emails", "version": "v2", "deploy": drydock_fleet.deploy_command()}
    assert engine.run("update-workers", params, operator=engine.Operator(yes=True), dsn=drydock_fleet.dsn).ok
    drydock_invariants.assert_hold()

def test_a_bare_deploy(drydock_fleet, drydock_invariants):
    import os
    os.system(drydock_fleet.deploy_command())
    drydock_invariants.assert_hold()

def test_a_missing_restore(drydock_rehearse):
    drydock_rehearse("book.yaml", cell="enabled/clean")
"""


def test_the_fixtures_in_a_project_of_its_own(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    (tmp_path / "test_own.py").write_text(USER_TESTS)
    (tmp_path / "book.yaml").write_text("name: book\nsteps: [{set_paused: {queue: mail, value: true}}]")
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 2 passed" in shown, shown
    assert "FAILED test_own.py::test_a_bare_deploy" in shown and "Old code got back in" in shown
    assert "queue mail was not paused before the run, and ended paused" in shown
