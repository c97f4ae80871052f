"""What must hold on every queue behind a gate, with its real workers. A queue's test file subclasses `EachQueue`."""

import signal
import subprocess

import pytest

from drydock import engine
from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.site import Pace, Shape
from drydock.checks.rehearsal import judge
from drydock.checks.verify import verify
from drydock.db.errors import DrydockError
from drydock.engine.journal.overview import take_overview
from drydock.engine.journal.session import Session
from drydock.targets.model import Feature, Setting
from drydock.targets.registry import find_target
from tests.render.conftest import Psql
from tests.support.runs import Watcher
from tests.support.waiting import scalar, wait_until

UPDATE = {"function": "emails", "version": "v2"}
BUSY = Pace(jobs_per_second=60, longest_job=0.05)
IDLE = Pace(jobs_per_second=0)

# Its name sorts after the gate's, so it sees only the claims that the gate has let through.
_SLOW_CLAIMS = """
    create table public.slow_claims (at timestamptz);
    create function public.slow_claim() returns trigger language plpgsql as $$ begin
        if {claim} then
            perform pg_sleep(0.03);
            insert into public.slow_claims values (clock_timestamp());
        end if;
        return new;
    end $$;
    create trigger slow_claim before update on {table} for each row execute function public.slow_claim();
"""


class EachQueue:
    fleet_type = None
    history = "with waits"

    @pytest.fixture(scope="class")
    @classmethod
    def fork_server(cls):
        with open_fork_server([cls.fleet_type.__module__]) as running:
            yield running

    @pytest.fixture(scope="class")
    @classmethod
    def template(cls, server):
        name = f"gated_{cls.__name__.lower()}"
        cls.fleet_type.install(server.create_database(name), None)
        yield name
        server.drop_database(name)

    @pytest.fixture
    def dsn(self, new_database, template):
        return new_database(template)

    @pytest.fixture
    def target(self, conn):
        return find_target(self.fleet_type.target)(conn)

    @pytest.fixture
    def start(self, fork_server, dsn, request):
        """Starts a fleet, and stops it after the test."""

        def started(pace=BUSY, labelled=True):
            fleet = self.fleet_type(fork_server, dsn, Shape(), pace)
            fleet.is_labelled = labelled
            request.addfinalizer(fleet.__enter__().__exit__)
            return fleet

        return started

    def run(self, fleet, runbook, operator=None, **params):
        return engine.run(runbook, params, operator=operator or Watcher(), dsn=fleet.dsn, target=fleet.target)

    def finish(self, fleet):
        """Every job has run, once."""
        fleet.stop_traffic()
        fleet.wait_until(lambda: not fleet.record.tally().unfinished, "the backlog to be worked off")
        assert fleet.record.tally().run_twice == []

    def test_no_claim_commits_after_any_of_50_fences(self, start, target, conn):
        [table, *_] = scalar(conn, f"select tables from {target.description.gate}.installation")
        conn.execute(_SLOW_CLAIMS.format(claim=target.description.claim, table=table))
        fleet, flag = start(Pace(jobs_per_second=0, workers=2, concurrency=2)), Setting("enabled", "emails")
        claims = "select count(*) from public.slow_claims"
        for _ in range(50):
            before = scalar(conn, claims)
            fleet.enqueue(fleet.lanes[0], *[{}] * 4)
            target.write({flag: True}, "test", "")
            wait_until(lambda: self._is_claiming(target, conn) or scalar(conn, claims) > before)  # noqa: B023
            target.write({flag: False}, "test", "")
            at_the_fence = scalar(conn, claims)
            wait_until(lambda: target.drained(["emails"], []).passed and not self._is_claiming(target, conn))
            assert scalar(conn, claims) == at_the_fence > before

    def _is_claiming(self, target, conn):
        conn.execute(f"select {target.description.gate}.wake()")
        return scalar(
            conn, "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'"
        )

    def test_a_rollout_under_load_keeps_a_restarting_old_worker_out(self, start):
        fleet = start()
        fleet.keep_restarting_old_workers(0.3)
        fleet.hold_jobs(["emails"])
        outcome = self.run(
            fleet,
            "update-workers",
            Watcher(during={"drain": fleet.release_jobs}),
            deploy=fleet.deploy_command(),
            **UPDATE,
        )
        assert outcome.ok, outcome
        fleet.start_stray("emails")
        self.finish(fleet)
        assert list(judge.old_code(fleet)) == [] and fleet.record.tally().by_version["v2"]

    def test_a_rollout_without_labels_says_what_they_would_add(self, start):
        fleet = start(labelled=False)
        params = {"function": "default", "deploy": fleet.deploy_command()}
        advice = engine.preview("update-workers", params, dsn=fleet.dsn, target=fleet.target).warnings
        assert "FUNCTION@VERSION" in advice[0], advice
        outcome = self.run(fleet, "update-workers", Watcher(before={"restore": fleet.stop_strays}), **params)
        assert outcome.ok, outcome
        self.finish(fleet)
        assert list(judge.old_code(fleet)) == []

    def test_confirm_catches_a_label_that_did_not_reach_the_database(self, start):
        fleet = start(IDLE)
        fleet.is_labelled = False
        watcher = Watcher(before={"confirm": fleet.settle})
        failure = self.run(
            fleet, "update-workers", watcher, deploy=fleet.deploy_command(), confirm_timeout="0", **UPDATE
        ).failure
        assert failure.step_id == "confirm" and "has not reached the database" in " ".join(failure.details), failure
        assert engine.abort(operator=Watcher(), dsn=fleet.dsn).ok
        with pytest.raises(DrydockError, match="Workers without a label are claiming"):
            self.run(fleet, "update-workers", deploy="true", function="emails", version="v3")

    def test_an_abort_says_how_to_replace_workers_with_the_wrong_label(self, start):
        fleet = start(IDLE)
        given = {"deploy": fleet.deploy_command(), "confirm_timeout": "0", "function": "emails", "version": "v3"}
        assert not self.run(fleet, "update-workers", Watcher(before={"retire": fleet.settle}), **given).ok
        *_, left, advice = engine.abort(operator=Watcher(), dsn=fleet.dsn).state
        assert "v2, taking jobs (the run found v1)" in left
        assert advice.endswith(f"-p function=emails -p command=YOUR_RESTART_COMMAND --target {fleet.target}")

    def test_rolling_update_and_rollback(self, start, target):
        fleet = start()
        outcome = self.run(fleet, "rolling-update", deploy=fleet.deploy_command(), watch="200ms", **UPDATE)
        assert outcome.ok, outcome
        assert {each.label: each.retired for each in target.versions()} == {"v1": True, "v2": False}
        outcome = self.run(fleet, "rollback", deploy=fleet.deploy_command("v1"), function="emails", version="v1")
        assert outcome.ok, outcome
        assert {each.label: each.retired for each in target.versions()} == {"v1": False, "v2": True}
        self.finish(fleet)

    def test_a_maintenance_window_waits_for_the_running_job_and_wakes_the_workers(self, start, target):
        fleet = start(IDLE)
        fleet.hold_jobs(["emails"])
        window = {"queue": "default", "command": "true", "drain_timeout": "0"}
        assert self.run(fleet, "maintenance-window", **window).failure.step_id == "drain"
        fleet.release_jobs()
        fleet.enqueue(fleet.lanes[0], {})
        wait_until(lambda: target.queues_drained(["default"]).passed)
        assert [(queue.paused, queue.counts) for queue in target.queues() if queue.name == "default"] == [
            (True, {"ready": 1})
        ]
        assert engine.resume(operator=Watcher(), dsn=fleet.dsn).ok
        self.finish(fleet)

    def test_a_dead_workers_job_has_a_way_out(self, start, target):
        fleet = start(IDLE)
        fleet.hold_jobs(["emails"])
        [worker] = fleet.workers["emails", "v1"]
        worker.send_signal(signal.SIGKILL)
        target.write({Setting("enabled", "emails"): False}, "test", "")
        check = wait_until(lambda: (check := target.drained(["emails"], [])).doubts and check)
        assert not check.passed and check.given(check.doubts).passed
        outcome = self.run(fleet, "recover-stuck-jobs", running_for="1ms")
        assert outcome.ok, outcome
        assert target.drained(["emails"], []).passed
        assert sum(queue.counts.get("ready", 0) + queue.counts.get("scheduled", 0) for queue in target.queues()) == 1

    def test_dead_jobs_are_replayed(self, start, target):
        assert Feature.DEAD_JOBS in target.features
        fleet = start(IDLE)
        jobs = fleet.add_dead_jobs(fleet.lanes[0], 7)
        outcome = self.run(fleet, "replay-dead-jobs", queue="default", pause="0")
        assert outcome.ok, outcome
        assert all(fleet.record.has("finished", job) for job in jobs)

    def test_status_shows_how_the_queue_keeps_up(self, start, target):
        def health():
            with Session(fleet.dsn, fleet.target) as session:
                return take_overview(session).health["default"]

        fleet = start(IDLE)
        fleet.enqueue(fleet.lanes[0], {})
        self.finish(fleet)
        target.write({Setting("enabled", "emails"): False}, "test", "")
        wait_until(lambda: target.drained(["emails"], []).passed)
        fleet.enqueue(fleet.lanes[0], {})
        found = health()
        assert 0 < found.oldest_ready_seconds < 600
        if self.history:
            assert found.recent.completed_per_second == 1 / 60
            assert (found.recent.wait_seconds is not None) == (self.history == "with waits")
        else:
            assert found.recent is None

    def test_the_scripts_replay_and_recover(self, start, local_server, tmp_path):
        fleet = start(IDLE)
        psql, jobs = Psql(local_server.bindir / "psql", fleet.dsn, tmp_path), fleet.add_dead_jobs(fleet.lanes[0], 7)
        psql("replay-dead-jobs", target=fleet.target, queue="default", pause="0")
        assert all(fleet.record.has("finished", job) for job in jobs)
        psql("recover-stuck-jobs", target=fleet.target, running_for="1h")

    @pytest.mark.parametrize("runbook", ["canary", "retire-function", "restart-workers"])
    def test_what_it_cannot_do_is_refused(self, start, runbook):
        params = UPDATE | {"deploy": "true"} if runbook == "canary" else {"function": "default"}
        fleet = start(Pace(jobs_per_second=0, workers=0))
        with pytest.raises(DrydockError, match=r"which has no|cannot be told to exit"):
            self.run(fleet, runbook, **params)

    def test_the_script_rolls_out(self, start, target, local_server, tmp_path):
        fleet = start()
        psql = Psql(local_server.bindir / "psql", fleet.dsn, tmp_path)
        psql("update-workers", target=fleet.target, deploy=fleet.deploy_command(), **UPDATE)
        self.finish(fleet)
        assert list(judge.old_code(fleet)) == [] and target.functions()[1].enabled

    def test_uninstall_leaves_the_schema_as_it_was(self, new_database, local_server, cli):
        def dump():
            command = [local_server.bindir / "pg_dump", "--schema-only", "--exclude-schema=drydock_ops", "-d", dsn]
            return [line for line in subprocess.check_output(command, text=True).splitlines() if "restrict" not in line]

        self.fleet_type.install_queue(dsn := new_database())
        options, before = ("--target", self.fleet_type.target, "--dsn", dsn), dump()
        assert f"install --target {self.fleet_type.target}" in cli("status", "--dsn", dsn, expect=2).stderr
        assert "the trigger" in cli("install", "--dry-run", *options).stdout and dump() == before
        cli("install", *options), cli("verify", *options)
        assert dump() != before
        cli("uninstall", "--yes", *options)
        assert dump() == before

    def test_a_gate_that_was_disabled_is_found_and_put_back(self, start, target, conn, cli):
        fleet, gate = start(Pace(jobs_per_second=0, workers=0)), target.description.gate
        table = scalar(conn, f"select tables from {gate}.installation")[-1]
        conn.execute(f"alter table {table} disable trigger {gate}")
        with Session(fleet.dsn, fleet.target) as session:
            assert [finding.check for finding in verify(session) if finding.fails] == ["gate"]
        with pytest.raises(DrydockError, match="has been disabled"):
            self.run(fleet, "update-workers", function="default", deploy="true")
        cli("install", "--target", fleet.target), cli("verify", "--target", fleet.target)

    def test_the_quick_rehearsal_passes(self, cli):
        assert "passed" in cli("rehearse", "update-workers", "--quick", "--target", self.fleet_type.target).stdout
