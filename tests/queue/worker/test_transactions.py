"""`job.transaction()` refuses whatever would part the block's writes from the job's outcome."""

import threading

import psycopg
import pytest
from psycopg import sql

from drydock import ClaimLostError
from tests.support.waiting import scalar, wait_until


@pytest.fixture(autouse=True)
def effects(conn):
    conn.execute("create table effects ()")
    return lambda: scalar(conn, "select count(*) from effects")


@pytest.mark.parametrize(("given", "words"), [(None, "was given None"), ("dsn", "was given a builtins.str")])
def test_what_is_not_a_connection_is_refused_before_the_block(app, serve, jobs, conn, effects, given, words):
    @app.job("a")
    def handler(job):
        with job.transaction(given):
            conn.execute("insert into effects default values")

    job_id = jobs.add("a", max_attempts=1)
    serve(app)
    jobs.wait_for(job_id, "dead")
    assert words in jobs.get(job_id, "last_error") and not effects()


def test_a_blocking_connection_is_refused_by_async_with(app, serve, jobs, dsn):
    @app.job("a")
    async def handler(job):
        with psycopg.connect(dsn) as own:
            async with job.transaction(own):
                pass

    job_id = jobs.add("a", max_attempts=1)
    serve(app)
    jobs.wait_for(job_id, "dead")
    assert "Use `with`" in jobs.get(job_id, "last_error")


def test_a_block_inside_another_is_refused(app, serve, jobs):
    @app.job("a")
    def handler(job):
        with job.transaction(), job.transaction():
            pass

    job_id = jobs.add("a", max_attempts=1)
    serve(app)
    wait_until(lambda: jobs.get(job_id, "finished"))
    assert "already open" in jobs.get(job_id, "last_error")


def test_a_job_is_not_completed_without_the_transaction_that_it_joined(app, serve, jobs, dsn, effects):
    events = []

    @app.job("a")
    def handler(job):
        with psycopg.connect(dsn) as own:
            own.execute("select")
            with job.transaction(own):
                own.execute("insert into effects default values")
            if job.attempt == 1:
                own.rollback()

    for name in ("failure", "success"):
        app.on(name)(lambda event: events.append(event.name))
    job_id = jobs.add("a", backoff="0s")
    serve(app)
    wait_until(lambda: "success" in events)
    assert (jobs.history(job_id), events, effects()) == (["failed", "completed"], ["failure", "success"], 1)
    assert "never committed" in jobs.get(job_id, "last_error")


@pytest.fixture(params=["repeatable read", "serializable"])
def level(request, conn):
    """The database's default for connections that are opened from here on."""
    change = sql.SQL("alter database {} set default_transaction_isolation = {}")
    conn.execute(change.format(sql.Identifier(conn.info.dbname), request.param))
    return request.param


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_transaction_outlasts_its_lease_at_any_level(app, serve, jobs, dsn, effects, gate, level, is_joined):
    def work(own):
        own.execute("insert into effects default values")
        gate.wait(60)
        return scalar(own, "show transaction_isolation")

    @app.job("lent")
    def lent(job):
        with job.transaction() as own:
            job.complete(work(own))

    @app.job("joined")
    def joined(job):
        with psycopg.connect(dsn) as own:
            result = work(own)
            with job.transaction(own):
                job.complete(result)

    job_id = jobs.add("joined" if is_joined else "lent", max_attempts=1)
    serve(app, lease=2)
    wait_until(lambda: jobs.get(job_id, "lease_expires_at > claimed_at + interval '4.5s'"))
    gate.set()
    wait_until(lambda: jobs.get(job_id, "finished"))
    assert (jobs.history(job_id), jobs.get(job_id, "result"), effects()) == (["completed"], level, 1)


def test_a_stale_transaction_is_refused_at_any_level(app, serve, jobs, conn, effects, level):
    raised = []

    @app.job("a")
    def handler(job):
        try:
            with job.transaction() as own:
                own.execute("insert into effects default values")
                conn.execute("select drydock.retry_later(id, token, '1h') from drydock.live_job")
        except Exception as error:
            raised.append(type(error))

    jobs.add("a")
    serve(app)
    assert (wait_until(lambda: raised), effects()) == ([ClaimLostError], 0)


@pytest.mark.parametrize("options", [{}, {"concurrency_key": "k"}])
def test_outcomes_that_collide_in_drydocks_own_tables_cost_no_attempt(app, serve, jobs, effects, level, options):
    together = threading.Barrier(10)

    @app.job("a")
    def handler(job):
        with job.transaction() as own:
            own.execute("insert into effects default values")
            if job.claim_number == 1 and job.id <= 10:
                together.wait(60)

    jobs.add_all([{"kind": "a", "max_attempts": 1} | options] * 300)
    serve(app)
    wait_until(lambda: jobs.count("completed") + jobs.count("dead") == 300)
    assert (jobs.count("dead"), effects()) == (0, 300)


def test_a_connection_that_is_lost_in_the_block_costs_no_attempt_unless_it_always_is(app, serve, jobs, conn, effects):
    @app.job("a")
    def handler(job):
        with job.transaction() as own:
            own.execute("insert into effects default values")
            if job.claim_number <= job.payload:
                conn.execute("select pg_terminate_backend(%s, 60000)", [own.info.backend_pid])

    once, always = (jobs.add("a", times, max_attempts=1) for times in (1, 1000))
    serve(app)
    wait_until(lambda: jobs.get(once, "finished") and jobs.get(always, "finished"))
    assert (jobs.history(once), effects()) == (["interrupted", "completed"], 1)
    assert jobs.get(always, "status", "interruptions") == ("dead", 10)


def test_a_pool_that_was_waiting_to_replace_a_connection_stops_quietly(app, serve, jobs, caplog):
    @app.job("a")
    def handler(job):
        with job.transaction() as own:
            own.close()
            raise ValueError

    job_id = jobs.add("a", max_attempts=1)
    worker = serve(app)
    jobs.wait_for(job_id, "dead")
    worker.stop()
    assert "error connecting" not in caplog.text


@pytest.fixture(params=["def", "async def"])
def lend(request, app):
    """Registers a handler whose block makes these calls on the lent connection."""

    def register(*calls):
        def handler(job):
            with job.transaction() as own:
                for call in calls:
                    call(own)

        async def async_handler(job):
            async with job.transaction() as own:
                for call in calls:
                    await call(own)

        app.job("a")(handler if request.param == "def" else async_handler)

    return register


def insert(own):
    return own.execute("insert into effects default values")


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_handler_cannot_end_the_lent_transaction(app, serve, jobs, effects, lend, ending):
    lend(insert, lambda own: getattr(own, ending)())
    job_id = jobs.add("a", max_attempts=1)
    serve(app)
    jobs.wait_for(job_id, "dead")
    assert f"{ending}() is forbidden" in jobs.get(job_id, "last_error") and not effects()


def test_a_commit_that_fails_takes_the_completion_with_it(app, serve, jobs, conn, effects, lend):
    conn.execute("alter table effects add n int default 1 unique deferrable initially deferred")
    lend(insert, insert)
    job_id = jobs.add("a", max_attempts=1)
    serve(app)
    jobs.wait_for(job_id, "dead")
    assert "UniqueViolation" in jobs.get(job_id, "last_error") and not effects()


def test_a_connection_that_died_in_the_pool_costs_a_job_nothing(app, serve, jobs, conn, effects, lend):
    lend(insert)
    serve(app)
    jobs.add_all([{"kind": "a"}] * 50)
    wait_until(lambda: jobs.count("completed") == 50)
    ended = scalar(
        conn,
        "select count(pg_terminate_backend(pid, 60000)) from pg_stat_activity"
        " where datname = current_database() and application_name = 'drydock handler'",
    )
    job_id = jobs.add("a")
    jobs.wait_for(job_id, "completed")
    assert ended and (jobs.history(job_id), effects()) == (["completed"], 51)
