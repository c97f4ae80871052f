"""What the engine relies on, of every target. To cover another, write a rig for it and add it to `rig`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from drydock import engine
from drydock.db.connect import connect
from drydock.db.errors import IncompatibleSchemaError, InvalidInputError
from drydock.targets.model import Feature, Setting
from drydock.targets.registry import find_target
from tests.support import runs
from tests.support.pgflow_site import Site
from tests.support.runs import SqlWorker, Watcher, write_runbook
from tests.support.waiting import scalar, wait_until_blocked_by

ENABLED = Setting("enabled", "emails")


class NativeRig:
    """A function `emails` with one worker, which moves only when it is told to."""

    name = "native"

    def __init__(self, dsn, conn, folder):
        self.dsn, self.conn, self.marker = dsn, conn, folder / "deployed"
        self.worker = SqlWorker(conn)

    def start_a_job(self):
        runs.enqueue(self.conn)
        (job,) = self.worker.claim()
        return job

    def finish(self, job):
        self.worker.complete(job)

    def heartbeat(self):
        self.worker.heartbeat()

    def set_enabled_in_sql(self, enabled):
        self.conn.execute("update drydock.worker_functions set enabled = %s", [enabled])

    def do_routine_writes(self):
        SqlWorker(self.conn).heartbeat()

    def platform(self):
        """Starts a worker of the new code once `marker` exists."""
        return runs.replacement_when(self.dsn, self.marker)


class PgflowRig:
    name = "pgflow"

    def __init__(self, dsn, conn, folder):
        self.site = Site(dsn, conn, folder)
        self.dsn, self.conn, self.marker = dsn, conn, self.site.marker
        self.site.add(debounce="6s")
        self.worker = self.site.worker()
        self.finish, self.heartbeat = self.worker.finish, self.worker.heartbeat
        self.set_enabled_in_sql = self.site.set_enabled

    def start_a_job(self):
        self.site.start_flow()
        return self.worker.poll()[0]

    def do_routine_writes(self):
        self.site.age(7)
        assert self.site.tick()
        self.conn.execute("select pgflow.track_worker_function('emails')")

    def platform(self):
        self.conn.execute("update pgflow.worker_functions set debounce = '1 second'")
        return self.site.hosting(traffic=False)


@pytest.fixture(params=["native", "pgflow 0.14", "pgflow 0.18"])
def rig(request, new_database, tmp_path):
    name, _, schema = request.param.partition(" ")
    get = request.getfixturevalue
    dsn = new_database(get("pgflow_template")(schema) if schema else get("installed_template"))
    with connect(dsn, purpose="test") as conn:
        yield {"native": NativeRig, "pgflow": PgflowRig}[name](dsn, conn, tmp_path)


@pytest.fixture
def target(rig):
    return find_target(rig.name)(rig.conn)


def read(target):
    return target.read([ENABLED])[ENABLED]


def write(target, value):
    with target.conn.transaction():
        target.write({ENABLED: value}, "ada", "an incident")


def roll_out(rig, operator=None, **params):
    """The old worker reports once it has been deprecated, as a real one would."""
    operator = operator or Watcher()
    operator.during["drain"] = rig.heartbeat
    given = {"function": "emails", "version": "v2", "deploy": f"touch {rig.marker}"} | params
    return engine.run("update-workers", given, operator=operator, dsn=rig.dsn, target=rig.name)


@pytest.mark.parametrize("name", ["native", "pgflow"])
def test_it_refuses_a_database_without_its_queue(name, empty_dsn):
    with connect(empty_dsn) as conn, pytest.raises(IncompatibleSchemaError):
        find_target(name)(conn).require_installed()


def test_it_describes_the_fleet_in_a_read_only_transaction(rig, target):
    rig.start_a_job()
    with rig.conn.transaction():
        rig.conn.execute("set transaction read only")
        target.require_installed()
        assert [(each.name, each.enabled) for each in target.functions()] == [("emails", True)]
        (worker,) = target.workers()
        assert (worker.function, worker.alive, worker.running) == ("emails", True, 1)
        assert target.workers(["another"]) == []
        assert [(queue.name, queue.counts["running"]) for queue in target.queues()] == [(worker.queues[0], 1)]
        assert target.drained(["emails"], []).remaining == 1
        assert worker.name in "".join(target.diagnose(["emails"]))
        assert bool(target.versions()) == (Feature.VERSIONS in target.features)


def test_it_refuses_an_unknown_function(target):
    with pytest.raises(InvalidInputError, match="Did you mean emails"):
        target.read([Setting("enabled", "email")])


def test_a_write_is_attributed_and_commits_with_its_caller(rig, target):
    with rig.conn.transaction(force_rollback=True):
        write(target, False)
        found = read(target)
        assert (found.value, found.changed_by, found.reason) == (False, "ada", "an incident")
    assert read(target).value is True


def test_every_write_to_a_fence_changes_its_revision(rig, target):
    revisions = [read(target).revision]
    for change in (lambda: write(target, False), lambda: write(target, False), lambda: rig.set_enabled_in_sql(False)):
        change()
        revisions.append(read(target).revision)
    assert len(set(revisions)) == 4 and read(target).changed_by != "ada"


def test_the_queues_own_routine_does_not(rig, target):
    before = read(target)
    rig.do_routine_writes()
    assert read(target) == before


def test_a_locked_setting_holds_other_writers_off(rig, target):
    with connect(rig.dsn) as other, connect(rig.dsn) as observer, ThreadPoolExecutor() as pool:
        with rig.conn.transaction():
            target.read([ENABLED], lock=True)
            writing = pool.submit(write, type(target)(other), False)
            wait_until_blocked_by(observer, rig.conn)
            assert read(target).value is True
        writing.result()
    assert read(target).value is False


def test_a_drain_waits_for_running_jobs_only(rig, target):
    job = rig.start_a_job()
    write(target, False)
    deprecation = target.deprecate(["emails"])
    assert deprecation["workers"] == [str(rig.worker.id)]
    rig.heartbeat()
    assert not target.drained(["emails"], [deprecation]).passed
    rig.finish(job)
    assert target.drained(["emails"], [deprecation]).passed


def test_only_a_live_worker_that_was_heard_confirms(rig, target):
    since = scalar(rig.conn, "select clock_timestamp()")
    assert not target.confirmed("emails", None, since).passed
    rig.heartbeat()
    assert target.confirmed("emails", None, since).passed
    target.deprecate(["emails"])
    rig.heartbeat()
    assert not target.confirmed("emails", None, since).passed


@pytest.mark.parametrize("enabled", [True, False])
def test_update_workers_ends_as_it_began(rig, target, enabled):
    write(target, enabled)
    with contextlib.ExitStack() as stack:
        outcome = roll_out(rig, Watcher(before={"confirm": lambda: stack.enter_context(rig.platform())}))
    assert outcome.ok, outcome
    assert rig.marker.exists() and read(target).value is enabled


def test_a_failed_deploy_keeps_the_fence_and_abort_lifts_it(rig, target):
    assert roll_out(rig, deploy="false").failure.step_id == "deploy"
    assert read(target).value is False
    assert engine.abort(operator=Watcher(), dsn=rig.dsn).status == "aborted"
    assert read(target).value is True


def test_an_abort_ends_behind_a_fence_only_for_a_known_writer(rig, target):
    roll_out(rig, deploy="false")
    schema = {"native": "drydock", "pgflow": "pgflow"}[target.name]
    target.conn.execute(f"update {schema}.worker_functions set enabled = false")
    outcome = engine.abort(operator=Watcher(), dsn=rig.dsn)
    assert (outcome.status, read(target).value) == ("aborted" if read(target).changed_by else "aborting", False)


def test_a_function_disabled_during_the_run_is_not_enabled_unasked(rig, target):
    outcome = roll_out(rig, Watcher(during={"deploy": lambda: write(target, False)}))
    assert "by ada" in outcome.failure.message and read(target).value is False


def test_a_step_is_refused_where_its_feature_is_lacking(rig, target, tmp_path):
    body = f"summary: Pause.\nsteps:\n  - id: record\n    record: {{queue: {target.workers()[0].queues[0]}}}\n"
    lacking = Feature.PAUSING not in target.features
    with pytest.raises(InvalidInputError, match="no way to pause") if lacking else contextlib.nullcontext():
        assert engine.run(write_runbook(tmp_path, body), operator=Watcher(), dsn=rig.dsn, target=rig.name).ok
