"""Leases, timeouts, cancellation, and the handler's own transaction."""

import asyncio
import threading
import time

import psycopg
import pytest

from drydock import ClaimLostError
from drydock.db.errors import DrydockError
from tests.support.waiting import scalar, wait_until


def test_neither_a_blocked_event_loop_nor_an_exhausted_pool_costs_a_lease(app, serve, jobs, gate):
    @app.job("block the loop")
    async def block(job):
        gate.wait(60)

    @app.job("hog the pool")
    def hog(job):
        with job.transaction():
            gate.wait(60)

    ids = [jobs.add(kind) for kind in ("block the loop", "hog the pool", "hog the pool")]
    serve(app, lease=2, pool_size=1)
    wait_until(lambda: all(jobs.get(each, "lease_expires_at > claimed_at + interval '6s'") for each in ids))
    gate.set()
    jobs.wait_for_count("completed", 3)
    assert [jobs.history(each) for each in ids] == [["completed"]] * 3


def test_any_worker_rescues_in_bounded_batches_even_kinds_it_does_not_know(app, serve, jobs, conn):
    app.job("a")(lambda job: None)
    jobs.add_all([{"kind": "b"}] * 250)
    conn.execute("update drydock.settings set max_maintenance_batch = 100")
    dead = scalar(conn, "select gen_random_uuid()")
    conn.execute("select drydock.register_worker(%s, 'x', 'mail', 'v2', '{default}', '{b}', '100ms')", [dead])
    conn.execute("select drydock.claim(%s, 250)", [dead])
    conn.execute("delete from drydock.worker")
    serve(app)
    wait_until(lambda: scalar(conn, "select sum(crashes) = 250 from drydock.jobs"))
    assert jobs.count("ready") == 250


def test_a_timeout_fails_the_attempt_once_the_handler_has_stopped(app, serve, jobs):
    reasons = []

    @app.job("async", timeout=0.05, backoff=0)
    async def asynchronous(job):
        try:
            await asyncio.Event().wait()
        finally:
            reasons.append(job.stop_reason)

    @app.job("sync", timeout=0.05, backoff=0)
    def sync(job):
        wait_until(lambda: job.cancelled)
        reasons.append(job.stop_reason)

    ids = [jobs.add(kind, max_attempts=2) for kind in app.handlers]
    serve(app, stop_patience=60)
    jobs.wait_for_count("dead", 2)
    assert reasons == ["timeout"] * 4
    assert all("outlasted its timeout of 50ms" in jobs.get(each, "last_error") for each in ids)


def test_only_the_handler_that_blocks_the_loop_is_blamed_for_ignoring_a_timeout(app, serve, jobs, gate, caplog):
    is_waiting = asyncio.Event()

    @app.job("innocent", timeout=1)
    async def innocent(job):
        is_waiting.set()
        await asyncio.Event().wait()

    @app.job("blocker", timeout=1.5)
    async def blocker(job):
        await is_waiting.wait()
        gate.wait(60)

    ids = jobs.add_all([{"kind": kind, "backoff": "1h"} for kind in app.handlers])
    worker = serve(app, stop_patience=0.2)
    wait_until(lambda: "blocker, attempt 1> ignores its timeout" in caplog.text)
    assert "innocent" not in caplog.text
    gate.set()
    with pytest.raises(DrydockError, match="ignored its timeout"):
        worker.wait()
    assert jobs.get(ids[1], "status") == "dead"


def test_touch_starts_the_timeout_afresh(app, serve, jobs):
    @app.job("steady", timeout=1)
    def steady(job):
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            job.touch()
            time.sleep(0.01)

    job_id = jobs.add("steady")
    serve(app)
    wait_until(lambda: jobs.history(job_id) not in ([], ["running"]))
    assert jobs.history(job_id) == ["completed"]


def test_a_handler_that_saw_its_cancellation_has_not_completed_whatever_it_returns(app, serve, jobs, conn, gate):
    started = threading.Semaphore(0)
    app.job("heeds")(lambda job: started.release() or wait_until(lambda: job.stop_reason))
    app.job("never looks")(lambda job: started.release() or gate.wait(60))
    heeds, never_looks = jobs.add("heeds"), jobs.add("never looks")
    serve(app)
    assert started.acquire(timeout=60) and started.acquire(timeout=60)
    conn.execute("select drydock.cancel_jobs(%s::bigint[])", [[heeds, never_looks]])
    jobs.wait_for(heeds, "cancelled")
    assert jobs.get(never_looks, "status") == "running"
    gate.set()
    jobs.wait_for(never_looks, "completed")


@pytest.fixture(params=["def", "async def", "own connection"])
def writer(request, app, conn, dsn):
    """Registers a handler that writes a row and calls `inside(job)` in its transaction. Gives what it raised."""
    conn.execute("create table effects (attempt int)")
    insert, raised = "insert into effects values (%s)", []

    def register(inside):
        def sync(job):
            with job.transaction() as own:
                own.execute(insert, [job.attempt])
                inside(job)

        def with_own_connection(job):
            with psycopg.connect(dsn, row_factory=psycopg.rows.dict_row) as own:
                own.execute(insert, [job.attempt])
                with job.transaction(own):
                    inside(job)

        def noting(function):
            def handler(job):
                try:
                    function(job)
                except Exception as error:
                    raised.append(type(error))
                    raise

            return handler

        async def asynchronous(job):
            try:
                async with job.transaction() as own:
                    await own.execute(insert, [job.attempt])
                    inside(job)
            except Exception as error:
                raised.append(type(error))
                raise

        handlers = {"def": noting(sync), "async def": asynchronous, "own connection": noting(with_own_connection)}
        app.job("write", backoff=0)(handlers[request.param])
        return raised

    return register


def test_a_handlers_writes_commit_exactly_once_with_the_outcome(app, serve, jobs, conn, writer, caplog):
    def inside(job):
        if job.attempt == 1:
            raise ValueError
        if job.attempt == 2:
            conn.execute("select drydock.retry_later(id, token, '0') from drydock.live_job")
        job.complete({"attempt": job.attempt})

    raised, successes = writer(inside), []
    app.on("success")(successes.append)
    job_id = jobs.add("write")
    worker = serve(app, concurrency=1)
    jobs.wait_for(job_id, "completed")
    worker.stop()
    assert conn.execute("select attempt from effects").fetchall() == [(3,)]
    assert (jobs.get(job_id, "result"), raised, len(successes)) == ({"attempt": 3}, [ValueError, ClaimLostError], 1)
    assert "attempt 3> was not recorded" not in caplog.text


def test_other_outcomes_commit_with_the_writes_too(app, serve, jobs, conn, writer):
    writer(lambda job: job.reschedule("1h"))
    job_id = jobs.add("write")
    serve(app)
    jobs.wait_for(job_id, "scheduled")
    assert (scalar(conn, "select count(*) from effects"), jobs.history(job_id)) == (1, ["rescheduled"])
