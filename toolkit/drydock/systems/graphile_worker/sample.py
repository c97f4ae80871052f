"""graphile-worker's real worker, with the sample handler."""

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

WORKER = NodeWorker(Path(__file__).with_name("worker.mjs"), "graphile-worker", "0.18")
_SEND = """
    select job.id from json_array_elements(%s::json) as payload,
        graphile_worker.add_job(%s, payload, nullif(%s, 'default')) as job
"""


def _run_worker(fork_server: ForkServer, sample: SampleWorker) -> None:
    WORKER.work(fork_server, sample)


class GraphileWorkerFleet(GatedFleet):
    target = "graphile-worker"
    run_worker = _run_worker

    @classmethod
    def install_queue(cls, dsn: str) -> None:
        WORKER.install(dsn)

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        return [job for (job,) in conn.execute(_SEND, [msgspec.json.encode(payloads).decode(), *lane])]

    def add_dead_jobs(self, lane: Lane, number: int) -> Sequence[JobId]:
        with self.conn.transaction():
            jobs = self.send(self.conn, lane, [{}] * number)
            self.conn.execute("select graphile_worker.permanently_fail_jobs(%s::bigint[])", [jobs])
        return jobs

    def job_statuses(self) -> dict[JobId, str]:
        """A job that has succeeded is deleted."""
        jobs = self.conn.execute("select id, locked_at is null and attempts >= max_attempts from graphile_worker.jobs")
        return {job: "dead" if is_dead else "unfinished" for job, is_dead in jobs}
