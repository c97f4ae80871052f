"""Drydock's producer through each of its interfaces. Every call is followed by its commit."""

import itertools
import json
import os

import asyncpg
import psycopg
import uvloop

from drydock import AsyncClient, Client
from tests.benchmarks.programs.shared import ORDER, produce

_TRACEPARENT = f"00-{'a1' * 16}-{'b2' * 8}-01"
_numbers = itertools.count()


def _scattered():
    """Real keys do not arrive in the order of their index."""
    return next(_numbers) * 7919 % 1_000_003


options = {
    "none": dict,
    "tags": lambda: {"tags": ["billing", "eu"]},
    "traceparent": lambda: {"traceparent": _TRACEPARENT},
    "dedup": lambda: {"dedup_key": f"order:{_scattered()}"},
    "stage": lambda: {"workflow_run": f"import:{(n := _scattered()) // 5}", "stage": f"step{n % 5}"},
}[ORDER.get("options", "none")]


def jobs_of(payloads):
    if options is dict:
        return [{"kind": "job", "payload": payload} for payload in payloads]
    return [{"kind": "job", "payload": payload, **options()} for payload in payloads]


async def blocking(add_one, add_many, commit=lambda: None):
    def committed(add):
        async def call(given):
            add(given)
            commit()

        return call

    await produce(committed(add_one), committed(add_many))


async def client(conn=None, commit=lambda: None):
    with Client() as drydock:
        await blocking(
            lambda payload: drydock.enqueue("job", payload, conn=conn, **options()),
            lambda payloads: drydock.enqueue_many(jobs_of(payloads), conn=conn),
            commit,
        )


async def async_client():
    async with AsyncClient() as drydock:
        await produce(
            lambda payload: drydock.enqueue("job", payload), lambda payloads: drydock.enqueue_many(jobs_of(payloads))
        )


async def sql():
    with psycopg.connect(autocommit=True) as conn:
        await blocking(
            lambda payload: conn.execute("select drydock.enqueue('job', %s::json)", [json.dumps(payload)]),
            lambda payloads: conn.execute("select drydock.enqueue_batch('job', %s)", [json.dumps(payloads)]),
        )


async def bare():
    with psycopg.connect() as conn:
        conn.execute("create table bare (id bigserial primary key, payload json)")
        many = "insert into bare (payload) select json_array_elements(%s)"
        await blocking(
            lambda payload: conn.execute("insert into bare (payload) values (%s)", [json.dumps(payload)]),
            lambda payloads: conn.execute(many, [json.dumps(payloads)]),
            conn.commit,
        )


async def on_psycopg():
    with psycopg.connect() as conn:
        await client(conn, conn.commit)


async def on_asyncpg():
    conn = await asyncpg.connect()
    drydock = AsyncClient.on(conn)

    async def committed(call):
        async with conn.transaction():
            await call

    await produce(
        lambda payload: committed(drydock.enqueue("job", payload)),
        lambda payloads: committed(drydock.enqueue_many(jobs_of(payloads))),
    )


async def on_django():
    from django import db
    from django.conf import settings

    # The event loop here only drives the timing.
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"], "AUTOCOMMIT": False}
    settings.configure(DATABASES={"default": database})
    await client(db.connection, db.connection.commit)


async def on_sqlalchemy():
    from sqlalchemy import create_engine
    from sqlalchemy.orm import Session

    with Session(create_engine("postgresql+psycopg://")) as session:
        await client(session, session.commit)


if __name__ == "__main__":
    uvloop.run(globals()[ORDER["interface"]]())
