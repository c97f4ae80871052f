"""expand-contract and upgrade-drydock, and an upgrade under running workers."""

import shlex
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from drydock import App, engine
from drydock.bundled import PROCEDURES
from drydock.db.connect import connect
from drydock.db.errors import DrydockError
from drydock.db.schema import QUEUE
from drydock.migrate.install import install
from tests.migrate.conftest import Project
from tests.render.conftest import Psql
from tests.support.runs import (
    SqlWorker,
    Watcher,
    is_enabled,
    replacement_when,
    retired_versions,
    start_run_signalled_in,
)
from tests.support.waiting import scalar, wait_until
from tests.support.workers import Fleet, Jobs


@pytest.fixture
def project(tmp_path, dsn, conn):
    return Project(shutil.copytree(PROCEDURES / "samples/expand-contract", tmp_path / "db"), dsn, conn)


@pytest.fixture
def rollout(dsn, tmp_path):
    """Parameters with which a v2 worker appears after the deploy."""
    with replacement_when(dsn, tmp_path / "shipped"):
        yield {"function": "emails", "version": "v2", "deploy": f"touch {shlex.quote(str(tmp_path))}/shipped"}


@pytest.fixture
def old_worker(conn):
    return SqlWorker(conn, lease="1h")


@pytest.fixture
def change(project, rollout, old_worker):
    return rollout | {"dir": str(project.folder), "gone_timeout": "0"}


def stop(worker):
    worker.conn.execute("select drydock.stop_worker(%s)", [worker.id])


def test_the_contract_waits_until_the_old_worker_is_gone(project, change, old_worker, dsn):
    late = {"9_late.sql": "create table brought_by_the_deploy ()"}
    seen = []
    watcher = Watcher(before={"roll.deploy": lambda: seen.extend(project.states().values()) or project.write(late)})
    outcome = engine.run("expand-contract", change, operator=watcher, dsn=dsn)
    assert seen == ["applied", "applied", "pending"]
    assert (outcome.status, outcome.failure.step_id) == ("stopped", "gone")
    assert old_worker.name in outcome.failure.details[0]
    assert project.column("select count(name) from sample_users where name = full_name") == [30]

    stop(old_worker)
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert list(project.states().values()) == ["applied", "applied", "applied", "pending"]


def test_an_old_worker_that_started_behind_the_fence_is_told_to_exit(change, dsn, conn):
    late = []
    watcher = Watcher(before={"roll.deploy": lambda: late.append(SqlWorker(conn, lease="1h"))})
    assert engine.run("expand-contract", change, operator=watcher, dsn=dsn).failure.step_id == "gone"
    assert late[0].heartbeat() == "deprecated"


def test_by_hand(project, change, old_worker, dsn, local_server, tmp_path, cli):
    folder = project.folder.rename(tmp_path / "it's $db")
    given = {name: value for name, value in change.items() if name != "dir"} | {"gone_timeout": "1m"}
    stopped = "update drydock.worker set stopped_at = now() where version = 'v1'"
    given["deploy"] += f" && {shlex.join([str(local_server.bindir / 'psql'), dsn, '-c', stopped])}"
    elsewhere = {"PATH": cli.env["PATH"], "DRYDOCK_DSN": "host=/nonexistent"}
    Psql(local_server.bindir / "psql", dsn, tmp_path)("expand-contract", given, env=elsewhere, dir=folder)
    assert set(Project(folder, dsn, None).states().values()) == {"applied"}


def test_upgrade_drydock_by_hand_refuses_drift(conn, rollout, old_worker, dsn, local_server, tmp_path):
    psql = Psql(local_server.bindir / "psql", dsn, tmp_path)
    conn.execute("create index mine on drydock.worker (host)")
    assert "index drydock.mine" in psql("upgrade-drydock", rollout, install="true", ok=False)
    conn.execute("drop index drydock.mine")
    psql("upgrade-drydock", rollout, install="true")
    assert retired_versions(conn) == ["v1"]


def test_a_killed_run_resumes(project, change, old_worker, dsn, cli):
    assert start_run_signalled_in(cli, "backfill", signal.SIGKILL, "expand-contract", change).wait() == -signal.SIGKILL
    assert project.column("select count(full_name) from sample_users") == [10]
    assert engine.resume(operator=Watcher(before={"gone": lambda: stop(old_worker)}), dsn=dsn).ok
    assert set(project.states().values()) == {"applied"}


def test_abort_says_what_stays_and_lets_the_old_code_back_before_a_contract(project, change, dsn, conn):
    engine.run("expand-contract", change, operator=Watcher(), dsn=dsn)
    outcome = engine.abort(operator=Watcher(), dsn=dsn)
    assert "expand: Still applied: 0001_expand.sql." in outcome.not_undone[0]
    assert (outcome.status, retired_versions(conn), is_enabled(conn)) == ("aborted", [], True)


def test_abort_after_a_contract_keeps_the_old_code_out(project, change, old_worker, dsn, conn):
    project.write({"4_fails.sql": "\nselect 1 / 0"})
    outcome = engine.run(
        "expand-contract", change, operator=Watcher(before={"gone": lambda: stop(old_worker)}), dsn=dsn
    )
    assert (outcome.failure.step_id, outcome.failure.message) == ("contract", "4_fails.sql:2: division by zero")
    assert engine.abort(operator=Watcher(), dsn=dsn).status == "aborted"
    assert retired_versions(conn) == ["v1"]


def test_a_statement_in_doubt_is_put_to_the_operator(project, change, dsn):
    project.write({"0001_expand.sql": "do $$ begin create table half (); commit; perform 1 / 0; end $$"})
    assert engine.run("expand-contract", change, operator=Watcher(), dsn=dsn).failure.step_id == "expand"
    assert "--in-doubt done" in engine.resume(operator=Watcher(), dsn=dsn).failure.choices
    assert engine.resume(operator=Watcher(in_doubt="done"), dsn=dsn).failure.step_id == "backfill"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("-- drydock:contract versions=v1,v2", "the one being rolled out"),
        ("alter table sample_users drop name", "not marked as a contract"),
        ("\\i other.sql", "psql command"),
    ],
)
def test_preflight_refuses_a_folder_that_cannot_work(project, change, dsn, text, complaint):
    project.write({"0003_contract.sql": text})
    with pytest.raises(DrydockError, match=complaint):
        engine.run("expand-contract", change, operator=Watcher(), dsn=dsn)
    assert project.tables() == []


def test_upgrade_drydock_refuses_drift_and_then_runs_the_new_installer(dsn, conn, rollout, old_worker, next_release):
    program = f"from drydock.migrate.install import *; install(None, {next_release.schemas!r})"
    params = rollout | {"install": shlex.join([sys.executable, "-c", program])}
    conn.execute("create index mine on drydock.worker (host)")
    with pytest.raises(DrydockError, match=r"index drydock\.mine is not part of a fresh install"):
        engine.run("upgrade-drydock", params, operator=Watcher(), dsn=dsn)
    conn.execute("drop index drydock.mine")
    assert engine.run("upgrade-drydock", params, operator=Watcher(), dsn=dsn).ok
    assert (QUEUE.installed(conn).version, retired_versions(conn)) == (QUEUE.version + 1, ["v1"])


def test_an_upgrade_under_running_workers_with_jobs_and_an_open_run(dsn, conn, rollout, old_worker, next_release):
    app, handled, release, stop_producing = App(), [], threading.Event(), threading.Event()
    app.job("quick")(lambda job: handled.append(job.id))
    app.job("slow")(lambda job: release.wait(120))

    def produce():
        with connect(dsn) as producer:
            producer.prepare_threshold = 0
            ids = []
            while not stop_producing.wait(0.005):
                ids.append(Jobs(producer).add("quick"))
            return ids

    assert engine.run("update-workers", rollout | {"deploy": "false"}, operator=Watcher(), dsn=dsn).status == "stopped"
    jobs = Jobs(conn)
    with Fleet(dsn, conn) as fleet, ThreadPoolExecutor() as pool:
        workers = [fleet(app, concurrency=4) for _ in range(2)]
        producing = pool.submit(produce)
        try:
            slow, tomorrow = jobs.add("slow"), jobs.add("quick", run_at="2999-01-01T00:00:00Z")
            wait_until(lambda: handled and jobs.get(slow, "status") == "running")
            assert [change.outcome for change in install(dsn, next_release.schemas)] == ["upgraded", "upgraded"]
            so_far = len(handled)
            wait_until(lambda: len(handled) > so_far + 20)
        finally:
            release.set()
            stop_producing.set()
        jobs.wait_for_count("completed", len(producing.result()) + 1)
        assert all(worker.is_alive() for worker in workers)
    assert sorted(handled) == producing.result()
    assert (jobs.get(tomorrow, "status"), scalar(conn, "select max(attempt) from drydock.jobs")) == ("scheduled", 1)
    assert engine.resume(None, {"deploy": rollout["deploy"]}, operator=Watcher(), dsn=dsn).ok
    assert is_enabled(conn)
