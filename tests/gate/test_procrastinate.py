import asyncio
from functools import partial
from pathlib import Path

import procrastinate
import pytest
from procrastinate.jobs import Status
from procrastinate.schema import SchemaManager
from psycopg.conninfo import make_conninfo

from drydock.checks.fleet.site import Shape
from drydock.db.connect import connect
from drydock.systems.procrastinate.sample import ProcrastinateFleet
from drydock.targets.model import Setting, Verdict
from drydock.targets.registry import find_target
from tests.gate.each_queue import IDLE, EachQueue
from tests.support.waiting import scalar, wait_until

FENCE = Setting("enabled", "emails")
MIGRATIONS = sorted((Path(procrastinate.__file__).parent / "sql" / "migrations").glob("*.sql"))


class SleepyFleet(ProcrastinateFleet):
    """Its workers ask only when they are notified."""

    run_worker = staticmethod(partial(ProcrastinateFleet.run_worker, fetch_job_polling_interval=3600))


def call(dsn, work, label="app"):
    """Awaits `work(job_manager)`."""

    async def called():
        connector = procrastinate.PsycopgConnector(conninfo=make_conninfo(dsn, application_name=label), min_size=1)
        async with procrastinate.App(connector=connector).open_async() as app:
            return await work(app.job_manager)

    return asyncio.run(called())


def defer(manager):
    job = procrastinate.jobs.Job(queue="default", task_name="sample", lock=None, queueing_lock=None)
    return manager.defer_job_async(job)


async def fetch(manager):
    return await manager.fetch_job(None, await manager.register_worker())


def statuses(conn):
    return scalar(conn, "select array_agg(status::text order by id) from procrastinate_jobs")


class TestProcrastinate(EachQueue):
    fleet_type = ProcrastinateFleet

    def test_the_demo(self, cli):
        assert "No job was lost" in cli("demo", "--target", "procrastinate").stdout

    @pytest.mark.parametrize("is_pruned", [False, True])
    def test_a_stalled_job_retried_under_a_live_handler_is_unknown(self, start, dsn, conn, target, is_pruned):
        async def retry_stalled(manager):
            if is_pruned:
                await manager.prune_stalled_workers(30)
            [job] = await manager.get_stalled_jobs()
            await manager.retry_job(job)
            return job.id

        fleet = start(IDLE)
        fleet.hold_jobs(["emails"])
        target.write({FENCE: False}, "test", "")
        conn.execute("update procrastinate_workers set last_heartbeat = now() - interval '1 minute'")
        job = call(dsn, retry_stalled)
        conn.execute("update procrastinate_workers set last_heartbeat = now()")
        check = target.drained(["emails"], [])
        assert fleet.record.is_running(job) and statuses(conn) == ["todo"]
        assert check.verdict == Verdict.UNKNOWN and check.given([f"of-job-{job}"]).passed

    def test_recovering_the_job_of_a_stalled_worker_ends_the_doubt(self, start, dsn, conn, target):
        fleet = start(IDLE)
        target.write({FENCE: False}, "test", "")
        call(dsn, defer), call(dsn, fetch)
        conn.execute("update procrastinate_workers set last_heartbeat = now() - interval '1 minute'")
        assert target.queues_drained(["default"]).verdict == Verdict.UNKNOWN
        assert self.run(fleet, "recover-stuck-jobs").ok
        assert target.queues_drained(["default"]).passed and statuses(conn) == ["todo"]

    @pytest.mark.parametrize("is_open", [True, False])
    def test_its_own_api_is_unchanged(self, dsn, conn, target, is_open):
        async def use(manager):
            done, retried, aborted = [await defer(manager) and await fetch(manager) for _ in range(3)]
            target.write({FENCE: is_open}, "test", "")
            await manager.finish_job(done, Status.SUCCEEDED, delete_job=False)
            await manager.retry_job(retried)
            assert await manager.cancel_job_by_id_async(aborted.id, abort=True)
            await manager.finish_job(aborted, Status.ABORTED, delete_job=False)
            assert await manager.cancel_job_by_id_async((await defer(manager)).id)
            assert await manager.cancel_job_by_id_async((await defer(manager)).id, delete_job=True)

        call(dsn, use, "emails@v1")
        assert statuses(conn) == ["succeeded", "todo", "aborted", "cancelled"]
        assert target.drained(["emails"], []).passed and bool(call(dsn, fetch, "emails@v1")) == is_open

    def test_a_job_that_failed_after_an_abort_is_replayed(self, start, conn):
        fleet = start(IDLE)
        [job] = fleet.add_dead_jobs(fleet.lanes[0], 1)
        conn.execute("update procrastinate_jobs set abort_requested = true")
        assert self.run(fleet, "replay-dead-jobs", queue="default", pause="0").ok and fleet.record.has("finished", job)

    def test_a_schema_is_honoured_and_workers_are_woken_without_a_poll(self, new_database, fork_server, cli):
        in_schema = make_conninfo(dsn := new_database(), options="-c search_path=jobs")
        with connect(dsn, purpose="test") as conn:
            conn.execute(f"create schema jobs; set search_path = jobs; {SchemaManager.get_schema()}")
            conn.execute("reset search_path")
            assert "jobs.procrastinate_jobs" in cli("install", "--target", "procrastinate", "--dsn", dsn).stdout
            target = find_target("procrastinate")(conn)
            target.write({FENCE: False}, "test", "")
            job = call(in_schema, defer).id
            with SleepyFleet(fork_server, in_schema, Shape(), IDLE) as fleet:
                assert target.drained(["emails"], []).passed and not fleet.record.has("started", job)
                target.write({FENCE: True}, "test", "")
                wait_until(lambda: fleet.record.has("finished", job))

    def test_it_is_refused_before_3_1_and_migrates_from_there_with_the_gate_in_place(self, empty_dsn, cli):
        def migrate(since, before):
            for path in (path for path in MIGRATIONS if since <= path.name < before):
                conn.execute(path.read_text())

        with connect(empty_dsn, purpose="test") as conn:
            migrate("00", "03.01")
            assert "has no column worker_id" in cli("install", "--target", "procrastinate", expect=2).stderr
            migrate("03.01", "03.02")
            cli("install", "--target", "procrastinate")
            find_target("procrastinate")(conn).write({FENCE: False}, "test", "")
            migrate("03.02", "99")
        assert call(empty_dsn, defer) and not call(empty_dsn, fetch, "emails@v1") and call(empty_dsn, fetch)
