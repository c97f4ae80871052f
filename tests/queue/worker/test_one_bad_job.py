"""A job that kills its process, or is very large, costs other jobs little."""

import logging
import threading

import pytest

from drydock.db.connect import connect
from drydock.queue.job import Extra
from drydock.queue.worker.claim import Batch, Claim
from drydock.queue.worker.recording.recorder import Recorder
from drydock.queue.worker.running.hooks import Hooks
from tests.support.waiting import scalar, wait_until


def make_suspects(conn, jobs, specs, crashes=2):
    with conn.transaction():
        ids = jobs.add_all(specs)
        conn.execute(
            "update drydock.live_job set crashes = %s, attempt = %s where id = any(%s)", [crashes, crashes, ids]
        )
    return ids


@pytest.mark.parametrize("long_job_is_a_suspect", [False, True])
def test_suspects_and_a_long_job_do_not_idle_the_worker(app, serve, jobs, conn, gate, caplog, long_job_is_a_suspect):
    app.job("long")(lambda job: gate.wait())
    app.job("quick")(lambda job: None)
    [long] = make_suspects(conn, jobs, [{"kind": "long"}], crashes=2 * long_job_is_a_suspect)
    with caplog.at_level(logging.WARNING, "drydock"):
        serve(app, lease="1h")
        jobs.wait_for(long, "running")
        make_suspects(conn, jobs, [{"kind": "quick"}] * 40)
        ordinary = jobs.add_all([{"kind": "quick"}] * 200)
        done = "select count(*) = 200 from drydock.jobs where id = any(%s) and status = 'completed'"
        wait_until(lambda: scalar(conn, done, ordinary))
    assert "was held by a worker that died, 2 times. It runs alone; claims pause for up to" in caplog.text
    gate.set()
    jobs.wait_for_count("completed", 241)


def test_a_suspect_on_its_last_chance_runs_alone_when_the_ration_is_spent(app, serve, jobs, conn, gate):
    ration_spent = threading.Event()
    app.job("first")(lambda job: ration_spent.wait(60))
    app.job("last")(lambda job: gate.wait())
    app.job("quick")(lambda job: ration_spent.set())
    make_suspects(conn, jobs, [{"kind": "first"}])
    jobs.add("quick")
    serve(app, lease="1h")
    jobs.wait_for_count("completed", 2)
    with conn.transaction():
        [last] = make_suspects(conn, jobs, [{"kind": "last"}], crashes=4)
        other = jobs.add("quick")
    wait_until(lambda: jobs.history(other) == ["released"])
    assert jobs.get(last, "status") == "running"
    gate.set()
    jobs.wait_for(other, "completed")
    assert jobs.get(other, "claimed_at") > jobs.get(last, "finished_at")


def test_a_suspect_with_a_large_payload_is_held_until_its_outcome_is_recorded(app):
    batch = Batch(1, 0, 0, None, None, payload_bytes=10_000)
    suspect = Claim(id=1, kind="a", payload="x" * 10_000, extra=Extra(crashes=4, alone=True), batch=batch)
    held = {suspect}
    Recorder(None, Hooks(app, None), held, None, None).add(suspect)
    assert held == {suspect}


def test_a_long_suspect_on_its_last_chance_does_not_idle_the_worker(app, serve, jobs, conn, gate):
    app.job("last")(lambda job: gate.wait())
    app.job("quick")(lambda job: None)
    [last] = make_suspects(conn, jobs, [{"kind": "last"}], crashes=4)
    serve(app, lease="1h")
    jobs.wait_for(last, "running")
    jobs.wait_for(jobs.add("quick"), "completed")


def family(conn, jobs, children, result_bytes):
    [parent, *_] = jobs.add_all([{"kind": "parent", "max_attempts": 1}, *[{"kind": "child", "parent": 0}] * children])
    worker = scalar(conn, "select gen_random_uuid()")
    conn.execute("select drydock.register_worker(%s, 'w', 'other', 'v1', '{default}', '{child}')", [worker])
    conn.execute(
        "select drydock.complete((job ->> 'id')::bigint, c.token, to_json(repeat('x', %s)))"
        " from drydock.claim(%s, %s) c, json_array_elements(c.jobs) job",
        [result_bytes, worker, children],
    )
    conn.execute("select drydock.settle()")
    return parent


def test_other_jobs_start_while_a_parents_large_results_are_read(app, serve, jobs, conn):
    started = []
    app.job("parent")(lambda job: started.append("parent") or [len(child.result) for child in job.children])
    app.job("plain")(lambda job: started.append("plain"))
    parent = family(conn, jobs, 12, 1_500_000)
    jobs.add_all([{"kind": "plain"}] * 3)
    serve(app, concurrency=2)
    jobs.wait_for_count("completed", 16)
    assert (jobs.get(parent, "result"), jobs.history(parent)) == ([1_500_000] * 12, ["completed"])
    assert started[0] == "plain"


def test_results_that_cannot_be_read_in_time_fail_only_their_parent(app, serve, jobs, conn):
    app.job("parent")(lambda job: None)
    app.job("plain")(lambda job: None)
    parent = family(conn, jobs, 2, 10)
    conn.execute("""
        create or replace function drydock.child_results_after(id bigint, after_id bigint, max_bytes int)
        returns table (child_id bigint, kind text, status text, result json, error text) language plpgsql as
        $$ begin raise query_canceled using message = 'canceling statement due to statement timeout'; end $$""")
    jobs.add_all([{"kind": "plain"}] * 100)
    serve(app)
    jobs.wait_for(parent, "dead")
    jobs.wait_for_count("completed", 102)
    assert "results of its children could not be read" in jobs.get(parent, "last_error")


@pytest.mark.parametrize("event", ["update on drydock.live_job", "insert on drydock.finished_job"])
def test_a_batch_that_takes_too_long_is_made_smaller(app, serve, jobs, conn, event):
    """As if each job were so large that a statement had time for only three."""
    app.job("a")(lambda job: None)
    conn.execute(f"""
        create function public.too_slow() returns trigger language plpgsql as $$ begin
            if (select count(*) from changed) > 3 then raise query_canceled; end if;
            return null;
        end $$;
        create trigger too_slow after {event} referencing new table as changed execute function public.too_slow()""")
    jobs.add_all([{"kind": "a"}] * 40)
    serve(app, concurrency=40)
    jobs.wait_for_count("completed", 40)


def test_a_small_outcome_does_not_wait_behind_every_large_one(app, serve, jobs, conn, dsn):
    ended = []
    app.job("large")(lambda job: ended.append(job.id) or "x" * 4_100_000)
    app.job("small")(lambda job: wait_until(lambda: len(ended) >= 4) and ended.append(job.id))
    # A slot for each: a job that waited for one could be given back, which the lock would hold up too.
    serve(app, concurrency=6, call_timeout=60)
    with connect(dsn) as holder, holder.transaction():
        holder.execute("lock drydock.finished_job in share mode")
        *large, small, _ = jobs.add_all([*[{"kind": "large"}] * 4, *[{"kind": "small"}] * 2])
        wait_until(lambda: len(ended) == 6)
    jobs.wait_for_count("completed", 6)
    # The large ones end in any order.
    assert jobs.get(small, "finished_at") < max(jobs.get(each, "finished_at") for each in large)


def test_an_outcome_that_cannot_be_written_in_time_holds_up_no_other(app, serve, jobs, conn, dsn, gate, caplog):
    """Someone has left a transaction open on one job's row."""
    app.job("a")(lambda job: gate.wait())
    *_, locked = jobs.add_all([{"kind": "a"}] * 10)
    serve(app, concurrency=10, call_timeout=1)
    jobs.wait_for_count("running", 10)
    with connect(dsn) as holder, holder.transaction():
        holder.execute("select from drydock.live_job where id = %s for update", [locked])
        gate.set()
        jobs.wait_for_count("completed", 9)
        wait_until(lambda: "cannot be recorded in time" in caplog.text)
        jobs.wait_for(jobs.add("a"), "completed")
        # The calls that were given up on do not go on waiting, each with a connection.
        waiting = (
            "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
        )
        assert scalar(conn, waiting) <= 1
    jobs.wait_for(locked, "completed")
    assert jobs.history(locked) == ["completed"]


def test_a_stopping_worker_does_not_wait_to_try_an_outcome_again(app, serve, jobs, conn, dsn, gate, caplog):
    app.job("a")(lambda job: gate.wait())
    locked = jobs.add("a")
    worker = serve(app, call_timeout=2.5, grace=1)
    jobs.wait_for(locked, "running")
    with connect(dsn) as holder, holder.transaction():
        holder.execute("select from drydock.live_job for update")
        gate.set()
        wait_until(lambda: "cannot be recorded in time" in caplog.text)
    worker.stop()
    assert jobs.history(locked) == ["completed"]
