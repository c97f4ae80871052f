import json
import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from drydock import engine
from drydock.checks.demo import count_jobs
from drydock.checks.fleet.base import Fleet
from drydock.checks.fleet.site import Pace
from drydock.processes.tree import is_running
from drydock.systems.native.fleet import NativeFleet
from tests.support.pgflow import migrations_folder
from tests.support.runs import Watcher, write_runbook
from tests.support.waiting import scalar, wait_until


def rollout(fleet, operator, runbook="update-workers", **options):
    params = {"function": "emails", "version": "v2", "deploy": fleet.deploy_command()}
    outcome = engine.run(runbook, params, operator=operator, dsn=fleet.dsn, **options)
    assert outcome.ok, outcome
    return outcome


def await_old_workers(fleet, number):
    """That many more old workers start and register."""
    registered = "select count(*) from drydock.worker where version = 'v1'"
    before = scalar(fleet.conn, registered)
    wait_until(lambda: scalar(fleet.conn, registered) >= before + number)


def test_the_demo_counts_every_job_and_ignores_the_configured_database(cli, tmp_path):
    nowhere = f"postgresql:///none?host={tmp_path}"
    shown = json.loads(cli("demo", "--json", env={"DRYDOCK_DSN": nowhere, "DATABASE_URL": nowhere}).stdout)
    assert shown["ok"] and shown["run"]["status"] == "succeeded"
    assert shown["enqueued"] == shown["completed"] == sum(shown["completed_by_version"].values()) > 100
    assert shown["completed_by_version"].keys() == {"v1", "v2"}
    assert shown["lost"] == shown["run_twice"] == shown["started_by_old_code_after_fence"] == 0


def test_the_demo_runs_on_another_targets_fleet(cli):
    shown = json.loads(cli("demo", "--target", "pgflow", "--migrations", migrations_folder(), "--json").stdout)
    assert shown["ok"] and shown["cutoff"] == "drain" and shown["completed_by_version"].keys() == {"v1", "v2"}


def test_any_fleet_can_keep_restarting_old_workers(fork_server, dsn):
    with NativeFleet(fork_server, dsn) as fleet:
        Fleet.keep_restarting_old_workers(fleet)
        rollout(fleet, Watcher())
        await_old_workers(fleet, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_demo_leaves_no_process_and_no_file(cli, local_server, number):
    # Not under tmp_path, which is too long for a socket and closed to the server's account.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o1777)
        demo = cli.start("demo", env={"TMPDIR": name})
        demo.wait_for_output("is up")
        [pid_file] = folder.glob("*/data/postmaster.pid")
        server = psutil.Process(int(pid_file.read_text().split()[0]))
        family = [server, *psutil.Process(demo.pid).children(recursive=True)]
        assert len(family) >= 6 and len(list(folder.iterdir())) == 2

        os.killpg(demo.pid, number)

        assert demo.wait() != 0
        wait_until(lambda: not any(map(is_running, family)))
        assert not list(folder.iterdir())
        assert "Traceback" not in demo.output


def test_old_workers_restarted_every_100_ms_claim_neither_after_the_fence_nor_after_the_restore(fork_server, dsn):
    with NativeFleet(fork_server, dsn, pace=Pace(jobs_per_second=200, longest_job=0.02)) as fleet:
        fleet.keep_restarting_old_workers(every=0.1)
        waits = dict.fromkeys(
            ("fence", "deprecate", "deploy", "restore", "confirm"), lambda: await_old_workers(fleet, 2)
        )
        outcome = rollout(fleet, Watcher(before=waits))
        await_old_workers(fleet, 3)
        fleet.stop_traffic()
        wait_until(lambda: not scalar(fleet.conn, "select count(*) from drydock.jobs where not finished"))

        counts = count_jobs(fleet, outcome.run_id)
        late_claims = """
            select count(*) from drydock.attempts
            where claimed_version = 'v1' and claimed_at > (select finished_at from drydock_ops.steps where id = 'fence')
        """
        assert scalar(fleet.conn, late_claims) == 0
        assert counts.are_right and counts.completed_by_version.keys() == {"v1", "v2"}, counts


def test_the_counts_show_old_code_and_a_lost_job_among_real_worker_commands(fork_server, dsn, tmp_path):
    runbook = write_runbook(
        tmp_path,
        """
        params: {function: {type: function}, version: {type: version}, deploy: {type: command}}
        steps:
          - {id: fence, set_enabled: {function: "{{ function }}", value: false}}
          - {id: lose, wait: "select exists (select from drydock.jobs where status = 'ready')"}
          - sql: delete from drydock.live_job where id = (select max(id) from drydock.live_job where state = 'ready')
          - {id: unfence, set_enabled: {function: "{{ function }}", value: true}}
        """,
    )
    with NativeFleet(fork_server, dsn, pace=Pace(commands=True)) as fleet:
        pid = scalar(fleet.conn, "select pid from drydock.workers")
        assert psutil.Process(pid).cmdline()[3:5] == ["drydock", "worker"]
        outcome = rollout(fleet, Watcher(), runbook, lint=False)
        fleet.offer_jobs_to_old_code("emails")
        counts = count_jobs(fleet, outcome.run_id)
    assert counts.lost == 1 and counts.started_by_old_code_after_fence > 0 and not counts.are_right
