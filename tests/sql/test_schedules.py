from datetime import UTC, datetime, timedelta

import pytest

from tests.sql.protocol import refused

START = datetime(2020, 1, 1, tzinfo=UTC)
TICKS = [START + timedelta(hours=n) for n in (1, 2, 3)]


def declare(q, cron="0 * * * *", **options):
    q.call("declare_schedule", "s", cron, '{"kind": "k", "payload": {"a": 1}}', **options)


def fall_behind(q):
    q.conn.execute("update drydock.schedules set cursor_at = %s", [START])


@pytest.mark.parametrize(
    ("options", "fired"),
    [
        ({"catch_up": "skip"}, 0),
        ({"catch_up": "skip", "grace": "900 years"}, 1),
        ({"catch_up": "latest"}, 1),
        ({"catch_up": "all"}, 3),
        ({"catch_up": "all", "max_catch_up": 2}, 2),
    ],
)
def test_three_schedulers_catch_up_once_by_the_rule(q, session, options, fired):
    declare(q, **options)
    fall_behind(q)
    fire = ["fire_schedule", "s", q.call("due_schedules").cursor_at, TICKS, "2999-01-01"]
    first = session()
    with first.conn.transaction():
        assert (first.call(*fire), q.call(*fire)) == (fired, None)
    assert (q.call(*fire), q.table("due_schedules")) == (None, [])
    assert q.rows("select run_at, payload from drydock.jobs order by id") == [(t, {"a": 1}) for t in TICKS[3 - fired :]]
    assert q.value("select sum(skipped) from drydock.schedule_ticks") == 3 - fired


def test_a_pause_survives_a_changed_declaration_and_resuming_does_not_catch_up(q):
    declare(q)
    revision = q.call("set_schedule_paused", "s", True)
    declare(q, "5 * * * *")
    fall_behind(q)
    assert q.rows("select paused, revision from drydock.schedules") == [(True, revision)]
    assert (q.table("due_schedules"), q.call("fire_schedule", "s", START, TICKS, None)) == ([], None)
    q.call("set_schedule_paused", "s", False)
    assert q.call("due_schedules").cursor_at > TICKS[-1]


def test_bad_schedules_and_instants_are_refused(q):
    with refused("catch-up"):
        declare(q, catch_up="some")
    with refused("kind"):
        q.call("declare_schedule", "s", "* * * * *", "{}")
    declare(q)
    fall_behind(q)
    with refused("before its cursor"):
        q.call("fire_schedule", "s", START, [START], None)
    assert [q.call("delete_schedule", "s") for _ in range(2)] == [True, False]
