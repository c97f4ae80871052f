from functools import partial

import pytest
from psycopg.conninfo import make_conninfo

from drydock.checks.fleet.site import Pace, Shape
from drydock.db.connect import connect
from drydock.db.errors import IncompatibleSchemaError
from drydock.gate.node import NodeWorker
from drydock.migrate.install import apply_sql
from drydock.systems.pg_boss import PgBossTarget
from drydock.systems.pg_boss.sample import WORKER, PgBossFleet
from drydock.targets.model import Setting
from tests.gate.each_queue import IDLE, EachQueue
from tests.support.node import node_modules, on_node_path
from tests.support.waiting import scalar, wait_until

FENCE, UNLABELLED = Setting("enabled", "emails"), Setting("enabled", "default")
_CLIENT = """
    import assert from "node:assert/strict";
    export async function install({ PgBoss }, options) {
        const boss = await new PgBoss({ supervise: false, schedule: false, ...options }).start();
        const states = (ids) => Promise.all(ids.map(async (id) => (await boss.getJobById("mail", id)).state));
        %s
        await boss.stop();
    }
"""


@pytest.fixture(scope="module", autouse=True)
def _package():
    yield from on_node_path("pg-boss", "12.40.0")


@pytest.fixture
def client(tmp_path):
    """Runs JavaScript with a started `boss`, which has no label."""

    def run(dsn, code, **options):
        (script := tmp_path / "client.mjs").write_text(_CLIENT % code)
        NodeWorker(script, "pg-boss", "").install(dsn, **options)

    return run


def add_gate(conn, dsn):
    addition = (target := PgBossTarget(conn)).addition(None)
    apply_sql(dsn, addition.name, addition.sql)
    return target


class TestPgBoss(EachQueue):
    fleet_type = PgBossFleet

    @pytest.fixture
    def options(self, monkeypatch):
        """Sets those of worker.mjs."""
        return lambda **given: monkeypatch.setattr(PgBossFleet, "run_worker", partial(WORKER.work, **given))

    def test_a_job_that_expires_under_a_live_handler_leaves_the_drain_unknown(self, start, target, conn):
        conn.execute("select pgboss.create_queue('default', %s)", ['{"policy": "standard", "expireInSeconds": 1}'])
        fleet = start(IDLE)
        conn.execute("update pgboss.queue set retry_delay = 3600")
        fleet.hold_jobs(["emails"])
        target.write({FENCE: False}, "test", "")
        job = wait_until(lambda: scalar(conn, "select id::text from pgboss.job where state = 'retry'"))
        check = target.drained(["emails"], [])
        assert fleet.record.is_running(job) and not check.passed and list(check.doubts) == [f"of-job-{job}"]
        assert check.given(check.doubts).passed

    def test_so_does_one_that_the_supervisor_gives_up_on_or_that_is_cancelled(self, client, dsn, target):
        client(
            dsn,
            """
            await boss.createQueue("mail");
            const brief = { expireInSeconds: 1 };
            const jobs = [brief, { ...brief, retryLimit: 0 }, { heartbeatSeconds: 10 }, {}, {}];
            const ids = await Promise.all(jobs.map((each) => boss.send("mail", {}, each)));
            await boss.fetch("mail", { batchSize: 5 });
            await boss.cancel("mail", ids[3]);
            await boss.fail("mail", ids[4], new Error("An ordinary failure leaves no doubt."));
            await boss.getDb().executeSql(`update pgboss.job set started_on = now() - interval '20 seconds',
                heartbeat_on = now() - interval '20 seconds' where state = 'active'`);
            await boss.supervise("mail");
            assert.deepEqual(await states(ids), ["retry", "failed", "retry", "cancelled", "retry"]);
            """,
        )
        assert len(target.queues_drained(["mail"]).doubts) == 4

    def test_a_worker_that_has_long_been_too_busy_to_poll_is_not_silent(self, start, target, conn):
        start(Pace(jobs_per_second=0, concurrency=1)).hold_jobs(["emails"])
        conn.execute(f"update {target.description.gate}.seen set seen_at = now() - interval '10 minutes'")
        check = target.drained(["emails"], [])
        assert not check.passed and not check.doubts

    def test_a_partition_that_another_role_adds_later_is_fenced(self, client, dsn, conn, target, fork_server):
        role = f"{conn.info.dbname}_app"
        conn.execute(f"""
            create role {role} login password 'app'; grant all on schema pgboss to {role};
            grant all on all tables in schema pgboss to {role}; alter table pgboss.job owner to {role}""")
        target.write({UNLABELLED: False}, "test", "")
        client(
            make_conninfo(dsn, user=role, password="app"),
            """
            await boss.createQueue("late", { partition: true });
            await boss.send("late", {});
            assert.deepEqual(await boss.fetch("late"), []);
            """,
        )
        conn.execute(f"delete from pgboss.job; delete from {target.description.gate}.seen")
        # Its polls are seen only once the gate has been installed again. The manual says so.
        add_gate(conn, dsn)
        with PgBossFleet(fork_server, dsn, Shape(queues=("late",)), IDLE) as fleet:
            assert [worker.version for worker in target.workers()] == ["v1"]
            fleet.enqueue(fleet.lanes[0], {})
            self.finish(fleet)
        target.write({UNLABELLED: True}, "test", "")
        client(make_conninfo(dsn, user=role, password="app"), """await boss.deleteQueue("late");""")
        assert target.gate_rows("select * from <<gate>>.faults()") == []

    def test_an_instance_that_only_schedules_is_no_worker(self, client, dsn, target):
        target.write({UNLABELLED: False}, "test", "")
        client(
            dsn,
            """
            await boss.createQueue("mail");
            await boss.createQueue("__pgboss__send-it");
            await boss.send("__pgboss__send-it", { name: "mail", data: {}, options: {} });
            const scheduler = await new PgBoss({ supervise: false }).start();
            while (!(await boss.findJobs("mail")).length) await new Promise((resolve) => setTimeout(resolve, 20));
            await scheduler.stop();
            """,
        )
        assert target.workers() == [] and [queue.name for queue in target.queues()] == ["mail"]

    def test_the_restore_wakes_a_worker_that_would_not_poll(self, options, start, target, conn):
        options(poll=3600)
        fleet = start(Pace(jobs_per_second=0, concurrency=1))
        target.write({FENCE: False}, "test", "")
        # With no notification of its own.
        job = scalar(conn, "insert into pgboss.job (name) values ('default') returning id::text")
        target.write({FENCE: True}, "test", "")
        wait_until(lambda: fleet.record.has("finished", job))

    def test_a_pause_leaves_the_workers_other_queues_alone(self, fork_server, dsn, target):
        with PgBossFleet(fork_server, dsn, Shape(queues=("a", "b")), IDLE) as fleet:
            target.write({Setting("paused", "a"): True}, "test", "")
            [waiting], [job] = (fleet.enqueue(lane, {}) for lane in fleet.lanes)
            wait_until(lambda: fleet.record.has("finished", job))
            assert not fleet.record.has("started", waiting)

    def test_a_replayed_job_is_not_deleted_for_its_age(self, start, conn, target):
        fleet = start(Pace(jobs_per_second=0, workers=0))
        [job] = fleet.add_dead_jobs(fleet.lanes[0], 1)
        conn.execute(
            "update pgboss.job set start_after = now() - interval '15 days', keep_until = now() - interval '1 day'"
        )
        assert scalar(conn, f"select {target.description.gate}.put_back(%s, true)", job)
        assert scalar(conn, "select keep_until > now() + interval '13 days' from pgboss.job")

    @pytest.mark.parametrize("is_open", [True, False])
    def test_only_claims_are_changed(self, client, dsn, target, is_open):
        target.write({FENCE: is_open}, "test", "")
        client(
            dsn,
            f"""
            await boss.createQueue("mail");
            await boss.insert("mail", [{{}}, {{}}]);
            const [done, failed] = (await boss.fetch("mail", {{ batchSize: 2 }})).map((job) => job.id);
            await boss.getDb().executeSql("set application_name = 'emails@v1'");
            const sent = await boss.send("mail", {{}}, {{ singletonKey: "key" }});
            await boss.cancel("mail", sent);
            assert.deepEqual(await states([sent]), ["cancelled"]);
            await boss.resume("mail", sent);
            await boss.touch("mail", done);
            await boss.complete("mail", done);
            await boss.fail("mail", failed);
            assert.deepEqual(await states([sent, done, failed]), ["created", "completed", "retry"]);
            assert.equal((await boss.fetch("mail")).length, {int(is_open)});
            """,
            max=1,
        )

    def test_status_says_so_when_the_only_job_has_completed(self, client, dsn, conn, target, cli):
        client(
            dsn,
            """
            await boss.createQueue("mail");
            const job = await boss.send("mail", {});
            await boss.fetch("mail");
            await boss.complete("mail", job);
            """,
        )
        conn.execute(f"update {target.description.gate}.seen set seen_at = now() - interval '10 minutes'")
        assert "No job is waiting or running." in cli("status", "--target", "pg-boss").stdout

    def test_an_empty_queue_is_listed_while_its_worker_lives(self, start, target):
        fleet = start(IDLE)
        fleet.enqueue(fleet.lanes[0], {})
        self.finish(fleet)
        wait_until(lambda: [(queue.name, queue.counts) for queue in target.queues()] == [("default", {})])

    def test_an_unknown_shape_is_refused(self, conn, target):
        conn.execute("alter table pgboss.job rename started_on to began_on")
        with pytest.raises(IncompatibleSchemaError, match=r"does not know.*started_on"):
            target.require_installed()


def test_it_upgrades_itself_behind_a_closed_gate_in_a_schema_of_its_own(client, empty_dsn, cli, monkeypatch):
    schema = "jobs"
    with monkeypatch.context() as patch:
        patch.setenv("NODE_PATH", str(node_modules("pg-boss", "12.0.0")))
        client(
            empty_dsn,
            """await boss.createQueue("mail", { partition: true }); await boss.send("mail", {});""",
            schema=schema,
        )
    cli("install", "--target", "pg-boss")
    with connect(empty_dsn, purpose="test") as conn:
        (target := PgBossTarget(conn)).write({UNLABELLED: False}, "test", "")
        client(empty_dsn, """assert.deepEqual(await boss.fetch("mail"), []);""", schema=schema)
        assert scalar(conn, f"select version from {schema}.version") == 48
        cli("verify", "--target", "pg-boss")
        target.write({UNLABELLED: True}, "test", "")
        client(empty_dsn, """assert.equal((await boss.fetch("mail")).length, 1);""", schema=schema)
