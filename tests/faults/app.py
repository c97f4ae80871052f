"""The workers' application. Each handler notes its run in the record, and gives its claim's number as the result."""

import asyncio
import os
from pathlib import Path

import psycopg

from drydock import App
from drydock.checks.fleet.record import Record
from drydock.queue.job import ClaimLostError

FUNCTION = "mail"
LEDGER = "create table public.ledger (job bigint not null)"


def build_app(record, version):
    app = App()

    def noted(job):
        return record.handling(job.id, job.claim_number, FUNCTION, version)

    @app.job("plain")
    async def plain(job):
        with noted(job):
            if job.payload:
                await asyncio.sleep(job.payload)
        return job.claim_number

    @app.job("transactional")
    def transactional(job):
        try:
            with job.transaction() as conn, noted(job):
                conn.execute("insert into public.ledger values (%s)", [job.id])
                job.complete(job.claim_number)
        except (psycopg.Error, ClaimLostError):
            # Not raised, so that any traceback in a log is Drydock's own.
            job.retry_later(0)

    return app


app = build_app(Record(Path("record")), os.environ.get("VERSION", ""))
