"""Producers, workers and operators on their own connections, with every feature at once.

The verdict comes from the claims' own times: a claim is stamped before it commits, and its end before its slot is free.
Any error fails the test, a deadlock included.
"""

import random
import threading

from tests.support.waiting import wait_until

ROUNDS = 40
QUEUES = ["default", "other"]

MOST_AT_ONCE = """
    select max(running) from (
        select sum(e.step) over (partition by {key} order by e.at, e.step) as running
        from drydock.attempts a join drydock.jobs j on j.id = a.job_id,
            lateral (values (a.claimed_at, 1), (a.ended_at, -1)) e (at, step)
        where {key} is not null
    ) timeline
"""
OUT_OF_ORDER = """
    select job_id from (
        select a.job_id, lag(a.job_id) over (partition by j.group_key order by a.claimed_at) as previous
        from drydock.attempts a join drydock.jobs j on j.id = a.job_id where j.group_key like 'ordered%'
    ) sequence where job_id < previous
"""
EARLY_PARENTS = """
    select parent.job_id from drydock.attempts parent join drydock.jobs child on child.parent_id = parent.job_id
    where parent.claimed_at < child.finished_at and 'steady' = any(child.tags)
"""


def some_job(rng, **extra):
    options = {
        "queue": rng.choice(QUEUES),
        "priority": rng.randrange(2),
        "concurrency_key": f"c:{rng.randrange(3)}",
        "rate_key": "r",
        "group_key": f"shared{rng.randrange(4)}",
        "payload": {"tenant": rng.randrange(3)},
    }
    return {key: value for key, value in options.items() if rng.random() < 0.4} | {"max_attempts": 2} | extra


def produce(q, seed):
    rng = random.Random(seed)
    steady = []
    for _ in range(ROUNDS):
        with q.conn.transaction():
            ordered = [some_job(rng, group_key=f"ordered{seed}{rng.randrange(3)}", tags=["steady"]) for _ in range(3)]
            tree = [some_job(rng, tags=["steady"], parent=parent) for parent in (None, 0, 0, 1)]
            steady += q.ids(*tree, *ordered)
        q.enqueue_many(
            *[
                some_job(rng, dedup_key=key, on_duplicate=rng.choice(["ignore", "replace"]))
                for key in rng.sample("abcd", 3)
            ]
        )
        q.enqueue_many(*[some_job(rng, workflow_run="run", stage=stage) for stage in rng.sample("abcd", 3)])
        q.enqueue_many(*[some_job(rng, parent=parent) for parent in (None, 0, 0)])
    return steady


def work(q, seed, stop):
    rng = random.Random(seed)
    worker, cursor, completed = q.worker(queues=QUEUES), None, []
    while not stop.is_set():
        reply = q.call("claim", worker, rng.randint(1, 8), cursor)
        cursor = reply.next_cursor
        ids = [job["id"] for job in reply.jobs or []]
        if not ids:
            stop.wait(0.01)
            continue
        q.call("heartbeat", worker, ids, [reply.token] * len(ids))
        if (dice := rng.random()) < 0.1:
            q.call("fail", ids.pop(), reply.token, "boom", delay="0")
        elif dice < 0.15:
            q.call("release", [ids.pop()], [reply.token])
        elif dice < 0.2:
            q.call("release_unheld", worker, ids[1:])
        answers = q.call("complete_many", ids, [reply.token] * len(ids))
        completed += [job_id for job_id, answer in zip(ids, answers, strict=True) if answer == "applied"]
    return completed


def operate(q, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        ids = q.value("select array(select id from drydock.jobs where tags = '{}' order by id desc limit 12)")
        q.table(rng.choice(["cancel_jobs", "retry_jobs"]), rng.sample(ids, len(ids) // 2))
        q.call("maintain")
        with q.conn.transaction():
            q.call("set_function_enabled", "f", True)
            for queue in rng.sample(QUEUES, 2):
                q.call("set_queue_paused", queue, False)


def test_no_job_is_lost_reordered_or_run_past_a_limit(q, session, background):
    q.call("declare_concurrency_limit", "c", 2)
    q.call("declare_rate_limit", "r", 2000, burst=3)
    q.call("declare_fairness", "default", "tenant", 2)
    q.call("create_function", "f")
    stop = threading.Event()
    workers = [background(work, session(), seed, stop) for seed in range(4)]
    try:
        operators = [background(operate, session(), seed) for seed in range(2)]
        producers = [background(produce, session(), seed) for seed in range(3)]
        steady = [job_id for producer in producers for job_id in producer.result()]
        for operator in operators:
            operator.result()
        wait_until(lambda: any(w.done() for w in workers) or not q.value("select count(*) from drydock.live_job"))
    finally:
        stop.set()
    completed = [job_id for worker in workers for job_id in worker.result()]

    assert len(completed) == len(set(completed))
    assert set(steady) == set(completed).intersection(steady) | set(
        q.value("select array(select id from drydock.jobs where status = 'dead' and id = any(%s))", steady)
    )
    assert q.value(MOST_AT_ONCE.format(key="j.group_key")) == 1
    assert q.value(MOST_AT_ONCE.format(key="j.concurrency_key")) <= 2
    assert q.value(MOST_AT_ONCE.format(key="case when j.queue = 'default' then j.payload->>'tenant' end")) <= 2
    assert q.rows(OUT_OF_ORDER) == q.rows(EARLY_PARENTS) == []
