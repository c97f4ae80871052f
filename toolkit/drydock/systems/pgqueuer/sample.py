"""PgQueuer's real worker, with the sample handler."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from psycopg.conninfo import conninfo_to_dict

from drydock.checks.fleet.base import Lane
from drydock.checks.fleet.fork_server import ForkServer
from drydock.checks.fleet.record import JobId
from drydock.db.connect import Connection, connect
from drydock.db.errors import InvalidInputError
from drydock.gate.fleet import GatedFleet, SampleWorker, imported

_SEND = """
    insert into pgqueuer (priority, status, entrypoint, payload)
    select 0, 'queued', %s, payload from unnest(%s::bytea[]) as payload returning id
"""
# A job that has ended is only in the log.
_JOBS = """
    select job_id, status::text from pgqueuer_log where status in ('successful', 'exception', 'canceled')
    union all select id, status::text from pgqueuer
"""
_STATUSES = {"successful": "completed", "failed": "dead", "exception": "dead", "canceled": "cancelled"}

# A rehearsal forks hundreds of workers, and importing is most of what each costs.
with suppress(InvalidInputError):
    imported("pgqueuer")
    imported("asyncpg")


def _run_worker(_: ForkServer, sample: SampleWorker, **options: object) -> None:
    pgqueuer, asyncpg, site = imported("pgqueuer"), imported("asyncpg"), sample.site
    given, batch = conninfo_to_dict(site.dsn), max(site.pace.concurrency // 2, 1)
    address = {key: given.get(key) for key in ("host", "port", "user", "password")} | {"database": given["dbname"]}

    async def handle(job: Any) -> None:
        claim, payload = job.attempts + 1, msgspec.json.decode(job.payload)
        await asyncio.to_thread(site.work, job.id, claim, sample.function, sample.version, payload, lambda: False)

    async def work() -> None:
        sample.give_handlers_threads()
        conn = await asyncpg.connect(**address, server_settings={"application_name": sample.label})
        manager = pgqueuer.QueueManager(pgqueuer.Queries(pgqueuer.AsyncpgDriver(conn)))
        for queue in site.shape.queues:
            manager.entrypoint(queue, on_failure="hold")(handle)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, manager.shutdown.set)
        await manager.run(batch_size=batch, max_concurrent_tasks=2 * batch, **options)

    asyncio.run(work())


class PgQueuerFleet(GatedFleet):
    target = "pgqueuer"
    run_worker = _run_worker

    @classmethod
    def install_queue(cls, dsn: str) -> None:
        imported("asyncpg")
        builder = imported("pgqueuer.adapters.persistence.qb").QueryBuilderEnvironment()
        with connect(dsn, purpose="sample fleet") as conn:
            conn.execute(builder.build_install_query())

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        return [job for (job,) in conn.execute(_SEND, [lane[1], [msgspec.json.encode(each) for each in payloads]])]

    def add_dead_jobs(self, lane: Lane, number: int) -> Sequence[JobId]:
        with self.conn.transaction():
            jobs = self.send(self.conn, lane, [{}] * number)
            self.conn.execute("update pgqueuer set status = 'failed' where id = any(%s)", [jobs])
        return jobs

    def job_statuses(self) -> dict[JobId, str]:
        return {job: _STATUSES.get(status) or status for job, status in self.conn.execute(_JOBS)}
