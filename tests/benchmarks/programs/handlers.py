"""An App whose handler is of the style that the order names. As a program: inserts and commits on a bare connection."""

import time

import psycopg

from drydock import App
from tests.benchmarks.programs.shared import JOBS, ORDER, count_call, report

INSERT = "insert into effects values (%s)"


async def plain(job):
    count_call()


def blocking(job):
    count_call()


async def with_result(job):
    count_call()
    return {"sent": job.payload["n"]}


async def raising(job):
    count_call()
    raise TimeoutError(f"no answer for {job.payload['n']}")


async def deferring(job):
    count_call()
    job.defer("1h", "not yet")


def transaction(job):
    count_call()
    with job.transaction() as conn:
        conn.execute(INSERT, (job.id,))


async def async_transaction(job):
    count_call()
    async with job.transaction() as conn:
        await conn.execute(INSERT, (job.id,))


def in_django(job):
    count_call()
    with job.transaction(connection), connection.cursor() as cursor:
        cursor.execute(INSERT, (job.id,))


def in_sqlalchemy(job):
    count_call()
    with Session(engine) as session, job.transaction(session):
        session.execute(text("insert into effects values (:id)"), {"id": job.id})


if ORDER["do"] == "in_django":
    from django.conf import settings
    from django.db import connection

    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": ORDER["database"]}})
elif ORDER["do"] == "in_sqlalchemy":
    from sqlalchemy import create_engine, text
    from sqlalchemy.orm import Session

    engine = create_engine("postgresql+psycopg://", pool_size=10)

if __name__ == "__main__":
    with psycopg.connect() as bare:
        began = time.perf_counter()
        for n in range(JOBS):
            bare.execute(INSERT, (n,))
            bare.commit()
        report(rate=JOBS / (time.perf_counter() - began))
else:
    app = App()
    app.job("job")(globals()[ORDER["do"]])
