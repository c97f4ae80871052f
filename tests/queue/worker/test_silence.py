"""A worker that freezes or is cut off at the worst moment holds up nobody else, and its late words do no harm."""

import signal
import threading

import pytest

from drydock import Worker
from drydock.db.connect import connect
from drydock.queue.link import Link
from tests.support.network import Proxy
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by

APP = """
from drydock import App
app = App()
app.job("a")(lambda job: None)
"""


@pytest.fixture
def holder(dsn):
    with connect(dsn) as connection:
        yield connection


def test_a_worker_frozen_before_it_reads_a_large_claim_does_not_hold_up_the_fence(cli, jobs, conn, holder):
    (cli.folder / "jobs.py").write_text(APP)
    job_id = jobs.add("a", "x" * 4_000_000)
    with holder.transaction():
        holder.execute("lock drydock.nudge")
        worker = cli.start("worker", "jobs:app", "--function=mail", "--version=v1", "--call-timeout=1h")
        claiming = "select from pg_stat_activity where application_name = 'drydock claims' and wait_event_type = 'Lock'"
        wait_until(lambda: conn.execute(f"{claiming} and datname = current_database()").rowcount)
        worker.send_signal(signal.SIGSTOP)
    conn.execute("select drydock.set_function_enabled('mail', false)")
    assert jobs.get(job_id, "status") == "running"


def test_a_worker_cut_off_while_it_tries_out_its_declarations_does_not_stop_the_queue(app, serve, conn, dsn, holder):
    app.job("a")(lambda job: None)
    app.fairness("default", path="tenant", max_running=1)
    with Proxy(dsn) as proxy:
        with holder.transaction():
            holder.execute("select drydock.set_queue_paused('default', false), drydock._fence('queue', 'default')")
            cut_off = serve.run(Worker(app, function="mail", version="v1", dsn=proxy.dsn))
            wait_until_blocked_by(conn, holder)
            proxy.stall()
        conn.execute("select drydock.set_queue_paused('default', true)")
        assert scalar(conn, "select count(*) from drydock.limits") == 0
        cut_off.stop()


def test_a_transaction_cut_off_before_its_commit_does_not_keep_its_job_locked(app, serve, jobs, conn, dsn, holder):
    @app.job("a", backoff=0)
    def handler(job):
        with job.transaction() as own:
            own.execute("insert into ledger values (%s)", [job.id])

    conn.execute("create table ledger (job bigint)")
    with Proxy(dsn) as proxy:
        worker = serve(app, dsn=proxy.dsn, lease=1, call_timeout=1)
        with holder.transaction():
            holder.execute("lock drydock.finished_job in exclusive mode")
            job_id = jobs.add("a")
            waiting = "select from pg_stat_activity where application_name = 'drydock handler' and %s = any({})"
            wait_until(
                lambda: conn.execute(waiting.format("pg_blocking_pids(pid)"), [holder.info.backend_pid]).rowcount
            )
            proxy.stall(new_connections_too=False)
        jobs.wait_for(job_id, "completed")
        assert conn.execute("table ledger").fetchall() == [(job_id,)]
        worker.stop()


def test_a_release_that_arrives_late_takes_no_later_claim_away(app, serve, jobs, conn, gate, monkeypatch):
    releases, call = [], Link.call

    def overhear(link, query, *arguments, **options):
        if "release_unheld" in query:
            releases.append((query, *arguments))
        return call(link, query, *arguments, **options)

    monkeypatch.setattr(Link, "call", overhear)
    app.job("quick")(lambda job: None)
    app.job("held")(lambda job: gate.wait(60))
    serve(app)
    jobs.wait_for(jobs.add("quick"), "completed")
    conn.execute("""
        select pg_terminate_backend(pid) from pg_stat_activity
        where application_name = 'drydock claims' and datname = current_database()""")
    wait_until(lambda: releases)
    jobs.wait_for(job_id := jobs.add("held"), "running")
    for release in releases:
        conn.execute(*release)
    assert jobs.history(job_id) == ["running"]


def test_the_first_worker_back_from_an_outage_leaves_the_others_time_to_renew(app, serve, jobs, conn, dsn, caplog):
    app.job("a")(lambda job: None)
    with Proxy(dsn) as proxy:
        worker = serve(app, dsn=proxy.dsn, call_timeout=0.5)
        jobs.wait_for(jobs.add("a"), "completed")
        proxy.stall()
        wait_until(lambda: "Cannot renew leases" in caplog.text)
        job_id = jobs.add("b")
        conn.execute("""
            select drydock.claim(id, 1) from gen_random_uuid() id
            where drydock.register_worker(id, 'other', 'mail', 'v1', '{default}', '{b}', '100 ms') = 'active'""")
        wait_until(lambda: jobs.get(job_id, "lease_expires_at < now()"))
        back_at = scalar(conn, "select clock_timestamp()")
        proxy.heal()
        proxy.cut()
        jobs.wait_for(job_id, "ready")
        waited = scalar(conn, "select ended_at - %s from drydock.attempts where job_id = %s", back_at, job_id)
        assert waited.total_seconds() >= 2
        worker.stop()


def test_a_job_that_has_been_in_line_for_a_whole_lease_is_not_started(app, serve, jobs, conn, gate):
    """After a freeze it may be another worker's. A blocked event loop makes the same wait."""
    blocking = threading.Event()

    @app.job("blocker")
    async def blocker(job):
        blocking.set()
        gate.wait(60)

    @app.job("next")
    async def in_line(job):
        pass

    serve(app, lease=1)
    jobs.add("blocker")
    assert blocking.wait(60)
    job_id = jobs.add("next")
    wait_until(lambda: jobs.get(job_id, "claimed_at < now() - interval '2 seconds'"))
    gate.set()
    jobs.wait_for(job_id, "completed")
    assert jobs.history(job_id)[0] != "completed"
