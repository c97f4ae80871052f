import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest
from opentelemetry.sdk.trace import TracerProvider
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from drydock import Client, InvalidInputError, InvalidLimitError
from drydock.migrate.install import install
from tests.support.waiting import scalar

LATER = datetime(2100, 1, 1, tzinfo=UTC)
BAD_PAYLOADS = [
    ({"a": ["x", "nul\x00"]}, r"payload\.a\[1\] has a NUL"),
    ({"a": "\ud800"}, r"payload\.a has a lone surrogate"),
    ({"n": math.nan}, r"payload\.n is nan"),
    ({"when": LATER}, r"payload\.when is of type datetime"),
    ("x" * 10_000_000, "payload is 10,000,002 bytes"),
]


def stored(conn):
    return scalar(conn, "select count(*) from drydock.jobs")


def test_every_option_is_stored(either):
    options = {
        "queue": "q", "priority": -3, "run_at": LATER, "max_attempts": 5, "tags": ["a", 'b,"{'], "dedup_key": "d",
        "backoff": timedelta(days=2), "retention": timedelta(microseconds=1), "group_key": "g", "concurrency_key": "c",
        "rate_key": "r", "rate_cost": 2.5,
    }  # fmt: skip
    added = either.enqueue("k", {"to": "é'%s$1"}, **options)
    job = either.get_job(added.id)
    assert (added.outcome, job.kind, job.payload, job.status) == ("inserted", "k", {"to": "é'%s$1"}, "scheduled")
    assert {name: getattr(job, name) for name in options} == options


def test_payloads_come_back_exactly_by_every_path(client):
    payloads = [None, "text", "", 0, 2**70, -0.0, 1e300, 0.1, [], {"b": 1, "a": [None, "\\u0000 😀"]}, "x" * 100_000]
    added = [client.enqueue("k", payload) for payload in payloads]
    added += [client.enqueue("k", payload, tags=["t"]) for payload in payloads]
    added += client.enqueue_many({"kind": "k", "payload": payload} for payload in payloads)
    added += client.enqueue_many([{"kind": "k", "payload": payload, "tags": ["t"]} for payload in payloads])
    assert repr([client.get_job(job.id).payload for job in added]) == repr(payloads * 4)
    assert repr([job.payload for job in client.list_jobs().jobs]) == repr(payloads * 4)


def test_a_missing_payload_is_an_empty_object_and_a_dataclass_is_its_fields(client):
    @dataclass
    class Mail:
        to: str

    client.enqueue("k")
    client.enqueue("k", Mail("a"))
    client.enqueue_many([{"kind": "k", "payload": 1}, {"kind": "k"}])
    client.enqueue_many([{"kind": "k"}, {"kind": "other", "queue": None, "delay": None}])
    assert [job.payload for job in client.list_jobs().jobs] == [{}, {"to": "a"}, 1, {}, {}, {}]


@pytest.mark.parametrize("odd", [{"kind": "o"}, {"queue": "o"}, {"priority": 1}, {"max_attempts": 1}, {"tags": ["o"]}])
def test_one_job_that_differs_keeps_its_difference(client, odd):
    jobs = [{"kind": "k", "payload": 0}, {"kind": "k", "payload": 1, **odd}, {"kind": "k", "payload": 2}]
    found = [client.get_job(job.id) for job in client.enqueue_many(jobs)]
    [(name, value)] = odd.items()
    assert [(job.payload, getattr(job, name) == value) for job in found] == [(0, False), (1, True), (2, False)]


def test_a_batch_is_ordered_atomic_and_bounded(either, conn):
    assert either.enqueue_many([]) == []
    shared = {"kind": "k", "queue": "q", "priority": 2, "max_attempts": 3, "run_at": LATER}
    added = either.enqueue_many([{**shared, "payload": n} for n in range(50)])
    jobs = either.list_jobs().jobs
    assert [(job.id, job.payload) for job in jobs] == [(job.id, n) for n, job in enumerate(added)]
    assert {name: getattr(jobs[-1], name) for name in shared} == shared
    with pytest.raises(InvalidInputError, match="workflow_run and stage go together"):
        either.enqueue_many([{"kind": "k"}, {"kind": "k", "stage": "s"}])
    with pytest.raises(InvalidLimitError, match="max_enqueue_batch"):
        either.enqueue_many([{"kind": "k"}] * 10_001)
    assert stored(conn) == 50


@pytest.mark.parametrize("shapes", [3, 101])
@pytest.mark.parametrize("fair", [False, True])
def test_jobs_of_several_shapes_keep_their_own(client, shapes, fair):
    client.declare_fairness("q1" if fair else "elsewhere", "tenant", 1)
    wanted = [(f"k{n % shapes}", f"q{n % shapes}", n % shapes, n) for n in range(202)]
    added = client.enqueue_many(dict(zip(("kind", "queue", "priority", "payload"), job, strict=True)) for job in wanted)
    jobs = client.list_jobs(limit=1000).jobs
    assert [(job.kind, job.queue, job.priority, job.payload) for job in jobs] == wanted
    assert [job.id for job in jobs] == [job.id for job in added]


def test_a_refusal_names_the_job_and_the_field(client, conn):
    looped = {"kind": "k", "children": []}
    looped["children"].append(looped)
    for job, message in [
        ({"kind": "k", "payload": {"a": math.inf}}, r"jobs\[1\]\.payload\.a is inf"),
        ({"kind": "k", "queeu": "q"}, r"jobs\[1\] has the unknown option 'queeu'. Did you mean queue"),
        ({"payload": 1}, r"jobs\[1\] is refused: object missing required field `kind`"),
        ({"kind": ""}, r"jobs\[1\]\.kind is refused"),
        ({"kind": "k\x00"}, r"jobs\[1\]\.kind has a NUL"),
        ({"kind": "k", "group_key": "\ud800"}, r"jobs\[1\]\.group_key has a lone surrogate"),
        ({"kind": "k", "tags": ["a", "\x00"]}, r"jobs\[1\]\.tags has a NUL"),
        ({"kind": "k", "tags": ["\ud800"]}, r"jobs\[1\]\.tags has a lone surrogate"),
        ({"kind": "k", "tags": "urgent"}, r"jobs\[1\]\.tags is refused"),
        ({"kind": "k", "priority": 2**31}, r"jobs\[1\]\.priority is refused"),
        ({"kind": "k", "delay": "soon"}, "'soon' is not a duration"),
        ({"kind": "k", "run_at": LATER.replace(tzinfo=None)}, "without a time zone"),
        ({"kind": "k", "children": [{"kind": "k", "max_attempts": 0}]}, r"jobs\[1\]\.children\[0\]\.max_attempts"),
        (looped, "contains itself"),
        ("k", r"jobs\[1\] is of type str"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            client.enqueue_many([{"kind": "k"}, job])
    with pytest.raises(InvalidInputError, match="Pass a list"):
        client.enqueue_many({"kind": "k"})
    with pytest.raises(InvalidInputError, match="unknown option 'dedupe_key'"):
        client.enqueue("k", dedupe_key="d")
    assert stored(conn) == 0


def test_jobs_commit_and_roll_back_with_the_callers_transaction(either, flavour, dsn, conn):
    mine = flavour.connection(dsn)
    mine.subject.row_factory = dict_row
    mine.subject.cursor_factory = psycopg.AsyncClientCursor if flavour.runner else psycopg.ClientCursor
    for end, expected in ((mine.rollback, 0), (mine.commit, 4)):
        either.enqueue_many([{"kind": "k"}], conn=mine)
        either.enqueue("k", conn=mine)
        either.enqueue("k", dedup_key="d", conn=mine)
        either.using(mine).enqueue("k", tags=["t"])
        assert (len(either.using(mine).list_jobs().jobs), stored(conn)) == (4, 0)
        end()
        assert stored(conn) == expected


def test_an_autocommit_connection_commits_at_once_or_with_its_block(client, conn):
    client.enqueue("k", conn=conn)
    client.enqueue_many([{"kind": "k"}], conn=conn)
    with conn.transaction(force_rollback=True):
        client.enqueue_many([{"kind": "k"}], conn=conn)
    with conn.pipeline():
        client.enqueue("k", conn=conn)
    assert len(client.list_jobs().jobs) == 3


def test_the_callers_transaction_survives_every_refusal(either, flavour, dsn, conn):
    mine = flavour.connection(dsn)
    either.enqueue("k", conn=mine)
    for payload, message in BAD_PAYLOADS:
        with pytest.raises(InvalidInputError, match=message):
            either.enqueue("k", payload, conn=mine)
        with pytest.raises(InvalidInputError, match=message):
            either.enqueue_many([{"kind": "k", "payload": payload}], conn=mine)
    either.configure(max_payload_bytes=10, max_enqueue_batch=1)
    for refused_by_sql in (
        lambda: either.enqueue("k", "x" * 9, conn=mine),
        lambda: either.enqueue("k", "x" * 9, dedup_key="d", conn=mine),
        lambda: either.enqueue("k", stage="s", conn=mine),
        lambda: either.enqueue_many([{"kind": "k"}] * 2, conn=mine),
    ):
        with pytest.raises(InvalidInputError):
            refused_by_sql()
    either.enqueue("k", "x" * 8, conn=mine)
    mine.commit()
    assert stored(conn) == 2


@pytest.mark.parametrize(
    ("encoding", "job"), [("LATIN1", {"kind": "k", "payload": "😀"}), ("SQL_ASCII", {"kind": "é" * 128})]
)
def test_the_callers_transaction_survives_what_the_databases_encoding_refuses(conn, server, dsn, encoding, job):
    conn.execute(f"create database narrow template template0 encoding '{encoding}' locale 'C'")
    try:
        install(narrow := make_conninfo(dsn, dbname="narrow"))
        with psycopg.connect(narrow, client_encoding="utf8") as mine:
            Client.on(mine).enqueue("k", "é")
            with pytest.raises(InvalidInputError):
                Client.on(mine).enqueue(**job)
            assert stored(mine) == 1
    finally:
        server.drop_database("narrow")


def test_ordinary_jobs_open_no_subtransaction(client, conn):
    with conn.transaction():
        for options in ({}, {"dedup_key": "d"}, {"group_key": "g", "delay": 5}):
            client.enqueue("k", conn=conn, **options)
    assert scalar(conn, "select count(distinct xmin::text) from drydock.live_job") == 1


def test_the_wrong_kind_of_connection_is_named(either, dsn):
    with pytest.raises(InvalidInputError, match="conn is of type str"):
        either.enqueue("k", conn=dsn)


def test_the_current_span_becomes_the_jobs_trace_context(either):
    given = f"00-{'1' * 32}-{'2' * 16}-01"
    either.enqueue("k", tracestate="orphan=1")
    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("request") as span:
        either.enqueue("k")
        either.enqueue_many([{"kind": "k"}] * 2)
        either.enqueue("k", traceparent=given, tracestate="a=1")
    context = span.get_span_context()
    current = f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
    found = [(job.traceparent, job.tracestate) for job in either.list_jobs().jobs]
    assert found == [(None, None), (current, None), (current, None), (current, None), (given, "a=1")]


def test_a_batch_tells_apart_the_hour_that_the_clocks_repeat(client):
    times = [datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=fold) for fold in (0, 1)]
    added = client.enqueue_many({"kind": "k", "run_at": at} for at in times)
    assert [client.get_job(job.id).run_at.timestamp() for job in added] == [at.timestamp() for at in times]


def test_siblings_may_be_alike(either):
    tree = {"kind": "k", "children": [{"kind": "k"}] * 2}
    first, lone, second = either.enqueue_many([tree, {"kind": "k"}, tree])
    for parent in (first, second):
        assert [job.id for job in either.list_jobs(parent_id=parent.id).jobs] == [job.id for job in parent.children]
    assert (len(first.children), lone.children, len(second.children)) == (2, (), 2)


def test_jobs_that_share_their_options_each_get_all_of_them(client):
    options = {
        "queue": "q", "priority": -3, "run_at": LATER, "max_attempts": 5, "tags": ["a", 'b,"{', "NULL", "\\u0000"],
        "backoff": timedelta(days=2), "retention": timedelta(microseconds=1), "tracestate": "a=1",
        "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
    }  # fmt: skip
    added = client.enqueue_many([{"kind": "k", "payload": "a\nb", **options}, {"kind": "k", "tags": []}] * 2)
    for each in (*added[::2], client.enqueue("k", "a\nb", **options)):
        job = client.get_job(each.id)
        assert (job.payload, job.status, {name: getattr(job, name) for name in options}) == (
            "a\nb",
            "scheduled",
            options,
        )
    assert {client.get_job(each.id).status for each in added[1::2]} == {"ready"}


def test_enqueueing_survives_a_borrower_who_deallocates_its_statements(client, conn):
    for _ in range(2):
        client.enqueue("k")
        client.enqueue_many([{"kind": "k"}])
        with client.transaction() as lent:
            lent.execute("deallocate all")
    client.enqueue("k")
    assert stored(conn) == 5
