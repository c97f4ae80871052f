"""What some actions need to have something to do: dead jobs, stuck jobs, a shard, an earlier version."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from drydock.checks.fleet.base import Fleet
from drydock.checks.fleet.record import Entry
from drydock.systems.native.sample_app import kind_of
from drydock.targets.model import SampleData

_JOBS = 8


def seed(fleet: Fleet) -> None:
    """Before any worker has started."""
    wanted = fleet.shape.sample_data
    if SampleData.EARLIER_VERSION in wanted:
        _earlier_version(fleet)
    if SampleData.DEAD_JOBS in wanted:
        _dead_jobs(fleet)
    if wanted & {SampleData.LAPSED_JOB, SampleData.HUNG_JOB}:
        _stuck_jobs(fleet)
    if SampleData.SHARD in wanted:
        _shard(fleet)
    if SampleData.SCHEDULED_JOBS in wanted:
        _scheduled_jobs(fleet)


@contextmanager
def _past_worker(fleet: Fleet, function: str, version: str) -> Iterator[uuid.UUID]:
    worker = uuid.uuid4()
    register = "select drydock.register_worker(%s, 'past-worker', %s, %s, %s, %s, '10 minutes')"
    fleet.conn.execute(register, [worker, function, version, list(fleet.shape.queues), [kind_of(function)]])
    yield worker
    fleet.conn.execute("select drydock.stop_worker(%s)", [worker])


def _earlier_version(fleet: Fleet) -> None:
    for function in fleet.shape.functions:
        with _past_worker(fleet, function, fleet.shape.new):
            fleet.conn.execute("select drydock.set_version_retired(%s, %s, true)", [function, fleet.shape.new])


def _dead_jobs(fleet: Fleet) -> None:
    function = fleet.shape.functions[0]
    jobs = [job for queue in fleet.shape.queues for job in fleet.send(fleet.conn, (function, queue), [{}] * _JOBS)]
    with _past_worker(fleet, function, fleet.shape.old) as worker:
        fleet.conn.execute(
            """
            select drydock.fail((job ->> 'id')::bigint, token, 'A sample failure.', retry => false)
            from drydock.claim(%s, %s), json_array_elements(jobs) as job
            """,
            [worker, len(jobs)],
        )


def _stuck_jobs(fleet: Fleet) -> None:
    """One whose lease has run out and, if the runbook can take it back, one that has hung for half an hour."""
    lane = fleet.lanes[0]
    lapsed, *hung = fleet.enqueue(lane, *[{}] * (1 + (SampleData.HUNG_JOB in fleet.shape.sample_data)))
    with _past_worker(fleet, lane[0], fleet.shape.old) as worker:
        fleet.conn.execute("select drydock.claim(%s, %s)", [worker, 1 + len(hung)])
    fleet.conn.execute("update drydock.live_job set lease_expires_at = now() where id = %s", [lapsed])
    fleet.conn.execute("update drydock.live_job set claimed_at = now() - interval '30m' where id = any(%s)", [hung])


def _shard(fleet: Fleet) -> None:
    function, queue = fleet.lanes[0]
    create = "select drydock.create_shard(%s, now() - interval '1 hour', now() + interval '1 hour')"
    [(shard,)] = fleet.conn.execute(create, [queue])
    job = msgspec.json.encode({"kind": kind_of(function), "queue": queue, "delay": "1 second"}).decode()
    add = "select drydock.schedule_in_shard(%s, %s::json) from generate_series(1, %s)"
    fleet.record.add(*(Entry("enqueued", job) for (job,) in fleet.conn.execute(add, [shard, job, _JOBS])))


def _scheduled_jobs(fleet: Fleet) -> None:
    add = "select drydock.enqueue(%s, queue => %s, delay => '1 hour') from generate_series(1, %s)"
    for function, queue in fleet.lanes:
        jobs = fleet.conn.execute(add, [kind_of(function), queue, _JOBS])
        fleet.record.add(*(Entry("enqueued", job) for (job,) in jobs))
