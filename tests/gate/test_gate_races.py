"""No claim commits after a fence, and neither side can hold the other up for good."""

import threading

import psycopg
import pytest

from drydock.migrate.install import apply_sql
from tests.gate.own_queue import FILE, LEVELS, claim
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by

BARS = {
    "fence": "select drydock_shop.set('enabled', 'default', '', false)",
    "pause": "select drydock_shop.set('paused', 'default', '', true)",
    "retirement": "select drydock_shop.set('retired', 'default', 'unlabelled', true)",
    "by hand": "insert into drydock_shop.settings (field, name, value) values ('enabled', 'default', false)",
}
FENCE = BARS["fence"]


@pytest.mark.parametrize("level", LEVELS)
def test_no_claim_gets_past(shop, conn, level):
    shop.add(20)
    worker, late, waiting, operator = *(shop.session(level=level) for _ in range(3)), shop.session()
    for bar in BARS.values():
        with operator.transaction():
            with worker.transaction():
                assert claim(worker)
                barring = shop.in_background(operator.execute, bar)
                wait_until_blocked_by(conn, worker)
                assert claim(worker)
            barring.result()
            late.execute("begin; select 1")
            behind = shop.in_background(claim, waiting)
            wait_until_blocked_by(conn, operator)
        assert behind.result() == claim(late) == claim(worker) == []
        late.execute("commit")
        conn.execute("update drydock_shop.settings set value = field = 'enabled'")
        assert claim(worker)
        conn.execute("delete from drydock_shop.settings")


@pytest.mark.parametrize("level", LEVELS)
def test_a_claim_that_was_rolled_back_to_a_savepoint_leaves_no_way_in(shop, level):
    shop.add()
    worker = shop.session(level=level)
    with worker.transaction():
        with worker.transaction(force_rollback=True):
            assert claim(worker)
        shop.fence()
        assert claim(worker) == []


def test_a_snapshot_from_before_the_gate_does_not_get_past(bare):
    bare.add()
    worker = bare.session(level="repeatable read")
    worker.execute("begin; select 1")
    bare.install()
    bare.fence()
    assert claim(worker) == []


def test_a_fence_gives_up_on_a_frozen_claim_and_names_it(shop, conn, cli):
    shop.add(2)
    frozen = shop.session()
    frozen.execute("begin")
    claim(frozen)
    fencing = cli.start("function", "disable", "default", "--target", "shop")
    wait_until_blocked_by(conn, frozen)
    (other := shop.session()).execute("set statement_timeout = '15s'")
    assert claim(other)
    assert fencing.wait() == 1 and f"pg_terminate_backend({frozen.info.backend_pid})" in fencing.output
    assert shop.target.functions()[0].enabled


def test_an_operator_who_freezes_inside_a_fence_is_cut_off(shop):
    operator = shop.session()
    with operator.transaction():
        operator.execute(FENCE)
        assert scalar(operator, "show idle_in_transaction_session_timeout") != "0"


@pytest.mark.parametrize("level", LEVELS)
def test_a_frozen_claim_does_not_keep_a_fence_up(shop, conn, level):
    shop.add(2)
    shop.fence()
    frozen = shop.session("reports@v1", level)
    frozen.execute("begin")
    assert claim(frozen)
    conn.execute("set lock_timeout = '50ms'")
    shop.fence(up=False)
    assert claim(shop.session(level=level))


def test_a_fence_waits_for_a_handler_that_runs_inside_its_claim(shop, conn):
    shop.add(2)
    worker = shop.session()
    with worker.transaction():
        [job] = claim(worker)
        fencing = shop.in_background(shop.session().execute, FENCE)
        wait_until_blocked_by(conn, worker)
        assert worker.execute("update jobs set state = 'done' where id = %s", [job]).rowcount == 1
    fencing.result()
    assert shop.drained().passed and claim(worker) == []


def test_waking_the_workers_cannot_deadlock_with_a_claim(bare, conn):
    conn.execute("create table signals as select 0 as sent")
    bare.install(FILE.replace("wake: notify jobs", "wake: update signals set sent = sent + 1"))
    bare.add()
    worker = bare.session()
    with worker.transaction():
        worker.execute("update signals set sent = 0")
        fencing = bare.in_background(bare.session().execute, FENCE)
        wait_until_blocked_by(conn, worker)
        assert claim(worker)
    fencing.result()
    assert scalar(conn, "select sent from signals") == 1


def test_uninstall_cannot_deadlock_with_a_claim(shop, conn):
    shop.add()
    worker = shop.session()
    with worker.transaction():
        worker.execute("select from jobs for update")
        removing = shop.in_background(shop.session().execute, shop.target.removal().sql)
        wait_until_blocked_by(conn, worker)
        assert claim(worker)
    removing.result()


def test_installing_again_under_traffic_keeps_the_fence_and_fails_no_claim(shop, conn):
    shop.add(5000)
    shop.fence()
    done = threading.Event()

    def work(session):
        claimed = []
        while not done.wait(0.002):
            claimed += claim(session)
        return claimed

    fenced, free = (shop.in_background(work, shop.session(name)) for name in ("app", "reports@v1"))
    try:
        wait_until(lambda: scalar(conn, "select count(*) from jobs where state = 'running'"))
        addition = shop.target.addition(None)
        for _ in range(3):
            apply_sql(shop.dsn, addition.name, addition.sql)
    finally:
        done.set()
    assert free.result() and fenced.result() == []


def test_installing_again_skips_no_claim(shop):
    shop.add()
    worker = shop.session(level="repeatable read")
    worker.execute("begin; select 1")
    shop.install()
    assert claim(worker)


def test_a_fence_on_a_broken_gate_is_refused(shop, conn):
    conn.execute("drop trigger drydock_shop on jobs")
    with pytest.raises(psycopg.Error, match="would stop no claim"):
        conn.execute(FENCE)


def test_a_fence_holds_for_a_session_that_is_older_than_a_change_of_a_columns_type(shop, conn):
    shop.add(3)
    worker = shop.session()
    assert claim(worker)
    conn.execute("alter table jobs alter state type varchar(20), alter worker type varchar(20)")
    assert claim(worker, "later") and scalar(conn, "select count(*) from drydock_shop.seen where worker = 'later'")
    shop.fence()
    assert not claim(worker)
