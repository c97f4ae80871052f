"""`worker_functions.enabled`, with the revision and the attribution that pgflow does not keep.

pgflow writes to the same row all the time, so its version (xmin) alone is no revision. But it leaves a disabled row
alone, except to finish a start that was under way. Any other write to a disabled row counts as someone's decision.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from drydock.db.connect import Connection
from drydock.systems.pgflow.drain import starts
from drydock.systems.pgflow.queries import compose
from drydock.systems.pgflow.schema import Schema
from drydock.targets.model import Reading

_UNATTRIBUTED = "its row in pgflow.worker_functions was written, and pgflow does not record by whom"

_ROWS = """
    select function_name, enabled, to_jsonb(written) ->> 'start_mode' = 'process', debounce, is_by_a_worker,
        version, last_invoked_at, updated_at, clock_timestamp(), note.data::text
    from written left join drydock_ops.target_notes as note on (note.target, note.subject) = ('pgflow', function_name)
    where :'dd_functions'::text[] is null or function_name = any(:'dd_functions'::text[])
    order by function_name
"""
# updated_at is left to the workers, so that it tells when one last began to start.
_SET = """
    update pgflow.worker_functions set enabled = wanted.enabled
    from unnest(%s::text[], %s::boolean[]) as wanted (name, enabled) where function_name = wanted.name
"""
_DISMISS = """
    select pgflow.dismiss_worker_invocation(function_name, invocation_id, %s)
    from pgflow.worker_functions where function_name = any(%s) and not enabled and invocation_status = 'pending'
"""
_SAVE = """
    insert into drydock_ops.target_notes (target, subject, data) values ('pgflow', %s, %s::jsonb)
    on conflict (target, subject) do update set data = excluded.data
"""


class Sighting(msgspec.Struct, frozen=True):
    row_version: str
    last_invoked_at: datetime | None
    updated_at: datetime
    at: datetime


class Note(msgspec.Struct, frozen=True):
    """Drydock's last write to a row, as drydock_ops.target_notes keeps it."""

    enabled: bool
    revision: str
    changed_by: str
    changed_at: datetime
    reason: str
    seen: Sighting
    explained: bool = True
    """Whether every write from Drydock's up to `seen` is known to be pgflow's."""
    unexplained_version: str = ""
    """The row's version after the last write that is not."""
    quiet_at: datetime | None = None
    """When Drydock last enabled the function with no start under way."""


@dataclass(frozen=True)
class _Row:
    name: str
    enabled: bool
    is_process: bool | None
    debounce: timedelta
    is_by_a_worker: bool | None
    seen: Sighting
    note: Note | None

    def reading(self) -> Reading:
        note = self.note if self.note and self.note.enabled == self.enabled else None
        # The flag does nothing for a process, whose every start writes to the row.
        watched = not self.enabled and not self.is_process
        stands = note and self.is_only_pgflows_since(note)
        if note and (not watched or (note.explained and stands)):
            return Reading(self.enabled, note.revision, note.changed_by, note.changed_at, note.reason or None)
        if watched:
            version = (note and stands and note.unexplained_version) or self.seen.row_version
            return Reading(False, f"row version {version}", reason=_UNATTRIBUTED if note else None)
        return Reading(self.enabled, f"{self.enabled} after {self.note and self.note.revision}")

    def is_only_pgflows_since(self, note: Note) -> bool | None:
        """None until a registration tells. A write of pgflow's hides any other that came since the last look."""
        if self.seen.row_version == note.seen.row_version:
            return True
        if self.seen.updated_at != note.seen.updated_at:
            return self.is_by_a_worker
        # A tick of the cron job that had read the row before the fence.
        invoked_at = self.seen.last_invoked_at
        is_new = invoked_at != note.seen.last_invoked_at
        return bool(invoked_at and is_new and invoked_at < note.changed_at + 2 * self.debounce)


class Fences:
    def __init__(self, conn: Connection, schema: Schema) -> None:
        self._conn = conn
        self._schema = schema

    def read(self, names: Sequence[str] | None = None) -> dict[str, Reading]:
        return {row.name: row.reading() for row in self._rows(names)}

    def quiet_times(self, names: Sequence[str]) -> dict[str, str]:
        return {row.name: row.note.quiet_at.isoformat() for row in self._rows(names) if row.note and row.note.quiet_at}

    def lock(self, names: Sequence[str]) -> None:
        """It also notes who has written to each fence since the last look, which the lock would obscure."""
        before = {(row.name, row.seen.row_version): row for row in self._rows(names)}
        self._conn.execute(
            "select from pgflow.worker_functions where function_name = any(%s) order by function_name for update",
            [list(names)],
        )
        for row in self._rows(names):
            if (note := row.note) and not (
                note.enabled or row.enabled or row.seen.row_version == note.seen.row_version
            ):
                self._follow(before.get((row.name, row.seen.row_version), row), note)

    def write(self, values: Mapping[str, bool], actor: str, reason: str) -> None:
        names = list(values)
        self.lock(names)
        starting = {start.kind for start in starts(self._conn, names, self.quiet_times(names))}
        quiet = {row.name for row in self._rows(names) if values[row.name] and not row.enabled} - starting
        # Before, for a start that was left pending behind someone else's fence; after, for one behind this.
        self._dismiss(names, actor)
        self._conn.execute(_SET, [names, list(values.values())])
        self._dismiss(names, actor)
        for row in self._rows(names):
            note = Note(row.enabled, str(uuid.uuid4()), actor, row.seen.at, reason, row.seen)
            quiet_at = row.seen.at if row.name in quiet else row.note.quiet_at if row.note else None
            self._save(row.name, replace(note, quiet_at=quiet_at))

    def await_ticks(self) -> None:
        """Before the handshake, a tick that read `enabled` ahead of the fence invokes the function all the same."""
        if not self._schema.has_handshake:
            with self._conn.transaction(force_rollback=True):
                self._conn.execute("lock table pgflow.worker_functions in share mode")

    def _follow(self, row: _Row, note: Note) -> None:
        is_pgflows = row.is_only_pgflows_since(note)
        if is_pgflows:
            self._save(row.name, replace(note, seen=row.seen))
        elif is_pgflows is not None:
            self._save(
                row.name, replace(note, seen=row.seen, explained=False, unexplained_version=row.seen.row_version)
            )

    def _dismiss(self, names: list[str], actor: str) -> None:
        if self._schema.has_handshake:
            self._conn.execute(_DISMISS, [f"Dismissed behind a fence, by {actor} with Drydock.", names])

    def _save(self, name: str, note: Note) -> None:
        self._conn.execute(_SAVE, [name, msgspec.json.encode(note).decode()])

    def _rows(self, names: Sequence[str] | None) -> list[_Row]:
        rows = self._conn.execute(compose("writers", then=_ROWS, functions=None if names is None else list(names)))
        return [
            _Row(name, on, process, debounce, worker, Sighting(*seen), note and msgspec.json.decode(note, type=Note))
            for name, on, process, debounce, worker, *seen, note in rows
        ]
