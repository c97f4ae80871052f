"""Schedules and limits that an App declares."""

import pytest

from drydock import App
from drydock.db.errors import InvalidInputError
from tests.support.waiting import scalar, wait_until


def test_three_missed_ticks_give_none_one_or_three_jobs_however_many_workers_start(app, serve, conn):
    app.job("other")(lambda job: None)
    # Half a day from now, so that no tick falls due during the test.
    hour = scalar(conn, "select (date_part('hour', now() at time zone 'UTC')::int + 12) % 24")
    for rule in ("skip", "latest", "all"):
        app.cron(rule, f"0 {hour} * * *", catch_up=rule, queue="reports", priority=3)
    first = serve(app)
    wait_until(lambda: scalar(conn, "select count(next_at) = 3 from drydock.schedules"))
    first.stop()
    conn.execute("update drydock.schedules set cursor_at = now() - interval '72 hours', next_at = null")
    conn.execute("select drydock.declare_schedule('a broken one', 'nonsense', '{\"kind\": \"x\"}')")
    for _ in range(3):
        serve(app)
    wait_until(lambda: scalar(conn, "select count(next_at) = 3 from drydock.schedules"))
    made = conn.execute("select kind, count(*) from drydock.jobs where (queue, priority) = ('reports', 3) group by 1")
    assert dict(made.fetchall()) == {"latest": 1, "all": 3}
    skipped = conn.execute("select schedule, sum(skipped) from drydock.schedule_ticks group by 1")
    assert dict(skipped.fetchall()) == {"skip": 3, "latest": 2, "all": 0}


def test_a_deploy_with_changed_declarations_keeps_what_operators_set(serve, jobs, conn):
    def deploy(most, expression):
        app = App()
        app.job("a")(lambda job: None)
        app.concurrency_limit("smtp", most)
        app.cron("report", expression)
        worker = serve(app)
        jobs.wait_for(jobs.add("a"), "completed")
        worker.stop()

    deploy(5, "@yearly")
    conn.execute("select drydock.set_schedule_paused('report', true)")
    conn.execute("select drydock.override_limit('concurrency', 'smtp', 0)")
    limited = jobs.add("a", concurrency_key="smtp")
    deploy(8, "* * * * * *")
    assert conn.execute("select cron, paused from drydock.schedules").fetchall() == [("* * * * * *", True)]
    assert jobs.history(limited) == []


def test_a_faulty_declaration_stops_the_worker_even_behind_the_fence(app, serve, conn):
    app.job("a")(lambda job: None)
    app.cron("report", "@daily", backoff="1m", max_catch_up=-1)
    conn.execute("select drydock.create_function('mail', false)")
    with pytest.raises(InvalidInputError, match="catch"):
        serve(app).wait()
    assert scalar(conn, "select count(*) from drydock.workers") == 0
