"""The target's interface, over pgflow's tables."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from psycopg import sql

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.systems.pgflow import drain, review
from drydock.systems.pgflow.diagnosis import check_cron, describe_fleet, how_to_renew
from drydock.systems.pgflow.fence import Fences
from drydock.systems.pgflow.pgmq import pgmq_queues, queue_table
from drydock.systems.pgflow.queries import compose
from drydock.systems.pgflow.schema import Schema
from drydock.systems.pgflow.snapshot import Fleet
from drydock.targets.base import Deprecation, Target
from drydock.targets.model import Check, Feature, Function, Queue, Reading, Renewal, Setting, Value, Verdict, Worker

_FLOW_PREFIX = "flow:"

_SINGLE_USE = "select distinct function_name from single_use order by 1"
_MESSAGE_COUNTS = """
    select count(*) filter (where vt <= now()), count(*) filter (where vt > now()),
        count(*) filter (where vt > now() and read_ct > 0)
    from {} where msg_id <> all(%s::bigint[])
"""
_STARTED_MESSAGES = """
    select lower(step_tasks.queue_name), array_agg(coalesce(message_id, 0)) from pgflow.step_tasks
    where status = 'started' and step_tasks.permanently_stalled_at is null group by 1
"""
# pgflow keeps only a task's last attempt, and nothing of a plain queue's.
_CLAIMS = """
    select function_name, '',
        floor(extract(epoch from step_tasks.started_at - %(start)s) / extract(epoch from %(width)s))::integer, count(*)
    from pgflow.step_tasks join pgflow.workers on worker_id = last_worker_id
    where step_tasks.started_at >= %(start)s and step_tasks.started_at < %(end)s
    group by 1, 3 order by 1, 3
"""


class PgflowTarget(Target):
    name = "pgflow"
    features = frozenset[Feature]()
    install_command = "drydock install --target pgflow"
    fence_effect = "pgflow starts no new worker for it, but those that run go on claiming until they are deprecated"

    @cached_property
    def schema(self) -> Schema:
        return Schema.of(self.conn)

    @cached_property
    def _fences(self) -> Fences:
        return Fences(self.conn, self.schema)

    def fleet(self, functions: Sequence[str] | None = None) -> Fleet:
        return Fleet.read(self.conn, self.schema, functions)

    @classmethod
    def is_present(cls, conn: Connection) -> bool:
        return bool(Schema.of(conn).columns)

    def invariants(self) -> Sequence[Any]:
        from drydock.systems.pgflow.invariants import INVARIANTS

        return INVARIANTS

    def require_installed(self) -> None:
        self.schema.require_supported()

    def functions(self) -> list[Function]:
        return [
            Function(name, bool(found.value), found.changed_by, found.changed_at, found.changed_by and found.reason)
            for name, found in self._fences.read().items()
        ]

    def workers(self, functions: Sequence[str] | None = None) -> list[Worker]:
        fleet = self.fleet(functions)
        unstopped = [worker for worker in fleet.workers if not worker.stopped_at]
        running = drain.running_jobs(self.conn, list(fleet.functions))
        return [
            Worker(
                *(worker.id, worker.name, worker.function, None),
                "deprecated" if worker.deprecated_at else "active" if fleet.is_heard(worker) else "silent",
                *((worker.queue,), worker.started_at, max((fleet.now - worker.heard_at).total_seconds(), 0)),
                running[worker.id],
            )
            for worker in unstopped
            if fleet.is_present(worker) or running[worker.id]
        ]

    def claims(self, start: datetime, end: datetime, width: timedelta) -> list[tuple[str, str, int, int]]:
        return self.conn.execute(_CLAIMS, {"start": start, "end": end, "width": width}).fetchall()

    def queues(self) -> list[Queue]:
        fleet = self.fleet()
        started: dict[str, list[int]] = dict(self.conn.execute(self.schema.fit(_STARTED_MESSAGES)).fetchall())
        ours = {*fleet.flows, *(worker.queue for worker in fleet.workers)}
        queues = []
        for name in filter(ours.__contains__, pgmq_queues(self.conn)):
            tasks = started.get(name, [])
            query = sql.SQL(_MESSAGE_COUNTS).format(queue_table(name))
            ready, hidden, read = self.conn.execute(query, [tasks]).fetchall()[0]
            running, scheduled = (len(tasks), hidden) if name in fleet.flows else (read, hidden - read)
            counts = {"ready": ready, "running": running, "scheduled": scheduled}
            queues.append(Queue(name, {status: jobs for status, jobs in counts.items() if jobs}))
        return queues

    def expand_functions(self, names: Iterable[str]) -> list[str]:
        expanded = []
        for name in names:
            is_flow = name.lower().startswith(_FLOW_PREFIX)
            expanded += review.functions_of_flow(self.fleet(), name[len(_FLOW_PREFIX) :].strip()) if is_flow else [name]
        return list(dict.fromkeys(expanded))

    def read(self, settings: Sequence[Setting], *, lock: bool = False) -> dict[Setting, Reading]:
        names = _function_names(settings)
        if lock:
            self._fences.lock(names)
        found = self._fences.read(names)
        self.require_functions(name for name in names if name not in found)
        return {setting: found[setting.name] for setting in settings}

    def write(self, values: Mapping[Setting, Value], actor: str, reason: str) -> None:
        self._fences.write(dict(zip(_function_names(values), map(bool, values.values()), strict=True)), actor, reason)

    def review_fence(self, functions: Sequence[str], *, deploys: bool) -> list[str]:
        fleet = self.fleet()
        leaks = list(review.leaks(fleet, functions))
        if leaks and deploys:
            raise InvalidInputError(leaks[0][0], f"Nothing was changed. {leaks[0][1]}")
        warnings = [*(" ".join(leak) for leak in leaks), *review.cautions(fleet, functions)]
        cron = check_cron(self.conn)
        needs_cron = any(not fleet.functions[name].bounds.is_process for name in functions)
        return [*warnings, cron.summary] if needs_cron and not cron.passed else warnings

    def ready_to_deprecate(self, functions: Sequence[str], began: datetime) -> Check:
        if not self._watch_fences(functions):
            return Check(Verdict.NOT_APPLICABLE, "Without a fence, pgflow replaces them at once.")
        return drain.check_ready(self.conn, functions, self._fences.quiet_times(functions), began)

    def deprecate(self, functions: Sequence[str], *, only: str | None = None, spare: str | None = None) -> Deprecation:
        return {"workers": self.conn.execute(compose("deprecate", functions=list(functions))).fetchall()[0][0]}

    def after_deprecation(self, functions: Sequence[str]) -> Renewal | None:
        query = compose("fleet", "instances", then=_SINGLE_USE, functions=list(functions))
        names = [name for (name,) in self.conn.execute(query)]
        return how_to_renew(names) if names else None

    def assist_drain(self, functions: Sequence[str], queues: Sequence[str]) -> None:
        if fenced := self._watch_fences(functions):
            # pgflow's fence does not reach a worker that has registered, or that registers in spite of it.
            self.deprecate(fenced)

    def _watch_fences(self, functions: Sequence[str]) -> list[str]:
        """Returns the functions that are fenced."""
        if fenced := [name for name, found in self._fences.read(functions).items() if not found.value]:
            self._fences.await_ticks()
            self._fences.lock(fenced)
        return fenced

    def drained(self, functions: Sequence[str], deprecations: Sequence[Deprecation]) -> Check:
        told = {worker for each in deprecations for worker in each["workers"]} if deprecations else None
        return drain.check_drained(self.conn, functions, told, self._fences.quiet_times(functions))

    def fence_held(self, functions: Sequence[str], since: datetime) -> Check:
        return drain.check_fence_held(self.conn, self.fleet(functions), since, self._fences.quiet_times(functions))

    def confirmed(self, function: str, version: str | None, heard_since: datetime) -> Check:
        return review.check_confirmed(self.fleet(), function, heard_since)

    def diagnose(self, functions: Sequence[str]) -> list[str]:
        return [*describe_fleet(self.fleet(functions)), check_cron(self.conn).summary]


def _function_names(settings: Iterable[Setting]) -> list[str]:
    names = []
    for setting in settings:
        if setting.field != "enabled":
            raise InvalidInputError(f"On pgflow, {setting} has no setting {setting.field}.")
        names.append(setting.name)
    return names
