"""Procrastinate's real worker, with the sample handler."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec

from drydock.checks.fleet.base import Lane
from drydock.checks.fleet.fork_server import ForkServer
from drydock.checks.fleet.record import JobId
from drydock.db.connect import Connection, connect
from drydock.gate.fleet import GatedFleet, SampleWorker, imported

_SEND = """
    insert into procrastinate_jobs (queue_name, task_name, args)
    select %s, 'sample', payload from jsonb_array_elements(%s::jsonb) as payload returning id
"""
_STATUSES = {"succeeded": "completed", "failed": "dead", "cancelled": "cancelled"}


def _run_worker(_: ForkServer, sample: SampleWorker, **options: object) -> None:
    procrastinate, site = imported("procrastinate"), sample.site
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=sample.dsn, min_size=1, max_size=2))

    def handle(context: Any, **payload: object) -> None:
        site.work(context.job.id, context.job.attempts + 1, sample.function, sample.version, payload, lambda: False)

    app.task(name="sample", pass_context=True)(handle)

    async def work() -> None:
        sample.give_handlers_threads()
        async with app.open_async():
            await app.run_worker_async(queues=list(site.shape.queues), concurrency=site.pace.concurrency, **options)

    asyncio.run(work())


class ProcrastinateFleet(GatedFleet):
    target = "procrastinate"
    run_worker = _run_worker

    @classmethod
    def install_queue(cls, dsn: str) -> None:
        with connect(dsn, purpose="sample fleet") as conn:
            conn.execute(imported("procrastinate.schema").SchemaManager.get_schema())

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        return [job for (job,) in conn.execute(_SEND, [lane[1], msgspec.json.encode(payloads).decode()])]

    def add_dead_jobs(self, lane: Lane, number: int) -> Sequence[JobId]:
        with self.conn.transaction():
            jobs = self.send(self.conn, lane, [{}] * number)
            self.conn.execute("update procrastinate_jobs set status = 'failed' where id = any(%s)", [jobs])
        return jobs

    def job_statuses(self) -> dict[JobId, str]:
        jobs = self.conn.execute("select id, status::text from procrastinate_jobs")
        return {job: _STATUSES.get(status) or status for job, status in jobs}
