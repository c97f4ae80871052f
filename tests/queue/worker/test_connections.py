"""Poolers, broken connections, roles and other databases' habits."""

import asyncio
import secrets
import threading

import pytest
from psycopg import sql
from psycopg.conninfo import make_conninfo

from drydock import Worker
from drydock.db.connect import connect
from drydock.db.errors import IncompatibleSchemaError
from tests.support.network import Proxy, pgbouncer
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by


def listening(conn, running):
    return scalar(conn, "select listening from drydock.workers where id = %s", running.subject.id)


def test_everything_works_through_a_transaction_pooler(app, serve, jobs, conn, dsn, local_server):
    @app.job("long")
    async def long(job):
        await asyncio.Event().wait()

    @app.job("quick")
    def quick(job):
        if job.id % 50 == 0:
            with job.transaction() as own:
                own.execute("select")

    jobs.add_all([{"kind": "quick"}] * 1000)
    with pgbouncer(local_server, dsn, pool_size=3) as pooled:
        polling = serve(app, dsn=pooled)
        jobs.wait_for_count("completed", 1000)
        jobs.wait_for(long_id := jobs.add("long"), "running")
        conn.execute("select drydock.set_queue_paused('default', true)")
        paused = jobs.add("quick")
        conn.execute("select drydock.cancel_jobs(array[%s::bigint])", [long_id])
        jobs.wait_for(long_id, "cancelled")
        wait_until(lambda: listening(conn, polling) is False)
        assert jobs.history(paused) == []
        conn.execute("select drydock.set_queue_paused('default', false)")
        jobs.wait_for(paused, "completed")
        polling.stop()

        direct = serve(app, dsn=pooled, listen_dsn=dsn, poll_interval="1h")
        wait_until(lambda: listening(conn, direct))
        jobs.wait_for(jobs.add("quick"), "completed")
        direct.stop()


def test_polling_is_enough_when_the_listener_cannot_connect(app, serve, jobs, conn, dsn):
    app.job("a")(lambda job: None)
    worker = serve(app, listen_dsn=make_conninfo(dsn, dbname="missing"))
    wait_until(lambda: listening(conn, worker) is False)
    jobs.wait_for(jobs.add("a"), "completed")


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_after_a_fault_outcomes_are_recorded_and_notifications_return(app, serve, jobs, conn, dsn, gate, fault):
    started = threading.Event()
    app.job("a")(lambda job: started.set() or gate.wait(60))
    held = jobs.add("a")
    listeners = """select array_agg(pid) from pg_stat_activity
        where datname = current_database() and query in ('listen drydock', 'select')"""
    with Proxy(dsn) as proxy:
        worker = serve(app, dsn=proxy.dsn, poll_interval="1h", call_timeout=1)
        assert started.wait(60)
        before = set(wait_until(lambda: scalar(conn, listeners)))
        proxy.cut() if fault == "cut" else proxy.stall(new_connections_too=False)
        gate.set()
        jobs.wait_for(held, "completed")
        wait_until(lambda: set(scalar(conn, listeners) or ()) - before)
        for _ in range(2):
            jobs.wait_for(jobs.add("a"), "completed")
        worker.stop()
    assert jobs.history(held) == ["completed"]


def test_a_worker_that_is_cut_off_for_a_lease_stops_its_handlers(app, serve, jobs, dsn):
    started, reasons = threading.Event(), []

    @app.job("long")
    async def long(job):
        if not reasons:
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                reasons.append(job.stop_reason)

    job_id = jobs.add("long", max_attempts=1)
    with Proxy(dsn) as proxy:
        worker = serve(app, dsn=proxy.dsn, lease=1.5)
        assert started.wait(60)
        proxy.stall()
        assert wait_until(lambda: reasons) == ["lost"]
        proxy.heal()
        proxy.cut()
        jobs.wait_for(job_id, "completed")
        worker.stop()


def test_a_claim_whose_reply_is_lost_is_given_back_at_no_cost(app, serve, jobs, conn, dsn):
    app.job("a")(lambda job: job.attempt)
    conn.execute("""
        create function public.pause() returns trigger language plpgsql as
            'begin perform pg_advisory_xact_lock_shared(1); return new; end';
        create trigger pause before update of token on drydock.live_job for each row execute function public.pause()
    """)
    job_id = jobs.add("a")
    with Proxy(dsn) as proxy, connect(dsn) as holder:
        holder.execute("select pg_advisory_lock(1)")
        worker = serve(app, dsn=proxy.dsn, lease="1h")
        wait_until_blocked_by(conn, holder)
        proxy.cut()
        holder.execute("select pg_advisory_unlock(1)")
        jobs.wait_for(job_id, "completed")
        worker.stop()
    assert (jobs.history(job_id), jobs.get(job_id, "result")) == (["released", "completed"], 1)


def test_a_registration_that_has_to_wait_is_tried_again(app, serve, jobs, dsn, caplog):
    app.job("a")(lambda job: None)
    with connect(dsn) as holder, holder.transaction():
        holder.execute("lock drydock.worker")
        serve.run(Worker(app, function="mail", version="v1", dsn=dsn, call_timeout=1))
        wait_until(lambda: "Cannot register" in caplog.text)
    jobs.wait_for(jobs.add("a"), "completed")


def test_the_worker_role_is_enough_even_where_transactions_default_to_serializable(app, serve, jobs, conn, dsn):
    name = f"worker_{secrets.token_hex(4)}"
    conn.execute(sql.SQL("create role {}").format(sql.Identifier(name)))
    conn.execute("select drydock.grant_access(%s, 'worker')", [name])
    app.job("good")(lambda job: {"percent": "100%"})
    app.job("bad")(lambda job: 1 / 0)
    app.job("later")(lambda job: job.defer("1h", "it's early"))
    app.cron("good", "* * * * * *")
    app.rate_limit("api", 5, "1m")
    app.fairness("default", "tenant.id", 2)
    bad, later = jobs.add("bad", max_attempts=1), jobs.add("later")
    serve(app, dsn=make_conninfo(dsn, options=f"-c role={name} -c default_transaction_isolation=serializable"))
    jobs.wait_for(bad, "dead")
    jobs.wait_for(later, "scheduled")
    wait_until(lambda: jobs.count("completed"))


def test_a_missing_or_newer_schema_is_refused(app, empty_dsn, dsn, conn):
    app.job("a")(lambda job: None)
    conn.execute("update drydock.schema_version set version = 99, oldest_client = 99")
    for database, remedy in ((empty_dsn, "drydock install"), (dsn, "Upgrade")):
        with pytest.raises(IncompatibleSchemaError, match=remedy):
            Worker(app, function="mail", version="v1", dsn=database).run()
