"""The handlers that may be running. pgflow records tasks, not handlers, so each counts until a safe bound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from psycopg import sql

from drydock.db.connect import Connection
from drydock.targets.pgflow.bounds import LONGEST_HANDLER
from drydock.targets.pgflow.fleet import Fleet, WorkerRow
from drydock.targets.pgflow.schema import Schema

_TASKS = """
    select format('task %%s.%%s[%%s] of run %%s', flow_slug, step_slug, task_index, run_id),
        lower(step_tasks.queue_name), make_interval(secs => coalesce(steps.opt_timeout, flows.opt_timeout)), {}
    from pgflow.step_tasks join pgflow.steps using (flow_slug, step_slug) join pgflow.flows using (flow_slug)
    where lower(step_tasks.queue_name) = any(%(queues)s) and {}
"""
_STARTED = _TASKS.format("'was started', started_at, last_worker_id::text", "status = 'started'")
_ENDED_BY_OTHERS = _TASKS.format(
    "format('is %%s, but its handler was started', status), started_at, last_worker_id::text",
    """status <> 'started' and started_at > now() - %(horizon)s
        and (status in ('cancelled', 'skipped') or step_tasks.permanently_stalled_at is not null)""",
)
# A requeue forgets who held the task.
_REQUEUED = _TASKS.format(
    "'was requeued, with no word from its handler,', step_tasks.last_requeued_at, null",
    "step_tasks.last_requeued_at > now() - %(horizon)s",
)
# Older pgmq has no last_read_at. A message stays invisible until vt, so it was read no later than that.
_MESSAGES = """
    select msg_id, coalesce((to_jsonb(message_row) ->> 'last_read_at')::timestamptz, vt)
    from {} as message_row where read_ct > 0 order by 2 desc limit 1000
"""


@dataclass(frozen=True)
class Work:
    what: str
    holders: tuple[WorkerRow, ...]
    """The worker that may be running it, or every one that could be."""
    until: datetime


def claimed_work(conn: Connection, schema: Schema, fleet: Fleet, workers: Sequence[WorkerRow]) -> list[Work]:
    """Started tasks, and the messages of plain queues that were read and have not been archived."""
    return [*_tasks(conn, schema.fit(_STARTED), fleet, workers), *_messages(conn, fleet, workers)]


def detached_work(conn: Connection, schema: Schema, fleet: Fleet, workers: Sequence[WorkerRow]) -> list[Work]:
    """Tasks that left `started` without their handlers' doing. No index finds them, so this reads the whole table."""
    return [work for query in (_ENDED_BY_OTHERS, _REQUEUED) for work in _tasks(conn, schema.fit(query), fleet, workers)]


def queue_table(queue: str) -> sql.Identifier:
    return sql.Identifier("pgmq", f"q_{queue.lower()}")


def pgmq_queues(conn: Connection) -> list[str]:
    return [name for (name,) in conn.execute("select distinct lower(queue_name) from pgmq.meta order by 1")]


def _tasks(conn: Connection, query: str, fleet: Fleet, workers: Sequence[WorkerRow]) -> Iterator[Work]:
    by_id = {worker.id: [worker] for worker in workers}
    params = {"queues": list({worker.queue for worker in workers}), "horizon": LONGEST_HANDLER}
    for task, queue, timeout, event, at, holder in conn.execute(query, params).fetchall():
        suspects = by_id.get(holder, []) if holder else [w for w in workers if w.queue == queue and w.started_at < at]
        yield from _work(fleet, f"{task} {event} {fleet.ago(at)}", suspects, at, timeout)


def _messages(conn: Connection, fleet: Fleet, workers: Sequence[WorkerRow]) -> Iterator[Work]:
    plain = {worker.queue for worker in workers} - fleet.flows.keys()
    for queue in sorted(plain and plain.intersection(pgmq_queues(conn))):
        for message, read_at in conn.execute(sql.SQL(_MESSAGES).format(queue_table(queue))).fetchall():
            suspects = [worker for worker in workers if worker.queue == queue and worker.started_at < read_at]
            what = f"message {message} of queue {queue} was read, and is in a handler or awaits a retry"
            yield from _work(fleet, what, suspects, read_at, timedelta(0))


def _work(fleet: Fleet, what: str, suspects: Sequence[WorkerRow], at: datetime, timeout: timedelta) -> Iterator[Work]:
    ends = {worker: end for worker in suspects if (end := _latest_end(fleet, worker, at, timeout)) > fleet.now}
    if ends:
        yield Work(what, tuple(ends), max(ends.values()))


def _latest_end(fleet: Fleet, worker: WorkerRow, at: datetime, timeout: timedelta) -> datetime:
    bounds = fleet.bounds(worker)
    end = min(at, worker.heard_at + bounds.silence) + bounds.handler(timeout)
    if not worker.stopped_at:
        return end
    # Some releases of the Edge Function worker say that they have stopped, and only then finish their handlers.
    finishes_first = bounds.is_process or worker.shakes_hands
    return min(end, worker.stopped_at + (timedelta(0) if finishes_first else bounds.silence))
