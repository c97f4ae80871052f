"""`worker_functions.enabled`, with the revision and the attribution that pgflow does not keep.

pgflow writes to the same row all the time, so its version (xmin) alone is no revision. But it leaves a disabled row
alone, except to finish a start that was under way. So any write to a disabled row counts as someone's decision, unless
a drain was watching and saw that pgflow made it.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec.structs import replace

from drydock.db.connect import Connection
from drydock.targets.model import Reading
from drydock.targets.pgflow.bounds import Bounds
from drydock.targets.pgflow.schema import Schema

_UNATTRIBUTED = "its row in pgflow.worker_functions was written, and pgflow does not record by whom"

_ROWS = """
    select function_name, enabled, debounce, worker_functions.start_mode = 'process', worker_functions.xmin::text,
        last_invoked_at, updated_at, clock_timestamp(), note.data::text
    from pgflow.worker_functions
        left join drydock_ops.target_notes as note on (note.target, note.subject) = ('pgflow', function_name)
    where %(functions)s::text[] is null or function_name = any(%(functions)s)
    order by function_name
"""
_SET = """
    update pgflow.worker_functions set enabled = wanted.enabled, updated_at = clock_timestamp()
    from unnest(%s::text[], %s::boolean[]) as wanted (name, enabled) where function_name = wanted.name
"""
_DISMISS = """
    select pgflow.dismiss_worker_invocation(function_name, invocation_id, %s)
    from pgflow.worker_functions where function_name = any(%s) and not enabled and invocation_status = 'pending'
"""
_REGISTERED = "select from pgflow.workers where function_name = %s and started_at between %s and %s limit 1"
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


@dataclass(frozen=True)
class _Row:
    name: str
    enabled: bool
    bounds: Bounds
    seen: Sighting
    note: Note | None

    def reading(self) -> Reading:
        note = self.note if self.note and self.note.enabled == self.enabled else None
        # The flag does nothing for a process, whose every start writes to the row.
        watched = not self.enabled and not self.bounds.is_process
        if note and (not watched or (note.explained and note.seen.row_version == self.seen.row_version)):
            return Reading(self.enabled, note.revision, note.changed_by, note.changed_at, note.reason or None)
        if watched:
            return Reading(False, f"row version {self.seen.row_version}", reason=_UNATTRIBUTED if note else None)
        return Reading(self.enabled, f"{self.enabled} after {self.note and self.note.revision}")


class Fences:
    def __init__(self, conn: Connection, schema: Schema) -> None:
        self._conn = conn
        self._schema = schema

    def read(self, names: Sequence[str] | None = None) -> dict[str, Reading]:
        return {row.name: row.reading() for row in self._rows(names)}

    def lock(self, names: Sequence[str]) -> None:
        self._conn.execute(
            "select from pgflow.worker_functions where function_name = any(%s) order by function_name for update",
            [list(names)],
        )

    def write(self, values: Mapping[str, bool], actor: str, reason: str) -> None:
        names = list(values)
        self.lock(names)
        # Before, for a start that was left pending behind someone else's fence; after, for one behind this.
        self._dismiss(names, actor)
        self._conn.execute(_SET, [names, list(values.values())])
        self._dismiss(names, actor)
        for row in self._rows(names):
            self._save(row.name, Note(row.enabled, str(uuid.uuid4()), actor, row.seen.at, reason, row.seen))

    def await_ticks(self) -> None:
        """Before the handshake, a tick that read `enabled` ahead of the fence invokes the function all the same."""
        if not self._schema.has_handshake:
            with self._conn.transaction(force_rollback=True):
                self._conn.execute("lock table pgflow.worker_functions in share mode")

    def watch(self, names: Sequence[str]) -> None:
        """Keep a fence's revision across the writes that pgflow has made since the last look."""
        self.lock(names)
        for row in self._rows(names):
            if not (note := row.note) or note.enabled or row.enabled:
                continue
            if row.seen.row_version == note.seen.row_version:
                explained = note.explained or self._was_tracked(row)
            elif self._may_be_pgflows(row, note):
                explained = row.seen.updated_at == note.seen.updated_at or self._was_tracked(row)
            else:
                # From now on the row's version differs from the note's, so it reads as someone else's.
                self._save(row.name, replace(note, explained=False, seen=replace(note.seen, row_version="")))
                continue
            self._save(row.name, replace(note, seen=row.seen, explained=explained))

    def _may_be_pgflows(self, row: _Row, note: Note) -> bool:
        """A tick moves last_invoked_at and a starting worker updated_at. Either could hide an earlier write."""
        moved = (row.seen.last_invoked_at, row.seen.updated_at) != (note.seen.last_invoked_at, note.seen.updated_at)
        return moved and note.explained and row.seen.at - note.seen.at < row.bounds.round_trip

    def _was_tracked(self, row: _Row) -> bool:
        """A worker touches its function's row, and registers right afterwards."""
        window = [row.seen.updated_at, row.seen.updated_at + row.bounds.debounce]
        return self._conn.execute(_REGISTERED, [row.name, *window]).fetchone() is not None

    def _dismiss(self, names: list[str], actor: str) -> None:
        if self._schema.has_handshake:
            self._conn.execute(_DISMISS, [f"Dismissed behind a fence, by {actor} with Drydock.", names])

    def _save(self, name: str, note: Note) -> None:
        self._conn.execute(_SAVE, [name, msgspec.json.encode(note).decode()])

    def _rows(self, names: Sequence[str] | None) -> list[_Row]:
        rows = self._conn.execute(self._schema.fit(_ROWS), {"functions": None if names is None else list(names)})
        return [
            _Row(
                name, enabled, Bounds(debounce, process), Sighting(*seen), note and msgspec.json.decode(note, type=Note)
            )
            for name, enabled, debounce, process, *seen, note in rows
        ]
