import asyncio
import inspect
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.conninfo import make_conninfo

import drydock
from drydock import AsyncClient, Client
from drydock.db.connect import connect, connect_async
from tests.support.network import Proxy, pgbouncer
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by

OURS = "from pg_stat_activity where datname = current_database() and application_name = 'drydock client'"


def test_both_clients_have_the_same_methods_with_real_signatures():
    names = [name for name in dir(Client) if not name.startswith("_")]
    assert names == [name for name in dir(AsyncClient) if not name.startswith("_")]
    for name in set(names) - {"using", "on", "transaction"}:
        plain, awaited = getattr(Client, name), getattr(AsyncClient, name)
        assert inspect.iscoroutinefunction(awaited) and not inspect.iscoroutinefunction(plain)
        assert inspect.signature(plain) == inspect.signature(awaited)
    signature = inspect.signature(Client().enqueue)
    assert (next(iter(signature.parameters)), signature.return_annotation) == ("kind", drydock.Enqueued)


def test_an_application_loads_no_terminal_library():
    program = (
        "import sys; from drydock import *; print({'typer', 'rich', 'jinja2', 'opentelemetry'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_an_unreachable_database_is_named_at_once(flavour, tmp_path):
    client = flavour.client(f"host={tmp_path} password=hunter2", pool_size=1, pool_timeout="1h")
    for _ in range(2):
        with pytest.raises(drydock.UnreachableError, match="Check that the server is up") as caught:
            client.enqueue("k")
        assert "hunter2" not in repr(caught.value)


def test_bad_settings_are_refused():
    for arguments in ({"dsn": "postgres://u:p@ss@host/db"}, {"pool_size": 0}):
        with pytest.raises(drydock.ConfigurationError):
            Client(**arguments)


def test_a_missing_schema_is_refused_and_nothing_is_created(flavour, empty_dsn):
    client, mine = flavour.client(empty_dsn), flavour.connection(empty_dsn)
    for conn in (None, mine):
        with pytest.raises(drydock.IncompatibleSchemaError, match="Run: drydock install"):
            client.enqueue("k", conn=conn)
    assert mine.execute("select to_regnamespace('drydock')").fetchone() == (None,)


def test_a_schema_that_is_too_new_is_refused(either, flavour, dsn, conn):
    conn.execute("update drydock.schema_version set version = 99, oldest_client = 99")
    for mine in (None, flavour.connection(dsn)):
        with pytest.raises(drydock.IncompatibleSchemaError, match="Upgrade the pg-drydock package"):
            either.enqueue("k", conn=mine)
    conn.execute("update drydock.schema_version set oldest_client = 1")
    assert either.enqueue("k").id == 1


def test_a_connection_that_the_server_ended_is_replaced_unnoticed(either, conn):
    either.enqueue("k")
    assert scalar(conn, f"select pg_terminate_backend(pid, 60000) {OURS}")
    either.enqueue("k")
    assert len(either.list_jobs().jobs) == 2


def test_a_silent_server_costs_one_bounded_call_which_is_not_repeated(flavour, dsn, client):
    with Proxy(dsn) as proxy:
        through = flavour.client(proxy.dsn)
        through.enqueue("k")
        through.subject._pool._idle[0][0].deadline = 0.1
        proxy.stall(new_connections_too=False)
        with pytest.raises(drydock.ConnectionLostError, match="no answer within"):
            through.enqueue("k")
        through.enqueue("k")
    assert len(client.list_jobs().jobs) == 2


def test_the_pool_is_bounded_and_says_when_it_is_closed(dsn, conn):
    with (
        Client(dsn, pool_size=1, pool_timeout="10ms") as client,
        connect(dsn) as holder,
        ThreadPoolExecutor() as threads,
    ):
        with holder.transaction():
            client.enqueue("k", dedup_key="d", conn=holder)
            blocked = threads.submit(client.enqueue, "k", dedup_key="d")
            wait_until_blocked_by(conn, holder)
            with pytest.raises(drydock.PoolError, match="the pool has 1"):
                client.enqueue("k")
        assert blocked.result().outcome == "ignored"
    with pytest.raises(drydock.PoolError, match="closed"):
        client.enqueue("k")
    wait_until(lambda: not scalar(conn, f"select count(*) {OURS}"))


def test_tasks_share_a_bounded_pool_which_survives_a_cancelled_call(dsn, conn, client):
    async def scenario(holder):
        async with AsyncClient(dsn, pool_size=1, pool_timeout="10ms") as narrow:
            blocked = asyncio.create_task(narrow.enqueue("k", dedup_key="d"))
            await asyncio.to_thread(wait_until_blocked_by, conn, holder)
            with pytest.raises(drydock.PoolError):
                await narrow.enqueue("k")
            blocked.cancel()
            await asyncio.wait([blocked])
            await narrow.enqueue("k")
        async with AsyncClient(dsn, pool_size=3) as wide:
            added = await asyncio.gather(*(wide.enqueue("k", n) for n in range(30)))
            assert len(wide._pool._idle) == 3
            return [(await wide.get_job(job.id)).payload for job in added]

    with connect(dsn) as holder, holder.transaction():
        client.enqueue("k", dedup_key="d", conn=holder)
        assert asyncio.run(scenario(holder)) == list(range(30))


@pytest.mark.parametrize("deallocated", [False, True])
def test_an_enqueue_is_not_sent_after_it_was_cancelled(local_server, dsn, conn, deallocated):
    async def scenario():
        async with AsyncClient(dsn, pool_size=1) as client:
            if deallocated:
                await client.enqueue("kept")
            async with client.transaction() as lent:
                await lent.execute("deallocate all")
            os.kill(backend := lent.info.backend_pid, signal.SIGSTOP)
            try:
                call = asyncio.create_task(client.enqueue("cancelled"))
                await asyncio.sleep(0)
                call.cancel()
            finally:
                os.kill(backend, signal.SIGCONT)
            await asyncio.wait([call])
            await client.enqueue("kept")

    asyncio.run(scenario())
    assert scalar(conn, "select array_agg(kind) from drydock.jobs") == ["kept"] * (1 + deallocated)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_connection_alone(client, conn):
    client.enqueue("k")
    ours = scalar(conn, f"select pid {OURS}")
    if not (child := os.fork()):
        try:
            client.enqueue("k")
            client.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert len(client.list_jobs().jobs) == 2
    wait_until(lambda: scalar(conn, f"select array_agg(pid) {OURS}") == [ours])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_calls(dsn, conn):
    with Client(dsn, pool_size=1, pool_timeout=0) as client, connect(dsn) as holder, ThreadPoolExecutor() as threads:
        with holder.transaction():
            client.enqueue("k", dedup_key="d", conn=holder)
            threads.submit(client.enqueue, "k", dedup_key="d")
            wait_until_blocked_by(conn, holder)
            if not (child := os.fork()):
                try:
                    client.enqueue("from_child")
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        assert scalar(conn, "select count(*) from drydock.jobs where kind = 'from_child'") == 1


def test_a_client_outlives_its_event_loop(dsn):
    async def crowd():
        return await asyncio.gather(*(client.enqueue("k") for _ in range(3)))

    client = AsyncClient(dsn, pool_size=1)
    try:
        assert [job.id for _ in range(2) for job in asyncio.run(crowd())] == [1, 2, 3, 4, 5, 6]
    finally:
        asyncio.run(client.close())


def test_a_refusal_does_not_roll_back_a_job_that_another_task_added(dsn, client):
    async def scenario():
        async with AsyncClient(dsn) as shared, await connect_async(dsn, purpose="test") as mine, mine.transaction():
            using = shared.using(mine)
            await using.enqueue("first")
            return await asyncio.gather(using.enqueue("k", stage="s"), using.enqueue("kept"), return_exceptions=True)

    refused, kept = asyncio.run(scenario())
    assert isinstance(refused, drydock.InvalidInputError)
    assert client.get_job(kept.id).kind == "kept"


def test_the_sessions_formats_do_not_matter(client, dsn):
    job = client.enqueue("k", "é€", backoff="36h", delay="1h")
    options = "-c datestyle=german -c intervalstyle=sql_standard -c timezone=Asia/Kolkata -c search_path=pg_temp"
    with Client(make_conninfo(dsn, options=options, client_encoding="latin1")) as other:
        assert other.get_job(job.id) == other.list_jobs().jobs[0] == client.get_job(job.id)
        assert client.get_job(other.enqueue("k", "é€").id).payload == "é€"


def test_a_producer_can_enqueue_every_way_and_is_told_what_else_needs(client, dsn, conn):
    conn.execute("create role only_producer")
    try:
        client.grant_access("only_producer", "producer")
        as_producer = make_conninfo(dsn, options="-c role=only_producer")
        with Client(as_producer) as producer, connect(as_producer) as mine:
            for using in (producer, producer.using(mine)):
                using.enqueue("k")
                using.enqueue("k", tags=["t"])
                using.enqueue_many([{"kind": "k"}] * 2)
                using.enqueue_many([{"kind": "k"}, {"kind": "other"}])
            with pytest.raises(drydock.DriverError, match="drydock grant"):
                producer.cancel(1)
        assert len(client.list_jobs(status="ready").jobs) == 12
    finally:
        conn.execute("drop owned by only_producer; drop role only_producer")


def test_everything_works_through_a_transaction_pooler(flavour, local_server, dsn):
    with pgbouncer(local_server, dsn, pool_size=3) as pooled:
        client, mine = flavour.client(pooled), flavour.connection(pooled)
        with ThreadPoolExecutor(6) as threads, Client(pooled) as shared:
            twins = list(threads.map(lambda _: shared.enqueue("k", dedup_key="d"), range(24)))
        assert (len({job.id for job in twins}), [job.outcome for job in twins].count("inserted")) == (1, 1)
        for _ in range(9):
            client.enqueue("k")
        with pytest.raises(drydock.InvalidInputError):
            client.enqueue("k", "\x00", conn=mine)
        with pytest.raises(drydock.InvalidInputError):
            client.enqueue("k", stage="s", conn=mine)
        client.enqueue_many([{"kind": "k"}] * 990, conn=mine)
        mine.commit()

        worker = client.register_worker("f", "v1", kinds=["k"], lease="1h").id
        client.pause_queue("default")
        assert client.claim(worker).jobs == []
        client.resume_queue("default")
        assert client.cancel(twins[0].id).outcome == "applied"
        while jobs := client.claim(worker, 100).jobs:
            client.complete_many(jobs)
        assert client.list_queues(completed_within="1h")[0].completed == 999
