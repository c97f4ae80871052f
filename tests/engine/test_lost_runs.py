"""A failover to a copy of the data folder that lacks the run, or the latest part of it."""

import shutil
import subprocess

import pytest

from drydock import engine
from drydock.db.connect import connect
from drydock.db.server import LocalServer
from drydock.engine.execution.lost_runs import RunLostError
from drydock.engine.journal.reading import History
from drydock.engine.steps import events
from drydock.migrate.install import install
from tests.support.runs import SqlWorker, Watcher, is_enabled, write_runbook

RUNBOOK = """
    steps:
      - {id: record, record: {function: emails}}
      - {id: fence, set_enabled: {function: emails, value: false}}
      - {id: ship, shell: {command: "echo ran >> shipped; until [ -e go ]; do sleep 0.02; done"}}
      - {id: pause, sql: select 1}
      - {id: restore, restore: {from: record}}
"""


class Failover:
    def __init__(self, server, database):
        self.server, self.dsn = server, server.create_database(database, "installed")
        with connect(self.dsn) as conn:
            SqlWorker(conn)

    def copy(self):
        command = [self.server.bindir / "pg_basebackup", "-d", self.dsn, "-D", self.server.folder / "copy"]
        subprocess.run([*command, "-c", "fast", "--no-sync"], check=True, **self.server.process_options())

    def promote(self):
        self.server.stop()
        self.start_copy()

    def start_copy(self):
        shutil.rmtree(self.server.folder / "data")
        (self.server.folder / "copy").rename(self.server.folder / "data")
        self.server.start()


@pytest.fixture(scope="module")
def own_server(server):
    if not isinstance(server, LocalServer):
        pytest.skip("needs local PostgreSQL programs, not a container")
    with LocalServer(settings={"wal_level": "replica", "max_wal_senders": "4"}) as started:
        install(started.create_database("installed"))
        yield started


@pytest.fixture
def failover(own_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield Failover(own_server, "app")
    own_server.drop_database("app")


def lose(failover, tmp_path, watcher):
    with pytest.raises(RunLostError) as lost:
        engine.run(write_runbook(tmp_path, RUNBOOK), operator=watcher, dsn=failover.dsn, lint=False)
    assert "taken over" not in str(lost.value)
    assert "The run had left function emails disabled. It is now enabled." in str(lost.value)
    return str(lost.value)


def test_a_run_that_was_lost_says_what_had_been_done(failover, tmp_path):
    (tmp_path / "go").touch()
    failover.copy()
    said = lose(failover, tmp_path, Watcher(before={"pause": failover.promote}))
    assert "Run 1 was lost, and so was any fence" in said
    assert "ship: done. Run: echo ran" in said


def test_an_executor_waits_for_the_new_primary_in_order_to_tell(failover, tmp_path):
    class Promoting(Watcher):
        def notify(self, event):
            super().notify(event)
            if isinstance(event, events.Notice) and "cannot be reached" in event.message:
                failover.start_copy()

    failover.copy()
    assert "fence: done" in lose(failover, tmp_path, Promoting(before={"ship": failover.server.stop}))


def test_another_run_that_has_got_its_number_is_left_alone(failover, tmp_path):
    def promote_and_run_another():
        failover.promote()
        other = write_runbook(tmp_path, "steps: [{id: ship, sql: select 1 / 0}]", "other")
        assert engine.run(other, operator=Watcher(), dsn=failover.dsn).run_id == 1
        with connect(failover.dsn) as conn:
            reports.append(History(conn).report(1))

    reports = []
    failover.copy()
    said = lose(failover, tmp_path, Watcher(during={"ship": promote_and_run_another}))
    assert "now belongs to another run" in said
    assert "(it may have taken effect)" in said
    with connect(failover.dsn) as conn:
        assert [History(conn).report(1)] == reports


def test_a_run_that_lost_its_latest_rows_stops_and_repeats_no_command(failover, tmp_path):
    def promote():
        failover.promote()
        (tmp_path / "go").touch()

    said = lose(failover, tmp_path, Watcher(before={"fence": failover.copy}, during={"ship": promote}))
    assert "The latest part of run 1 was lost" in said
    assert "(it exited 0)" in said
    assert "in doubt" in engine.resume(operator=Watcher(), dsn=failover.dsn).failure.message
    assert engine.resume(operator=Watcher(in_doubt="done"), dsn=failover.dsn).ok
    with connect(failover.dsn) as conn:
        assert ((tmp_path / "shipped").read_text(), is_enabled(conn)) == ("ran\n", True)
