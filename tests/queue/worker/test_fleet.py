"""Fences, deprecation, retirement and claiming ahead."""

import asyncio
import contextlib
import threading

import psycopg
import pytest

from drydock.db.errors import DrydockError
from tests.support.waiting import scalar, wait_until


def state_of(conn, running):
    return scalar(conn, "select state from drydock.workers where id = %s", running.subject.id)


def wait_for_heartbeats(conn, running, times=3):
    seen, query = set(), "select heartbeat_at from drydock.workers where id = %s"
    wait_until(lambda: seen.add(scalar(conn, query, running.subject.id)) or len(seen) > times)


def wait_until_listening(conn):
    wait_until(lambda: scalar(conn, "select bool_and(listening) from drydock.workers"))


def test_a_worker_that_starts_behind_the_fence_waits_and_is_woken_by_the_enable(app, serve, jobs, conn):
    app.job("a")(lambda job: None)
    app.concurrency_limit("smtp", 2)
    conn.execute("select drydock.create_function('mail', false)")
    before = scalar(conn, "select to_json(f) from drydock.worker_functions f")
    job_id = jobs.add("a")
    worker = serve(app, poll_interval="1h")
    wait_until_listening(conn)
    assert (state_of(conn, worker), jobs.history(job_id)) == ("fenced", [])
    assert scalar(conn, "select to_json(f) from drydock.worker_functions f") == before
    assert scalar(conn, "select count(*) from drydock.limits") == 0
    conn.execute("select drydock.set_function_enabled('mail', true)")
    jobs.wait_for(job_id, "completed")
    jobs.wait_for(jobs.add("a"), "completed")
    assert scalar(conn, "select count(*) from drydock.limits") == 1


def test_restarts_start_nothing_from_a_paused_queue(app, serve, jobs, conn):
    app.job("a")(lambda job: None)
    jobs.add_all([{"kind": "a"}] * 100)
    conn.execute("select drydock.set_queue_paused('default', true)")
    for _ in range(3):
        worker = serve(app)
        wait_for_heartbeats(conn, worker, times=1)
        worker.stop()
    assert scalar(conn, "select sum(claim_number) from drydock.jobs") == 0


def test_a_deprecated_worker_finishes_what_it_holds_however_long_and_leaves(app, serve, jobs, conn, gate):
    app.job("a")(lambda job: gate.wait(60))
    held = jobs.add("a")
    worker = serve(app, grace=0)
    jobs.wait_for(held, "running")
    wait_for_heartbeats(conn, worker)
    conn.execute("select drydock.deprecate_workers('mail')")
    later = jobs.add("a")
    wait_for_heartbeats(conn, worker)
    assert state_of(conn, worker) == "deprecated"
    gate.set()
    worker.wait()
    assert (jobs.history(held), jobs.history(later), state_of(conn, worker)) == (["completed"], [], "stopped")


def test_a_retired_version_waits_while_disabled_and_leaves_once_enabled(app, serve, jobs, conn, caplog):
    caplog.set_level("INFO", "drydock")
    app.job("a")(lambda job: None)
    conn.execute("select drydock.create_function('mail', false), drydock.set_version_retired('mail', 'v1', true)")
    job_id = jobs.add("a")
    waiting = serve(app)
    wait_for_heartbeats(conn, waiting)
    conn.execute("select drydock.set_function_enabled('mail', true)")
    waiting.wait()
    serve(app).wait()
    assert jobs.history(job_id) == []
    assert caplog.text.count("version v1 of mail is retired") == 2


@pytest.fixture
def backlog(app, jobs, gate):
    """Quick jobs that open the prefetch window, then slow ones that fall into it. Gives the slow ones' starts."""
    started = []
    app.job("quick")(lambda job: None)
    app.job("slow")(lambda job: started.append(job.id) or gate.wait(60))
    jobs.add_all([{"kind": "quick"}] * 500 + [{"kind": "slow"}] * 50)
    return started


@pytest.mark.parametrize(
    "hearing", [{"poll_interval": "1h"}, {"listen_dsn": "host=/nonexistent"}], ids=["told", "polling"]
)
@pytest.mark.parametrize("fence", ["set_function_enabled('mail', false)", "set_queue_paused('default', true)"])
def test_jobs_claimed_ahead_do_not_start_once_a_fence_or_pause_is_heard_of(
    app, serve, jobs, conn, gate, backlog, monkeypatch, fence, hearing
):
    monkeypatch.setattr("drydock.queue.worker.running.runner.LONGEST_WAIT", 3600)
    monkeypatch.setattr("drydock.queue.worker.claiming.prefetch.Prefetch.ahead", lambda *_: 1000)
    serve(app, concurrency=2, **hearing)
    wait_until(lambda: len(backlog) == 2 and jobs.count("running") == 50)
    conn.execute(f"select drydock.{fence}")
    jobs.wait_for_count("ready", 48)
    gate.set()
    jobs.wait_for_count("running", 0)
    assert len(backlog) == 2
    assert scalar(conn, "select sum(attempt + interruptions) from drydock.jobs where status = 'ready'") == 0


def test_slow_jobs_are_not_hoarded(app, serve, jobs, conn, backlog):
    first = serve(app, concurrency=2)
    wait_until(lambda: len(backlog) == 2)
    serve(app, concurrency=48)
    wait_until(lambda: len(backlog) == 50)
    assert scalar(conn, "select running from drydock.workers where id = %s", first.subject.id) == 2


def test_quick_jobs_are_claimed_and_acknowledged_in_batches(app, serve, jobs, conn):
    @app.job("quick")
    async def quick(job):
        pass

    conn.execute("select drydock.enqueue_batch('quick', (select json_agg(n) from generate_series(1, 5000) n))")
    serve(app, concurrency=2)
    jobs.wait_for_count("completed", 5000)
    largest = "select max(n) from (select count(*) n from drydock.jobs group by {}) batches"
    assert min(scalar(conn, largest.format(column)) for column in ("claimed_at", "finished_at")) > 4


def test_a_single_attempt_job_survives_five_deploys(app, serve, jobs, conn):
    # Not the claim's number: a worker that is stopping may have a claim under way, which it gives back unstarted.
    started, starts = threading.Semaphore(0), []

    @app.job("long")
    async def long(job):
        starts.append(job)
        started.release()
        if len(starts) <= 5:
            await asyncio.Event().wait()

    job_id = jobs.add("long", max_attempts=1)
    for _ in range(6):
        worker = serve(app, grace=0)
        assert started.acquire(timeout=60)
        worker.stop()
    assert jobs.get(job_id, "status", "attempt", "interruptions", "failures") == ("completed", 1, 5, 0)


def test_a_worker_whose_row_was_pruned_registers_again(app, serve, jobs, conn):
    app.job("a")(lambda job: None)
    serve(app)
    conn.execute("delete from drydock.worker")
    jobs.wait_for(jobs.add("a"), "completed")


def test_a_worker_that_cannot_claim_does_not_go_on_looking_healthy(app, serve, conn):
    app.job("a")(lambda job: None)
    conn.execute("alter function drydock._claim rename to out_of_reach")
    with pytest.raises(DrydockError, match="cannot claim"):
        serve(app, call_timeout=0.5).wait()
    assert scalar(conn, "select count(*) from drydock.workers where alive") == 0


def test_the_deepest_payload_that_sql_accepts_stops_no_claim_on_a_queue_with_a_fairness_cap(app, serve, jobs, conn):
    app.job("a")(lambda job: None)
    conn.execute("select drydock.declare_fairness('default', 'tenant', 1)")
    depth, deepest = 0, None
    for step in (2**power for power in range(17, -1, -1)):
        with contextlib.suppress(psycopg.errors.StatementTooComplex):
            deepest = scalar(
                conn, "select drydock.enqueue('a', repeat('[', %s) || repeat(']', %s))", *[depth + step] * 2
            )
            depth += step
    neighbour = jobs.add("a", {"tenant": 1})
    serve(app)
    jobs.wait_for(neighbour, "completed")
    wait_until(lambda: jobs.get(deepest, "finished"))
    assert jobs.get(deepest, "attempt") == 1


def test_a_run_of_suspects_is_taken_one_at_a_time_and_not_with_a_batch_each(app, serve, jobs, conn):
    """Two crashes in a row make a suspect of every job that was claimed ahead."""
    app.job("a")(lambda job: None)
    suspects = jobs.add_all([{"kind": "a"}] * 30)
    conn.execute("update drydock.live_job set crashes = 2, attempt = 2")
    jobs.add_all([{"kind": "a"}] * 100)
    serve(app, concurrency=40)
    jobs.wait_for_count("completed", 130)
    assert scalar(conn, "select count(*) from drydock.past_claim where job_id > %s", max(suspects)) < 300
