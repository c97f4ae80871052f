import json

import pytest

from tests.sql.protocol import refused
from tests.support.waiting import wait_until_blocked_by


def test_a_payload_may_be_a_literal_json_jsonb_or_text(q):
    for expression in ["'{\"x\": 1}'", "jsonb_build_object('x', 1)", "json_build_object('x', 1)", "'{\"x\":1}'::text"]:
        q.value(f"select drydock.enqueue(kind => 'k', payload => {expression})")
    q.value("select drydock.enqueue('k')")
    assert q.rows("select payload->>'x' as x, queue, status from drydock.jobs order by id") == [
        (x, "default", "ready") for x in ["1", "1", "1", "1", None]
    ]


def test_payloads_come_back_as_they_were_written(q):
    texts = [
        '{"b":1e22,"a":[1.0,-0.0,1e999]}',
        "null",
        '"text"',
        "1.50",
        "[]",
        "false",
        '{"é":"\\ud83d\\ude00\\\\u0000"}',
    ]
    for text in texts:
        q.call("enqueue", "k", text)
    q.call("enqueue_batch", "k", f"[{','.join(texts)}]")
    q.table("enqueue_many", "[" + ",".join(f'{{"kind":"k","payload":{text}}}' for text in texts) + ',{"kind":"k"}]')
    assert [job.fields["payload"] for job in q.claim(q.worker())] == [*texts, *texts, *texts, "{}"]


@pytest.mark.parametrize("text", ['{"a":"\\u0000"}', '{"a":["\\ud800"]}', '"\\u0000"'])
def test_json_that_postgresql_could_not_read_back_is_refused(q, text):
    with refused("cannot read"):
        q.call("enqueue", "k", text)
    with refused("cannot read"):
        q.call("enqueue_batch", "k", f"[{text}]")
    with refused("cannot read"):
        q.call("complete", 1, 1, text)


def test_a_large_payload_leaves_the_hot_table_small_and_keeps_its_keys(q):
    q.call("declare_fairness", "default", "tenant", 1)
    q.value(
        "select count(drydock.enqueue('k', json_build_object('tenant', 7, 'blob', blob)))"
        "from generate_series(1, 3), (select string_agg(md5(n::text), '') from generate_series(1, 30000) n) b (blob)"
    )
    (job,) = q.claim(q.worker())
    assert len(json.loads(job.fields["payload"])["blob"]) == 960_000
    assert q.value("select pg_relation_size('drydock.live_job')") == 8192


def test_sizes_are_bounded_by_settings(q):
    q.configure(max_payload_bytes=10, max_enqueue_batch=2, max_result_bytes=3)
    for call in (
        lambda: q.enqueue(payload={"a": "0123456789"}),
        lambda: q.enqueue_many({"payload": "0123456789"}),
        lambda: q.call("enqueue_batch", "k", '["0123456789"]'),
        lambda: q.enqueue_many({}, {}, {}),
        lambda: q.fill(3),
        lambda: q.call("complete", 1, 1, "1234"),
    ):
        with refused("the limit is", "54000"):
            call()
    assert q.value("select count(*) from drydock.jobs") == 0


def test_a_bad_job_refuses_its_whole_batch_and_says_why(q):
    for job, message in [
        ({"kind": None}, "index 1 is refused: kind"),
        ({"queue": ""}, "queue needs"),
        ({"dedupkey": "a"}, 'unknown key "dedupkey"'),
        ({"priority": "high"}, "cannot be read"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"run_at": "infinity"}, "run_at"),
        ({"delay": "-1s"}, "delay"),
        ({"group_key": "g" * 256}, "255"),
        ({"tags": [["a"]]}, "flat"),
        ({"tags": [None]}, "strings"),
        ({"on_duplicate": "merge"}, "on_duplicate"),
        ({"stage": "a"}, "go together"),
        ({"rate_key": "r", "rate_cost": "NaN"}, "rate_cost"),
        ({"traceparent": "x"}, "W3C"),
        ({"traceparent": f"00-{'0' * 32}-{'1' * 16}-01"}, "W3C"),
        ({"traceparent": f"00-{'1' * 32}-{'0' * 16}-01"}, "W3C"),
        ({"traceparent": f"ff-{'1' * 32}-{'1' * 16}-01"}, "W3C"),
        ({"traceparent": f"00-{'1' * 32}-{'1' * 16}-01-more"}, "W3C"),
        ({"traceparent": f"00-{'A' * 32}-{'1' * 16}-01"}, "W3C"),
        ({"traceparent": f"01-{'1' * 32}-{'1' * 16}-01-{'x' * 201}"}, "W3C"),
        ({"traceparent": f"01-{'1' * 32}-{'1' * 16}-01x"}, "W3C"),
        ({"parent": 1}, "earlier job"),
        ({"parent": 0, "dedup_key": "a"}, "tree"),
    ]:
        with refused(message):
            q.enqueue_many({}, job)
    for batch in ("{}", "[1]", "[null]"):
        with refused("array|cannot be read"):
            q.table("enqueue_many", batch)
    with refused("kind"):
        q.enqueue("")
    assert (q.value("select count(*) from drydock.jobs"), q.enqueue_many(), q.fill(0)) == (0, [], [])


def test_a_tracestate_needs_its_parent(q):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    q.enqueue_many({"tracestate": "a=1"}, {"traceparent": parent, "tracestate": "a=1"})
    extras = [job.fields["extra"] for job in q.claim(q.worker())]
    assert extras == [None, {"traceparent": parent, "tracestate": "a=1"}]


def test_a_batch_notifies_each_queue_once_unless_switched_off(q, session):
    listener = session().conn
    listener.execute("listen drydock")
    q.enqueue_many(*[{"queue": name} for name in "ab" * 50])
    q.configure(notify=False)
    q.enqueue()
    q.fill(2)
    q.conn.execute("notify drydock, 'end'")
    assert sorted(note.payload for note in listener.notifies(timeout=30, stop_after=3)) == ["end", "q:a", "q:b"]


def test_a_dedup_key_is_held_through_every_live_state(q):
    ignore, replace = {"dedup_key": "a"}, {"dedup_key": "a", "on_duplicate": "replace", "payload": 2}
    first, *twins = q.enqueue_many(ignore, ignore, replace)
    assert [first, *twins] == [(first.id, outcome) for outcome in ("inserted", "ignored", "replaced")]
    worker = q.worker()
    (job,) = q.claim(worker)
    assert job.fields["payload"] == "2"
    assert [row.outcome for row in q.enqueue_many(ignore, replace)] == ["ignored", "refused"]
    q.end("fail", job, "e")
    assert q.enqueue_many(replace) == [(first.id, "replaced")]
    assert (q.job(first.id).status, q.job(first.id).attempt) == ("ready", 0)
    q.end("fail", q.claim(worker)[0], "e", False)
    assert q.enqueue_many(ignore)[0].outcome == "inserted"
    assert q.call("retry_jobs", [first.id]).outcome == "conflict"


@pytest.mark.parametrize(("ending", "outcome"), [("commit", "ignored"), ("rollback", "inserted")])
def test_a_twin_in_an_open_transaction_decides_when_it_ends(q, session, background, ending, outcome):
    first = session()
    first.conn.execute("begin")
    first.enqueue(dedup_key="a")
    second = background(session().enqueue_many, {"dedup_key": "a"})
    wait_until_blocked_by(q.conn, first.conn)
    first.conn.execute(ending)
    assert second.result() == [(q.value("select id from drydock.jobs"), outcome)]


def test_a_replace_that_loses_to_a_claim_is_refused_and_keeps_no_lock(q, session, background):
    job_id = q.enqueue(dedup_key="a")
    worker, claimer, producer = q.worker(), session(), session()
    producer.conn.execute("begin")
    with claimer.conn.transaction():
        claimed = claimer.claim(worker)
        replaced = background(producer.enqueue_many, {"dedup_key": "a", "on_duplicate": "replace"})
        wait_until_blocked_by(q.conn, claimer.conn)
    assert replaced.result() == [(job_id, "refused")]
    assert q.complete(claimed) == ["applied"]


@pytest.mark.parametrize("state", ["ready", "running", "backoff", "completed", "dead"])
def test_a_stage_enqueued_again_is_one_fresh_job(q, state):
    stage = {"workflow_run": "run", "stage": "a"}
    q.enqueue_many(stage)
    worker = q.worker()
    held = q.claim(worker) if state != "ready" else []
    if state == "completed":
        q.complete(held)
    elif state in ("backoff", "dead"):
        q.end("fail", held[0], "e", state == "backoff")
    (again,) = q.enqueue_many(stage)
    assert again.outcome == "replaced"
    assert q.rows("select id, status, attempt from drydock.jobs where stage = 'a'") == [(again.id, "ready", 0)]
    if state == "running":
        assert q.call("heartbeat", worker, [held[0].id], [held[0].token]).answers == ["cancel"]


def test_a_run_is_listed_cancelled_and_deleted_by_stage(q):
    a, b, c, other = q.ids(*[{"workflow_run": run, "stage": stage} for run, stage in ("ra", "rb", "rc", "sa")])
    q.complete(q.claim(q.worker(), 1))
    assert q.call("cancel_workflow", "r") == 2
    assert q.statuses([a, b, c, other]) == ["completed", "cancelled", "cancelled", "ready"]
    assert q.call("delete_workflow_stages", "r", ["a", "b"]) == 2
    assert [row.id for row in q.table("list_jobs", workflow_run="r")] == [c]


def test_variants_and_their_choices_must_fit(q):
    two = '[{"kind": "a"}, {"kind": "b", "tags": ["t"], "delay": "1 hour"}]'
    for choices in (None, "{0}", "{0,2}", "{-1,0}", "{0,null}", "{0,1,1}"):
        with refused("do not fit"):
            q.call("enqueue_variants", two, choices, "[1, 2]")
    with refused("1 to 100 variants"):
        q.call("enqueue_variants", '[{"kind": "a", "dedup_key": "d"}]', None, "[1, 2]")
    jobs = map(q.job, q.call("enqueue_variants", two, "{1,0}", "[1, 2]"))
    assert [(job.kind, job.payload, job.tags, job.status) for job in jobs] == [
        ("b", 1, ["t"], "scheduled"),
        ("a", 2, [], "ready"),
    ]


def test_a_tracestate_that_is_too_long_is_refused_without_a_traceparent_too(q):
    with refused("tracestate is longer"):
        q.enqueue(tracestate="x" * 2049)
