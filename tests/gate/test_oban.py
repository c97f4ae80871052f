"""Oban needs Python 3.12, so it is imported only where it is used."""

import asyncio
from functools import partial

import pytest
from psycopg_pool import AsyncConnectionPool

from drydock.checks.fleet.site import Shape
from drydock.db.connect import connect
from drydock.gate.fleet import imported
from drydock.systems.oban.sample import ObanFleet
from drydock.targets.model import Setting, Verdict
from drydock.targets.registry import find_target
from tests.gate.each_queue import IDLE, EachQueue
from tests.support.waiting import scalar, wait_until

FENCE = Setting("enabled", "emails")


def tuned(**options):
    class TunedFleet(ObanFleet):
        run_worker = staticmethod(partial(ObanFleet.run_worker, **options))

    return TunedFleet


def call(dsn, work, label="app"):
    """Awaits `work(oban)` on an instance that runs no queue."""

    async def called():
        async with AsyncConnectionPool(dsn, min_size=1, kwargs={"application_name": label}, open=False) as pool:
            return await work(imported("oban").Oban(pool=pool))

    return asyncio.run(called())


def enqueue(dsn, label="app", **options):
    return call(dsn, lambda oban: oban.enqueue(imported("oban").Job("sample.Job", **options)), label).id


def states(conn):
    return scalar(conn, "select array_agg(state::text order by id) from oban_jobs")


class TestOban(EachQueue):
    fleet_type = ObanFleet

    @pytest.mark.parametrize(("attempts", "state"), [(20, "available"), (1, "discarded")])
    def test_a_job_rescued_under_a_live_handler_is_unknown(self, start, conn, target, attempts, state):
        self.fleet_type = tuned(lifeline={"interval": 0.05})
        fleet = start(IDLE)
        fleet.hold_jobs(["emails"])
        target.write({FENCE: False}, "test", "")
        aged = "update oban_jobs set attempted_at = attempted_at - interval '1 hour', max_attempts = %s returning id"
        job = scalar(conn, aged, attempts)
        wait_until(lambda: states(conn) == [state])
        check = target.drained(["emails"], [])
        assert fleet.record.is_running(job)
        assert check.verdict == Verdict.UNKNOWN and check.given([f"of-job-{job}"]).passed

    def test_a_prefix_is_honoured_and_workers_are_woken_without_a_poll(self, new_database, fork_server, cli):
        with connect(dsn := new_database(), purpose="test") as conn:
            conn.execute(f"create schema jobs; {imported('oban.schema').install_sql('jobs')}")
            cli("install", "--target", "oban", "--dsn", dsn)
            target, fleet_type = find_target("oban")(conn), tuned(prefix="jobs", stager={"interval": 3600})
            target.write({FENCE: False}, "test", "")
            with fleet_type(fork_server, dsn, Shape(queues=("mail",)), IDLE) as fleet:
                job = scalar(
                    conn, "insert into jobs.oban_jobs (queue, worker) values ('mail', 'sample.Job') returning id"
                )
                assert [queue.counts for queue in target.queues()] == [{"ready": 1}]
                target.write({FENCE: True}, "test", "")
                wait_until(lambda: fleet.record.has("finished", job))

    @pytest.mark.parametrize("is_open", [True, False])
    def test_its_own_api_is_unchanged(self, start, dsn, conn, target, is_open):
        fleet = start(IDLE)
        fleet.hold_jobs(["emails"])
        target.write({FENCE: is_open}, "test", "")
        cancelled, retried = (enqueue(dsn, "emails@v1", queue="unserved") for _ in range(2))
        assert call(dsn, lambda oban: oban.cancel_many_jobs([cancelled, retried]), "emails@v1") == 2
        call(dsn, lambda oban: oban.retry_job(retried), "emails@v1")
        fleet.release_jobs()
        wait_until(lambda: states(conn) == ["completed", "cancelled", "available"])
        assert target.drained(["emails"], []).passed

    def test_a_job_that_fails_for_good_is_no_doubt_and_shows_its_error(self, start, dsn, conn, target):
        start(IDLE)
        enqueue(dsn, args={"seconds": -1}, max_attempts=1)
        wait_until(lambda: states(conn) == ["discarded"])
        assert target.drained(["emails"], []).passed
        conn.execute("set timezone = 'Asia/Tokyo'")
        dead = "select error, now() - failed_at < interval '1 hour' from drydock_oban.dead_jobs('default')"
        assert conn.execute(dead).fetchall() == [("ValueError: sleep length must be non-negative", True)]

    def test_a_process_that_only_enqueues_is_not_taken_for_a_worker(self, dsn, target):
        call(dsn, lambda oban: oban._stager._stage())
        assert target.workers() == []

    def test_its_schema_is_installed_again_with_the_gate_in_place(self, dsn, conn, target):
        target.write({FENCE: False}, "test", "")
        conn.execute(imported("oban.schema").install_sql())
        enqueue(dsn)
        fetch = {"demand": 1, "queue": "default", "node": "node", "uuid": "uuid"}
        assert not call(dsn, lambda oban: oban._query.fetch_jobs(**fetch), "emails@v1")
        assert call(dsn, lambda oban: oban._query.fetch_jobs(**fetch), "reports@v1")

    def test_the_tables_of_oban_for_elixir_fit(self, conn, target, cli):
        conn.execute("""
            drop table oban_producers;
            alter table oban_jobs alter errors drop default, alter errors type jsonb[] using '{}';
            insert into oban_jobs (worker, errors)
            values ('Mail', array['{"error": "** (Oops) no\\n  mail.ex:1"}'::jsonb]);
        """)
        cli("install", "--target", "oban")
        conn.execute("update oban_jobs set state = 'executing'")
        conn.execute("update oban_jobs set state = 'discarded'")
        assert target.queues_drained(["default"]).verdict == Verdict.UNKNOWN
        assert scalar(conn, "select error from drydock_oban.dead_jobs('default')") == "** (Oops) no"
        assert scalar(conn, "select drydock_oban.put_back(1, true)") and states(conn) == ["available"]

    def test_an_unknown_shape_is_refused(self, conn, cli):
        conn.execute("alter table oban_jobs drop attempted_by")
        assert "has no column attempted_by" in cli("install", "--target", "oban", expect=2).stderr
