"""The conformance tests. Subclass `Conformance` as `TestSomething`, and set `rig_type`."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar

import pytest

from drydock.checks.conformance.rig import FUNCTION, Rig
from drydock.db.connect import connect
from drydock.db.errors import IncompatibleSchemaError, InvalidInputError
from drydock.db.server import Server
from drydock.engine import api
from drydock.engine.execution.outcome import Outcome
from drydock.engine.language.project import CommandEnvironment
from drydock.engine.steps import events
from drydock.engine.steps.inherited import stray_variables
from drydock.engine.steps.operator import Operator
from drydock.migrate.install import install
from drydock.polling import looks
from drydock.targets.base import Target
from drydock.targets.model import Feature, Reading, Setting
from drydock.targets.registry import find_target

_ENABLED = Setting("enabled", FUNCTION)
_IS_WAITED_FOR = "select from pg_locks where not granted and pg_backend_pid() = any(pg_blocking_pids(pid))"


class Conformance:
    rig_type: ClassVar[type[Rig]]

    @pytest.fixture(scope="class")
    @classmethod
    def template(cls, drydock_server: Server) -> Iterator[str]:
        dsn = drydock_server.create_database(name := f"conformance_{uuid.uuid4().hex}")
        cls.rig_type.install(dsn)
        install(dsn, find_target(cls.rig_type.target).schemas)
        yield name
        drydock_server.drop_database(name)

    @pytest.fixture
    def dsn(self, drydock_server: Server, template: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
        dsn = drydock_server.create_database(f"{template}_copy", template)
        # A run is refused if its commands would inherit the way to another database.
        for name in dict(stray_variables(dsn, CommandEnvironment())):
            monkeypatch.delenv(name)
        yield dsn
        drydock_server.drop_database(f"{template}_copy")

    @pytest.fixture
    def rig(self, dsn: str) -> Iterator[Rig]:
        with connect(dsn, purpose="conformance") as conn:
            rig = self.rig_type(conn)
            rig.start_worker("v1")
            yield rig

    @pytest.fixture
    def target(self, rig: Rig) -> Target:
        return find_target(rig.target)(rig.conn)

    def test_it_refuses_a_database_without_its_queue(self, drydock_server: Server) -> None:
        dsn = drydock_server.create_database(f"conformance_{uuid.uuid4().hex}")
        with connect(dsn) as conn, pytest.raises(IncompatibleSchemaError):
            find_target(self.rig_type.target)(conn).require_installed()

    def test_it_describes_the_fleet_in_a_read_only_transaction(self, rig: Rig, target: Target) -> None:
        rig.start_job()
        with rig.conn.transaction():
            rig.conn.execute("set transaction read only")
            target.require_installed()
            assert [(each.name, each.enabled) for each in target.functions()] == [(FUNCTION, True)]
            (worker,) = target.workers()
            assert (worker.function, worker.alive, worker.running) == (FUNCTION, True, 1)
            assert target.workers(["another"]) == []
            assert {each.name: each.counts["running"] for each in target.queues()} == dict.fromkeys(worker.queues, 1)
            assert target.drained([FUNCTION], []).remaining in (1, None)
            assert worker.name in "".join(target.diagnose([FUNCTION]))

    def test_it_refuses_an_unknown_function(self, target: Target) -> None:
        with pytest.raises(InvalidInputError, match=FUNCTION):
            target.read([Setting("enabled", "email")])

    def test_a_write_commits_with_its_caller(self, rig: Rig, target: Target) -> None:
        with rig.conn.transaction(force_rollback=True):
            _write(target, False)
            found = _read(target)
            assert found.value is False
            assert not rig.names_writers or (found.changed_by, found.reason) == ("ada", "an incident")
        assert _read(target).value is True

    def test_every_write_to_a_fence_changes_its_revision(self, rig: Rig, target: Target) -> None:
        revisions = {_read(target).revision}
        for in_sql in (False, False, True):
            rig.disable_in_sql() if in_sql else _write(target, False)
            revisions.add(_read(target).revision)
        assert len(revisions) == 4 and _read(target).changed_by != "ada"

    def test_the_queues_own_routine_does_not(self, rig: Rig, target: Target) -> None:
        before = _read(target)
        rig.do_routine_writes()
        assert _read(target) == before

    def test_a_locked_setting_holds_other_writers_off(self, dsn: str, rig: Rig, target: Target) -> None:
        with connect(dsn) as other, ThreadPoolExecutor() as pool:
            with rig.conn.transaction():
                target.read([_ENABLED], lock=True)
                writing = pool.submit(_write, type(target)(other), False)
                assert any(writing.done() or rig.conn.execute(_IS_WAITED_FOR).rowcount for _ in looks(60, 0.01))
                assert not writing.done() and _read(target).value is True
            writing.result()
        assert _read(target).value is False

    def test_a_drain_waits_for_running_jobs_only(self, rig: Rig, target: Target) -> None:
        rig.start_job()
        _write(target, False)
        (worker,) = target.workers()
        deprecation = target.deprecate([FUNCTION])
        assert deprecation["workers"] == [worker.id]
        rig.heartbeat()
        assert not target.drained([FUNCTION], [deprecation]).passed
        rig.finish_job()
        assert target.drained([FUNCTION], [deprecation]).passed

    def test_only_a_live_worker_that_was_heard_confirms(self, rig: Rig, target: Target) -> None:
        [(since,)] = rig.conn.execute("select clock_timestamp()")
        assert not target.confirmed(FUNCTION, None, since).passed
        rig.heartbeat()
        assert target.confirmed(FUNCTION, None, since).passed
        target.deprecate([FUNCTION])
        rig.heartbeat()
        assert not target.confirmed(FUNCTION, None, since).passed

    @pytest.mark.parametrize("enabled", [True, False])
    def test_update_workers_ends_as_it_began(self, dsn: str, rig: Rig, target: Target, enabled: bool) -> None:
        _write(target, enabled)
        outcome = _roll_out(dsn, rig)
        assert outcome.ok and _read(target).value is enabled, outcome

    def test_a_failed_deploy_keeps_the_fence_and_abort_lifts_it(self, dsn: str, rig: Rig, target: Target) -> None:
        failure = _roll_out(dsn, rig, deploy="false").failure
        assert failure and failure.step_id == "deploy" and _read(target).value is False
        assert api.abort(operator=Operator(yes=True), dsn=dsn).status == "aborted"
        assert _read(target).value is True

    def test_an_abort_ends_behind_a_fence_only_for_a_known_writer(self, dsn: str, rig: Rig, target: Target) -> None:
        _roll_out(dsn, rig, deploy="false")
        rig.disable_in_sql()
        outcome, found = api.abort(operator=Operator(yes=True), dsn=dsn), _read(target)
        assert (outcome.status, found.value) == ("aborted" if found.changed_by else "aborting", False)

    def test_a_function_disabled_during_the_run_is_not_enabled(self, dsn: str, rig: Rig, target: Target) -> None:
        failure = _roll_out(dsn, rig, meanwhile=lambda: _write(target, False)).failure
        assert failure and _read(target).value is False
        assert not rig.names_writers or "by ada" in failure.message

    def test_a_step_is_refused_where_its_feature_is_lacking(self, dsn: str, target: Target, tmp_path: Path) -> None:
        queue = next(iter(target.workers()[0].queues), "default")
        runbook = tmp_path / "pause.yaml"
        runbook.write_text(f"name: pause\nsummary: Pause.\nsteps:\n  - record: {{queue: {queue}}}\n")
        lacking = Feature.PAUSING not in target.features
        with pytest.raises(InvalidInputError, match="no way to pause") if lacking else nullcontext():
            assert api.run(runbook, operator=Operator(yes=True), dsn=dsn, target=target.name).ok


def _read(target: Target) -> Reading:
    return target.read([_ENABLED])[_ENABLED]


def _write(target: Target, enabled: bool) -> None:
    with target.conn.transaction():
        target.write({_ENABLED: enabled}, "ada", "an incident")


def _roll_out(dsn: str, rig: Rig, deploy: str = "true", meanwhile: Callable[[], None] = lambda: None) -> Outcome:
    """A worker reports while a step waits. The new one starts when the first step after the deploy has to wait."""
    due: list[str] = []

    class Platform(Operator):
        def notify(self, event: events.Event) -> None:
            if event == events.StepUnderway("deploy"):
                due.append("v2")
                meanwhile()
            elif isinstance(event, events.StepProgress):
                if due:
                    rig.start_worker(due.pop())
                rig.heartbeat()

    params = {"function": FUNCTION, "version": "v2", "deploy": deploy, "drain_timeout": "30s", "confirm_timeout": "30s"}
    return api.run("update-workers", params, operator=Platform(yes=True), dsn=dsn, target=rig.target)
