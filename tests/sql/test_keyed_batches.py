"""A batch takes its keys all at once, or singly if someone comes in between. It ends as separate calls would."""

import json
import random

import pytest

from tests.sql.claiming.test_plans import reads_of
from tests.sql.protocol import refused
from tests.support.waiting import wait_until_blocked_by

KEYS = {
    "ignore": lambda name: {"dedup_key": name},
    "replace": lambda name: {"dedup_key": name, "on_duplicate": "replace"},
    "stage": lambda name: {"workflow_run": "run", "stage": name},
}
STORED = """
    select payload::text, dedup_key, stage, revision, token is not null as runs, waits_for > 0 as waits, group_key,
        cancel_requested_at is not null as stops, rank() over (partition by group_key order by group_position)
    from drydock.live_job union all
    select payload::text, dedup_key, stage, 0, null, null, null, null, null from drydock.finished_job order by 1
"""


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_ends_as_its_jobs_would_one_by_one(q, seed):
    chance, worker = random.Random(seed), q.worker()
    q.enqueue_many(
        *({"payload": f"old {key} {n}", **KEYS[key](str(n))} for n in range(6) for key in ("ignore", "stage"))
    )
    q.complete(q.claim(worker, 4))
    q.claim(worker, 4)
    jobs = [
        {"payload": n, "group_key": chance.choice([None, "g"])} | chance.choice([*KEYS.values(), lambda _: {}])(name)
        for n, name in enumerate(chance.choices("012345678", k=50))
    ]

    def ending(batches):
        with q.conn.transaction(force_rollback=True):
            answers = [answer for batch in batches for answer in q.enqueue_many(*batch)]
            return [(outcome, getattr(q.job(id), "payload", None)) for id, outcome in answers], q.rows(STORED)

    assert ending([jobs]) == ending([job] for job in jobs)


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize(("key", "outcome"), [("ignore", "ignored"), ("replace", "replaced"), ("stage", "replaced")])
def test_a_batch_waits_in_key_order_for_a_twin_that_has_not_committed(q, session, background, key, outcome, ending):
    first = session()
    first.conn.execute("begin; set local lock_timeout = '20s'")
    first.enqueue(**KEYS[key]("b"))
    batch = background(session().enqueue_many, *map(KEYS[key], "cba"))
    wait_until_blocked_by(q.conn, first.conn)
    first.enqueue(**KEYS[key]("c"))
    first.conn.execute(ending)
    answers = batch.result()
    assert [each.outcome for each in answers] == [outcome if ending == "commit" else "inserted"] * 2 + ["inserted"]
    assert q.value("select array_agg(id order by id) from drydock.jobs") == sorted(each.id for each in answers)


@pytest.mark.parametrize("key", ["replace", "stage"])
def test_a_batch_gives_up_its_keys_while_a_twin_is_busy(q, session, background, key):
    q.enqueue(**KEYS[key]("b"))
    worker, claimer = q.worker(), session()
    with claimer.conn.transaction():
        claimer.claim(worker)
        batch = background(session().enqueue_many, *map(KEYS[key], "abc"))
        wait_until_blocked_by(q.conn, claimer.conn)
        claimer.enqueue_many(*map(KEYS[key], "ac"))
    assert [each.outcome for each in batch.result()] == [
        "replaced",
        "refused" if key == "replace" else "replaced",
        "replaced",
    ]


def test_a_batch_holds_no_stage_while_it_waits_for_a_retry(q, session, background):
    a, b = q.ids(*map(KEYS["stage"], "ab"))
    q.table("cancel_jobs", [a, b])
    operator = session()
    with operator.conn.transaction():
        operator.table("retry_jobs", [b])
        batch = background(session().enqueue_many, *map(KEYS["stage"], "ab"))
        wait_until_blocked_by(q.conn, operator.conn)
        assert operator.call("retry_jobs", [a]).outcome == "applied"
    assert [each.outcome for each in batch.result()] == ["replaced"] * 2
    assert q.value("select array_agg(id order by id) from drydock.jobs") == [each.id for each in batch.result()]


def test_a_twin_that_is_claimed_while_the_batch_waits_is_not_replaced(q, session, background):
    twin, first = q.enqueue(dedup_key="a"), session()
    with first.conn.transaction(force_rollback=True):
        first.enqueue(dedup_key="b")
        batch = background(session().enqueue_many, *map(KEYS["replace"], "ab"))
        wait_until_blocked_by(q.conn, first.conn)
        claimed = q.claim(q.worker())
    assert batch.result()[0] == (twin, "refused")
    assert q.complete(claimed) == ["applied"]


def test_a_duplicate_is_ignored_without_waiting_for_whoever_finishes_its_twin(q, session):
    twin, handler = q.enqueue(dedup_key="a"), session()
    claimed = q.claim(q.worker())
    q.conn.execute("set lock_timeout = '5s'")
    with handler.conn.transaction():
        handler.complete(claimed)
        assert q.enqueue(dedup_key="a") == q.ids({"dedup_key": "a"}, {"dedup_key": "b"})[0] == twin


@pytest.mark.parametrize("key", KEYS)
def test_a_batch_reads_only_its_own_keys(q, key):
    def enqueue(names):
        q.enqueue_many(*(KEYS[key](str(name)) for name in names))

    q.conn.execute("vacuum analyze")
    for _ in range(2):
        enqueue(range(10))
    enqueue(range(4000))
    q.complete(q.claim(q.worker(), 2000))
    reads = reads_of(q, lambda: enqueue(range(1995, 2005)))
    assert sum(reads.values()) < 200, reads


def test_lines_are_checked_as_any_batch_is(q):
    def lines(variants, choices, payloads="1\n2\n3"):
        return q.call("enqueue_lines", json.dumps([{"kind": "k", **each} for each in variants]), choices, payloads)

    for arguments, message in [
        (([{}, {"stage": "a"}], "{0,0,1}"), "index 2 is refused: workflow_run and stage"),
        (([{}, {"parent": 1}], "{0,1,1}"), "index 1 is refused: parent"),
        (([{"parent": 0}], None), "earlier job"),
        (([{"dedupkey": "a"}], None), "unknown key"),
        (([{}, {}], "{0,1}"), "do not fit"),
        (([{}], None, '1\n"\\u0000"'), "cannot read"),
    ]:
        with refused(message):
            lines(*arguments)
    assert lines([{}], None, "") == ([], None)
    assert lines([{"dedup_key": "a"}], None).outcomes == ["inserted", "ignored", "ignored"]
    q.configure(max_payload_bytes=1)
    for variant in ({}, {"dedup_key": "a"}):
        with refused("the limit is", "54000"):
            lines([variant], None, "1\n22")
