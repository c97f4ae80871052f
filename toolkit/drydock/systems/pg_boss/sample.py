"""pg-boss's real worker, with the sample handler."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from drydock.checks.fleet.base import Lane
from drydock.checks.fleet.fork_server import ForkServer
from drydock.checks.fleet.record import JobId
from drydock.db.connect import Connection
from drydock.gate.fleet import GatedFleet, SampleWorker
from drydock.gate.node import NodeWorker

WORKER = NodeWorker(Path(__file__).with_name("worker.mjs"), "pg-boss", "12.40")
_SEND = """
    insert into pgboss.job (name, data, policy, expire_seconds, retry_limit, retry_delay)
    select name, payload, policy, expire_seconds, retry_limit, retry_delay
    from pgboss.queue, jsonb_array_elements(%s::jsonb) as payload where name = %s
    returning id::text, pg_notify('pgboss_' || left(encode(sha224('pgboss'), 'hex'), 24), name)
"""
_KILL = "update pgboss.job set state = 'failed', completed_on = now() where id = any(%s::uuid[])"


def _run_worker(fork_server: ForkServer, sample: SampleWorker) -> None:
    WORKER.work(fork_server, sample)


class PgBossFleet(GatedFleet):
    target = "pg-boss"
    run_worker = _run_worker

    @classmethod
    def install_queue(cls, dsn: str) -> None:
        WORKER.install(dsn)

    def prepare(self) -> None:
        for queue in self.shape.queues:
            self.conn.execute("""select pgboss.create_queue(%s, '{"policy": "standard", "notify": true}')""", [queue])

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        return [job for job, _ in conn.execute(_SEND, [msgspec.json.encode(payloads).decode(), lane[1]])]

    def add_dead_jobs(self, lane: Lane, number: int) -> Sequence[JobId]:
        with self.conn.transaction():
            jobs = self.send(self.conn, lane, [{}] * number)
            self.conn.execute(_KILL, [jobs])
        return jobs

    def job_statuses(self) -> dict[JobId, str]:
        jobs = self.conn.execute("select id::text, state::text from pgboss.job")
        return {job: "dead" if state == "failed" else state for job, state in jobs}
