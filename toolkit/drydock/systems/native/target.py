"""Drydock's own queue. The fence is inside the claim, so every answer here is a fact and not a guess."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from psycopg.rows import class_row

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.db.schema import OPS, QUEUE
from drydock.durations import format_duration
from drydock.systems.native.jobs import NativeJobs
from drydock.systems.native.stalls import find_stalls
from drydock.targets.base import Deprecation, Target
from drydock.targets.model import (
    Check,
    Feature,
    Function,
    Queue,
    Reading,
    Setting,
    Stall,
    Value,
    Verdict,
    Version,
    Worker,
)
from drydock.wording import count, listing

if TYPE_CHECKING:
    from drydock.migrate.reading.directives import Contract

T = TypeVar("T")

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@/+-]{0,127}")
_BLOCKERS_SHOWN = 20
_STATUSES = ("ready", "scheduled", "running", "backoff", "throttled", "suspended", "dead")
_UNSET: dict[str, Value] = {"enabled": None, "paused": False, "retired": False, "share": None}

_WRITES = {
    "enabled": "select drydock.set_function_enabled(%(name)s, %(value)s, %(actor)s, %(reason)s)",
    "paused": "select drydock.set_queue_paused(%(name)s, %(value)s, %(actor)s, %(reason)s)",
    "retired": "select drydock.set_version_retired(%(name)s, %(version)s, %(value)s, %(actor)s, %(reason)s)",
    "share": "select drydock.set_version_share(%(name)s, %(version)s, %(value)s, %(actor)s, %(reason)s)",
}
_READ = """
    select 'enabled', function_name, '', to_json(enabled), revision::text, changed_by, changed_at, reason
    from drydock.worker_functions where function_name = any(%(functions)s)
    union all
    select 'paused', queue, '', to_json(paused), revision::text, changed_by, changed_at, reason
    from drydock.queues where queue = any(%(queues)s)
    union all
    select field, function_name, version, value, revision::text, changed_by, changed_at, reason
    from drydock.function_versions,
        lateral (values ('retired', to_json(retired)), ('share', to_json(share))) as fields (field, value)
    where function_name = any(%(functions)s)
"""
_WORKERS = """
    select id::text, name, function_name as function, version, queues, started_at, running, pid,
        listening is false as polling,
        case when present then state else 'silent' end as state,
        extract(epoch from clock_timestamp() - heartbeat_at)::float8 as heartbeat_age
    from drydock.workers
    where stopped_at is null and (%(functions)s::text[] is null or function_name = any(%(functions)s))
        and (present or running > 0 or heartbeat_at + lease > now() - interval '5 minutes')
    order by function_name, version, started_at
"""
_RUNNING = """
    select job.id, job.kind, job.claimed_by, job.claimed_version, worker.pid, count(*) over (),
        extract(epoch from clock_timestamp() - job.claimed_at)::float8
    from drydock.live_job as job left join drydock.worker on worker.id = job.worker_id
    where job.state = 'running' and ({})
    order by job.claimed_at, job.id limit %(most)s
"""
_STOPPING = """
    job.claimed_function = any(%(functions)s) and (
        not %(deprecated)s or worker.deprecated_at is not null
        or not (select enabled from drydock.worker_functions where function_name = job.claimed_function))
"""


class NativeTarget(Target, NativeJobs):
    name = "native"
    features = frozenset(Feature)
    install_command = "drydock install"
    schemas = (OPS, QUEUE)
    shared_sequences = (
        ("drydock.job_id_seq", "drydock.live_job", "id"),
        ("drydock.job_id_seq", "drydock.live_job", "group_position"),
        ("drydock.job_id_seq", "drydock.finished_job", "id"),
        *(
            ("drydock.revision_seq", f"drydock.{table}", "revision")
            for table in ("worker_functions", "function_versions", "queues", "limits", "schedules")
        ),
    )

    @classmethod
    def is_present(cls, conn: Connection) -> bool:
        return QUEUE.installed(conn) is not None

    def invariants(self) -> Sequence[Any]:
        from drydock.systems.native.invariants import INVARIANTS

        return INVARIANTS

    def holdouts(self, contract: "Contract") -> list[str]:
        from drydock.systems.native.holdouts import find_holdouts

        return find_holdouts(self.conn, contract)

    def require_installed(self) -> None:
        QUEUE.require(self.conn)

    def require_label(self, version: str) -> None:
        if not _LABEL.fullmatch(version):
            raise InvalidInputError(
                f"No worker can report the version label {version!r}.",
                "Use 1 to 128 letters, digits and _ . : @ / + -, starting with a letter or digit.",
            )

    def functions(self) -> list[Function]:
        query = """
            select function_name as name, enabled, changed_by, changed_at, reason
            from drydock.worker_functions order by function_name
        """
        return self._select(Function, query, None)

    def workers(self, functions: Sequence[str] | None = None) -> list[Worker]:
        return self._select(Worker, _WORKERS, functions)

    def versions(self, functions: Sequence[str] | None = None) -> list[Version]:
        query = """
            select function_name as function, version as label, retired, share, last_started_at, kinds, queues
            from drydock.function_versions where %(functions)s::text[] is null or function_name = any(%(functions)s)
            order by function_name, created_at
        """
        return self._select(Version, query, functions)

    def queue_names(self) -> list[str]:
        query = """
            select queue from drydock.queues
            union select unnest(queues) from drydock.function_versions
            union select queue collate "default" from drydock.live_job
            union select queue collate "default" from drydock.finished_job where status = 'dead'
            order by 1
        """
        return [name for (name,) in self.conn.execute(query)]

    def queues(self) -> list[Queue]:
        counts: dict[str, dict[str, int]] = {}
        for (name,) in self.conn.execute("select distinct unnest(queues) from drydock.workers where present"):
            counts[name] = {}
        query = f"select queue, {', '.join(_STATUSES)} from drydock.queue_counts(completed_within => '0')"
        for name, *numbers in self.conn.execute(query):
            counts[name] = {status: jobs for status, jobs in zip(_STATUSES, numbers, strict=True) if jobs}
        query = "select queue, paused, changed_by, changed_at, reason from drydock.queues"
        states = {row[0]: row[1:] for row in self.conn.execute(query)}
        return [Queue(name, counts.get(name, {}), *states.get(name, ())) for name in sorted({*counts, *states})]

    def stalls(self) -> list[Stall]:
        return find_stalls(self.conn)

    def claims(self, start: datetime, end: datetime, width: timedelta) -> list[tuple[str, str, int, int]]:
        # Two branches, because only a filter on ended_at uses an index.
        query = """
            select claimed_function, claimed_version,
                floor(extract(epoch from claimed_at - %(start)s) / extract(epoch from %(width)s))::int, count(*)
            from (
                select * from drydock.attempts where ended_at >= %(start)s
                union all select * from drydock.attempts where outcome = 'running'
            ) as attempt
            where claimed_at >= %(start)s and claimed_at < %(end)s
            group by 1, 2, 3
        """
        return self.conn.execute(query, {"start": start, "end": end, "width": width}).fetchall()

    def read(self, settings: Sequence[Setting], *, lock: bool = False) -> dict[Setting, Reading]:
        names = {
            "functions": [setting.name for setting in settings if setting.field != "paused"],
            "queues": [setting.name for setting in settings if setting.field == "paused"],
        }
        if lock:
            self._lock(settings, names)
        found = {Setting(*row[:3]): Reading(*row[3:]) for row in self.conn.execute(_READ, names)}
        self.require_functions(s.name for s in settings if s.field == "enabled" and s not in found)
        return {setting: found.get(setting) or Reading(_UNSET[setting.field], "") for setting in settings}

    def _lock(self, settings: Sequence[Setting], names: Mapping[str, list[str]]) -> None:
        """Functions, then versions, then queues, as the setters do. A row must exist to be locked, so it is made."""
        self.conn.execute(
            "select from drydock.worker_functions where function_name = any(%(functions)s)"
            " order by function_name for no key update",
            names,
        )
        for name, version in sorted({(setting.name, setting.version) for setting in settings if setting.version}):
            self.conn.execute(
                "insert into drydock.function_versions (function_name, version) values (%s, %s) on conflict do nothing",
                [name, version],
            )
            self.conn.execute(
                "select from drydock.function_versions where (function_name, version) = (%s, %s) for no key update",
                [name, version],
            )
        for name in sorted(names["queues"]):
            self.conn.execute("insert into drydock.queues (queue) values (%s) on conflict do nothing", [name])
            self.conn.execute("select from drydock.queues where queue = %s for no key update", [name])

    def write(self, values: Mapping[Setting, Value], actor: str, reason: str) -> None:
        for setting in sorted(values):
            arguments = {"name": setting.name, "version": setting.version, "value": values[setting]}
            self.conn.execute(_WRITES[setting.field], arguments | {"actor": actor, "reason": reason})

    def deprecate(self, functions: Sequence[str], *, only: str | None = None, spare: str | None = None) -> Deprecation:
        query = "select drydock.deprecate_workers(%s, %s::text[], %s::text[])::text"
        arguments = [only and [only], spare and [spare]]
        return {
            "workers": [row[0] for name in sorted(functions) for row in self.conn.execute(query, [name, *arguments])]
        }

    def drained(self, functions: Sequence[str], deprecations: Sequence[Deprecation]) -> Check:
        return self._running(_STOPPING, {"functions": list(functions), "deprecated": bool(deprecations)})

    def queues_drained(self, queues: Sequence[str]) -> Check:
        return self._running("job.queue = any(%(queues)s)", {"queues": list(queues)})

    def assist_drain(self, functions: Sequence[str], queues: Sequence[str]) -> None:
        # With every worker gone, nobody else would take back a dead one's jobs.
        self.conn.execute("select drydock.rescue()")

    def _running(self, condition: str, params: dict[str, Any]) -> Check:
        rows = self.conn.execute(_RUNNING.format(condition), params | {"most": _BLOCKERS_SHOWN}).fetchall()
        if not rows:
            return Check(Verdict.PASS, "No job is running.", remaining=0)
        total = rows[0][5]
        details = [
            f"job {job} ({kind}) has run for {format_duration(age)} on worker {worker} ({version}, pid {pid})"
            for job, kind, worker, version, pid, _, age in rows
        ]
        details += [f"and {count(total - len(rows), 'more job')}"] if total > len(rows) else []
        return Check(Verdict.FAIL, f"{count(total, 'job')} still running.", tuple(details), total)

    def confirmed(self, function: str, version: str | None, heard_since: datetime) -> Check:
        query = """
            select version, count(*) filter (where heartbeat_at >= %s and trouble is null) from drydock.workers
            where function_name = %s and alive group by version order by version
        """
        alive: dict[str, int] = dict(self.conn.execute(query, [heard_since, function]).fetchall())
        wanted = f"{function} {version}" if version else function
        if heard := sum(workers for label, workers in alive.items() if version in (None, label)):
            return Check(Verdict.PASS, f"{wanted} has {count(heard, 'live worker')}.")
        if alive and (version is None or version in alive):
            query = "select distinct trouble from drydock.workers where function_name = %s and alive and trouble <> ''"
            troubles = tuple(trouble for (trouble,) in self.conn.execute(query, [function]))
            how = "able to claim" if troubles else "heard from"
            return Check(
                Verdict.UNKNOWN, f"{wanted} has workers, but none has been {how} since the step began.", troubles
            )
        others = f"; its live workers report {listing(alive)}" if alive else ""
        return Check(Verdict.FAIL, f"{wanted} has no live worker{others}.")

    def _select(self, record: type[T], query: str, functions: Sequence[str] | None) -> list[T]:
        with self.conn.cursor(row_factory=class_row(record)) as cursor:
            return cursor.execute(query, {"functions": None if functions is None else list(functions)}).fetchall()
