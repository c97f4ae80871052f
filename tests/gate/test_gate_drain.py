"""A drain is a fact or unknown, and `confirm` passes only on the new code."""

import pytest

from drydock import engine
from drydock.db.errors import DrydockError
from tests.gate.own_queue import FILE, claim
from tests.support.runs import Watcher
from tests.support.waiting import scalar, wait_until


def update(shop, before=None, **params):
    params = {"function": "default", "deploy": "true", "confirm_timeout": "0"} | params
    return engine.run("update-workers", params, operator=Watcher(before=before or {}), dsn=shop.dsn, target="shop")


def test_a_drain_waits_for_its_own_function_only(shop, conn):
    shop.add(3)
    claim(shop.session("emails@v1"), "a"), claim(shop.session("reports@v1"), "b"), claim(shop.session(), "c")
    assert [shop.drained(name).remaining for name in ("emails", "reports", "default")] == [1, 1, 1]


def test_a_worker_id_that_two_functions_use_counts_for_both(shop):
    shop.add(2)
    claim(shop.session("emails@v1"), "host"), claim(shop.session("reports@v1"), "host")
    assert shop.drained("emails").remaining == shop.drained("reports").remaining == 2


def test_a_long_job_is_not_put_down_to_an_earlier_holder_of_its_workers_id(shop, conn):
    shop.add(3)
    claim(shop.session("reports@v1"), "host")
    conn.execute("update jobs set state = 'done' where id = 1")
    shop.age("1 day")
    claim(shop.session("emails@v1"), "host")
    shop.age("2 hours")
    conn.execute("update jobs set started_at = started_at - interval '2 hours'")
    for worker in ("next", "later"):
        claim(shop.session("emails@v1"), worker)
        shop.age("2 minutes")
    conn.execute("update jobs set state = 'done' where id = 3")
    assert not shop.drained("emails").passed


def test_without_the_time_of_a_claim_a_reused_worker_id_says_nothing(bare, conn):
    bare.add(2)
    claim(bare.session("emails@v1"), "host")
    bare.install(FILE.partition("claimed_at")[0])
    claim(bare.session("reports@v1"), "host")
    bare.fence("emails")
    assert not bare.drained("emails").passed


def test_a_label_that_is_long_gone_does_not_explain_a_job_from_a_fast_clock(bare, conn):
    bare.install(FILE.replace("worker: worker\n", ""))
    claim(bare.session("reports@v1"))
    bare.age("1 day")
    bare.add()
    claim(bare.session())
    conn.execute("update jobs set started_at = now() + interval '1 minute'")
    bare.fence()
    assert not bare.drained().passed


def test_a_job_that_the_queue_put_back_under_a_live_handler_is_unknown(bare, conn):
    conn.execute("alter table jobs add reaped_at timestamptz")
    bare.install(FILE + "expired_at: reaped_at")
    bare.add()
    claim(bare.session())
    bare.fence()
    conn.execute("update jobs set state = 'ready', reaped_at = now()")
    check = bare.drained()
    assert not check.passed and check.given(check.doubts).passed


def test_a_job_that_a_claim_took_over_from_a_live_handler_is_unknown(bare, conn):
    bare.install(FILE.replace("claim: old.state = 'ready' and", "claim: old.worker is distinct from new.worker and"))
    bare.add(2)
    claim(bare.session(), "first"), claim(bare.session(), "first")
    conn.execute("update jobs set worker = 'second'")
    bare.fence()
    conn.execute("update jobs set state = 'done'")
    assert bare.drained().doubts == ("of-job-1", "of-job-2")


def test_a_job_that_was_recovered_from_a_live_worker_is_unknown(shop):
    shop.add()
    claim(shop.session())
    assert engine.run("recover-stuck-jobs", {"running_for": "1ms"}, operator=Watcher(), dsn=shop.dsn, target="shop").ok
    shop.fence()
    assert shop.drained().doubts == ("of-job-1",)


def test_confirm_does_not_pass_on_an_unlabelled_worker_that_outlived_the_deploy(shop):
    claim(old := shop.session())
    failure = update(shop, {"confirm": lambda: (claim(old), claim(shop.session()))}).failure
    assert failure and failure.step_id == "confirm" and "before the deploy" in failure.message
    old.close()
    wait_until(lambda: scalar(shop.conn, "select bool_or(not is_connected) from drydock_shop.sessions"))
    assert engine.resume(operator=Watcher(before={"confirm": lambda: claim(shop.session())}), dsn=shop.dsn).ok


def test_confirm_does_not_pass_on_the_last_poll_of_a_worker_that_the_deploy_stopped(shop, conn):
    claim(old := shop.session())

    def stop():
        old.close()
        wait_until(lambda: not scalar(conn, "select is_connected from drydock_shop.sessions"))
        conn.execute("update drydock_shop.seen set seen_at = now() + interval '1 minute'")

    assert not update(shop, {"confirm": stop}).ok


def test_confirm_does_not_pass_on_old_code_or_on_a_session_that_only_cancels(shop):
    claim(shop.session("default@v1"))

    def others():
        claim(shop.session("default@v1"))
        shop.session("default@v2").execute("update jobs set state = 'cancelled'")

    assert update(shop, {"confirm": others}, version="v2").failure.step_id == "confirm"


def test_an_unlabelled_worker_that_was_never_seen_is_retired_too(shop):
    assert update(shop, {"confirm": lambda: claim(shop.session("default@v2"))}, version="v2").ok
    shop.add()
    assert claim(shop.session()) == []


def test_a_name_that_only_looks_like_a_label_is_caught_before_the_deploy(shop):
    claim(shop.session("celery@host1"))
    with pytest.raises(DrydockError, match="celery@host1"):
        update(shop)


@pytest.mark.parametrize("level", ["read committed", "serializable"])
def test_a_session_has_one_row_however_long_it_polls(shop, conn, level):
    worker = shop.session(level=level)
    for _ in range(5):
        claim(worker)
        worker.execute("reset drydock_shop.polled; reset drydock_shop.claimants")
    assert scalar(conn, "select count(*) from drydock_shop.seen") == 1


def test_old_sessions_are_forgotten_but_not_their_labels(shop, conn):
    claim(shop.session("emails@v1"))
    shop.age("1 day")
    conn.execute("""
        insert into drydock_shop.seen select n, 'app', 'default', 'unlabelled', n, '{}', at, at
        from generate_series(1, 6000) as n,
            lateral (select now() - interval '5 minutes' - n * interval '1ms') as t (at)""")
    claim(shop.session())
    assert scalar(conn, "select count(*) from drydock_shop.seen") <= 5001
    assert {each.label for each in shop.target.versions()} == {"v1", "unlabelled"}
