import asyncio

import psycopg
import pytest

from drydock.db.connect import connect, connect_async, resolve_dsn
from drydock.db.errors import DrydockError
from tests.support.network import Proxy, pgbouncer
from tests.support.waiting import scalar


def test_the_connection_comes_from_the_argument_then_drydock_dsn_then_database_url(monkeypatch):
    assert resolve_dsn() == ""
    monkeypatch.setenv("DATABASE_URL", "dbname=third")
    assert resolve_dsn() == "dbname=third"
    monkeypatch.setenv("DRYDOCK_DSN", "dbname=second")
    assert resolve_dsn() == "dbname=second"
    assert resolve_dsn("dbname=first") == "dbname=first"


@pytest.mark.parametrize(
    "bad",
    [
        "postgresql://u:hunter2@/db?host=/nonexistent",
        "postgresql://u:hunter2@[::1/db",
        "postgresql://u:hunter2%zz@localhost/db",
        "postgresql://u:a@hunter2@localhost/db",
        "postgresql://u:hunter2/x@localhost/db",
        "postgres//u:hunter2@localhost/db",
        "password=a hunter2 host=/nonexistent",
        "password=hunter2 host=/nonexistent",
    ],
)
def test_a_bad_connection_string_is_refused_without_its_password(bad):
    with pytest.raises(DrydockError) as caught:
        connect(bad)
    assert "hunter2" not in str(caught.value)
    assert caught.value.exit_code == 2


def test_a_call_through_a_stuck_proxy_ends_at_the_deadline(empty_dsn):
    with Proxy(empty_dsn) as proxy, connect(proxy.dsn, deadline=0.3) as conn:
        proxy.stall()
        with pytest.raises(psycopg.OperationalError, match="no answer within"):
            conn.execute("select 1")
        assert conn.closed


def test_an_async_call_through_a_stuck_proxy_ends_at_the_deadline(empty_dsn):
    async def call(proxy):
        async with await connect_async(proxy.dsn, purpose="test", deadline=0.3) as conn:
            proxy.stall()
            await conn.execute("select 1")

    with Proxy(empty_dsn) as proxy, pytest.raises(psycopg.OperationalError, match="no answer within"):
        asyncio.run(call(proxy))


def test_repeated_queries_work_through_a_transaction_pooler(local_server, empty_dsn):
    with pgbouncer(local_server, empty_dsn, pool_size=1) as pooled, connect(pooled) as one, connect(pooled) as two:
        assert [scalar(conn, "select %s::int", n) for n in range(10) for conn in (one, two)][::2] == list(range(10))
