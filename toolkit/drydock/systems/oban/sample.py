"""The real worker of Oban for Python, with the sample handler."""

import asyncio
import signal
from collections.abc import Sequence
from typing import Any

import msgspec
from psycopg_pool import AsyncConnectionPool

from drydock.checks.fleet.base import Lane
from drydock.checks.fleet.fork_server import ForkServer
from drydock.checks.fleet.record import JobId
from drydock.db.connect import Connection, connect
from drydock.gate.fleet import GatedFleet, SampleWorker, imported

_SEND = """
    insert into oban_jobs (queue, worker, args)
    select %s, 'sample.Job', args from jsonb_array_elements(%s::jsonb) as args
    returning id, pg_notify(current_schema() || '.oban_insert', json_build_object('queue', queue)::text)
"""
_DISCARD = """
    update oban_jobs set state = 'discarded', attempt = max_attempts, discarded_at = now() at time zone 'UTC'
    where id = any(%s)
"""


def _run_worker(_: ForkServer, sample: SampleWorker, **options: object) -> None:
    oban, site = imported("oban"), sample.site

    async def process(_: object, job: Any) -> None:
        await asyncio.to_thread(
            site.work, job.id, job.attempt, sample.function, sample.version, job.args, lambda: False
        )

    oban.worker()(type("Job", (), {"__module__": "sample", "process": process}))

    async def work() -> None:
        sample.give_handlers_threads()
        stopping, queues = asyncio.Event(), dict.fromkeys(site.shape.queues, site.pace.concurrency)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        async with (
            AsyncConnectionPool(sample.dsn, min_size=1, max_size=2, open=False) as pool,
            oban.Oban(pool=pool, queues=queues, **options),
        ):
            await stopping.wait()

    asyncio.run(work())


class ObanFleet(GatedFleet):
    target = "oban"
    run_worker = _run_worker

    @classmethod
    def install_queue(cls, dsn: str) -> None:
        with connect(dsn, purpose="sample fleet") as conn:
            conn.execute(imported("oban.schema").install_sql())

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        return [job for job, _ in conn.execute(_SEND, [lane[1], msgspec.json.encode(payloads).decode()])]

    def add_dead_jobs(self, lane: Lane, number: int) -> Sequence[JobId]:
        with self.conn.transaction():
            jobs = self.send(self.conn, lane, [{}] * number)
            self.conn.execute(_DISCARD, [jobs])
        return jobs

    def job_statuses(self) -> dict[JobId, str]:
        jobs = self.conn.execute("select id, state::text from oban_jobs")
        return {job: "dead" if state == "discarded" else state for job, state in jobs}
