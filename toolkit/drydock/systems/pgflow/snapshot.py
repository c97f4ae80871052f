"""pgflow's functions and workers at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from drydock.db.connect import Connection
from drydock.durations import format_duration
from drydock.systems.pgflow.queries import compose
from drydock.systems.pgflow.schema import Schema

_NAMES = "select array(select function_name from pgflow.worker_functions)"
_FUNCTIONS = """
    select function_name, enabled, last_invoked_at, invocation_status, invocation_error,
        case when updated_at > created_at then updated_at end,
        debounce, is_process, scale, round_trip, silence, survival, lifetime
    from fence order by function_name
"""
# pgflow keeps a row for every worker that it ever had. Only the latest tells an idle function's queue.
_WORKERS = """
    select worker_id::text, function_name, lower(queue_name), started_at, last_heartbeat_at, deprecated_at, stopped_at,
        workers.pgflow_version
    from pgflow.workers
    where function_name = any(%(functions)s) and (
        last_heartbeat_at > now() - interval '1 day'
        or worker_id in (select last_worker_id from pgflow.step_tasks where status = 'started')
        or (function_name, started_at) in (select function_name, max(started_at) from pgflow.workers group by 1))
    order by function_name, started_at
"""
_ROUTES = "select distinct lower(steps.queue_name), flow_slug from pgflow.steps"


@dataclass(frozen=True)
class Bounds:
    """One function's, as queries/fleet.sql explains them."""

    debounce: timedelta
    is_process: bool
    scale: float
    round_trip: timedelta
    silence: timedelta
    survival: timedelta
    lifetime: timedelta


@dataclass(frozen=True)
class FunctionRow:
    name: str
    enabled: bool
    last_invoked_at: datetime | None
    invocation_status: str | None
    invocation_error: str | None
    tracked_at: datetime | None
    """When a worker last began to start, unless a person has stamped the row since."""
    bounds: Bounds


@dataclass(frozen=True)
class WorkerRow:
    id: str
    function: str
    queue: str
    started_at: datetime
    heard_at: datetime
    deprecated_at: datetime | None
    stopped_at: datetime | None
    library: str | None

    @property
    def name(self) -> str:
        return self.id[:8]

    @property
    def has_answered(self) -> bool:
        """A worker learns of its deprecation from its next heartbeat, and polls no more."""
        return self.deprecated_at is not None and self.heard_at > self.deprecated_at


@dataclass(frozen=True)
class Fleet:
    now: datetime
    functions: dict[str, FunctionRow]
    workers: list[WorkerRow]
    """Oldest first within a function."""
    flows: dict[str, str]
    """The flow of each queue that has one."""

    @classmethod
    def read(cls, conn: Connection, schema: Schema, names: Sequence[str] | None = None) -> Self:
        # The time comes first, so that a slow read makes nothing look older than it is.
        now = conn.execute("select clock_timestamp()").fetchall()[0][0]
        wanted = conn.execute(_NAMES).fetchall()[0][0] if names is None else list(names)
        rows = conn.execute(compose("fleet", then=_FUNCTIONS, functions=wanted))
        functions = {
            name: FunctionRow(name, enabled, invoked_at, status, error, tracked_at, Bounds(*bounds))
            for name, enabled, invoked_at, status, error, tracked_at, *bounds in rows
        }
        rows = conn.execute(schema.fit(_WORKERS), {"functions": list(functions)})
        workers = [WorkerRow(*row) for row in rows]
        return cls(now, functions, workers, dict(conn.execute(schema.fit(_ROUTES)).fetchall()))

    def bounds(self, worker: WorkerRow) -> Bounds:
        return self.functions[worker.function].bounds

    def workers_of(self, function: str) -> list[WorkerRow]:
        return [worker for worker in self.workers if worker.function == function]

    def is_present(self, worker: WorkerRow) -> bool:
        """Not stopped, and not silent for so long that it cannot be polling."""
        return not worker.stopped_at and self.now - worker.heard_at < self.bounds(worker).silence

    def is_heard(self, worker: WorkerRow) -> bool:
        return not worker.stopped_at and self.now - worker.heard_at < self.bounds(worker).round_trip

    def is_alive(self, worker: WorkerRow) -> bool:
        return self.is_heard(worker) and not worker.deprecated_at

    def may_claim(self, worker: WorkerRow) -> bool:
        """Alive, or not silent for long enough to be taken for dead."""
        return self.is_present(worker) and not worker.deprecated_at

    def spent_worker(self, function: str) -> WorkerRow | None:
        """The last worker, if it has left an instance that may still run and may be too old to start another."""
        for worker in self.workers_of(function)[-1:]:
            bounds = self.bounds(worker)
            may_run = not worker.stopped_at and self.now < worker.heard_at + bounds.lifetime
            if worker.has_answered and may_run and not worker.library and not bounds.is_process:
                return worker
        return None

    def queues_of(self, function: str) -> set[str]:
        """Those that its present workers poll, or that its last worker polled."""
        workers = self.workers_of(function)
        present = [worker for worker in workers if self.is_present(worker) and not worker.has_answered]
        return {worker.queue for worker in present or workers[-1:]}

    def flows_of(self, function: str) -> set[str]:
        return {self.flows[queue] for queue in self.queues_of(function) if queue in self.flows}

    def functions_on(self, queue: str) -> list[str]:
        return [name for name in self.functions if queue in self.queues_of(name)]

    def queues_in(self, flow: str) -> list[str]:
        return sorted(queue for queue, slug in self.flows.items() if slug == flow)

    def ago(self, moment: datetime) -> str:
        return f"{format_duration(self.now - moment)} ago"

    def left(self, moment: datetime) -> str:
        return f"for {format_duration(moment - self.now)} more"
