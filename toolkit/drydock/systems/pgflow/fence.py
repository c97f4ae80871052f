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

from drydock.targets.base import Target
from drydock.targets.model import Reading
from drydock.targets.queries import DEFAULTS, Query

_UNATTRIBUTED = "its row in pgflow.worker_functions was written, and pgflow does not record by whom"

_ROWS = """
    select function_name, enabled, is_watched, debounce, is_by_a_worker,
        row_version, last_invoked_at, updated_at, clock_timestamp(), note.data::text
    from {written} left join drydock_ops.target_notes as note on (note.target, note.subject) = ('pgflow', function_name)
    where :names::text[] is null or function_name = any(:names::text[]) order by function_name
"""
_STARTING = Query("", "select function_name from {start}")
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
    is_watched: bool
    debounce: timedelta
    is_by_a_worker: bool | None
    seen: Sighting
    note: Note | None

    def reading(self) -> Reading:
        note = self.note if self.note and self.note.enabled == self.enabled else None
        stands = note and self.is_only_pgflows_since(note)
        if note and (not self.is_watched or (note.explained and stands)):
            return Reading(self.enabled, note.revision, note.changed_by, note.changed_at, note.reason or None)
        if self.is_watched:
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


class FenceNotes:
    def __init__(self, target: Target) -> None:
        self._target = target

    def read(self, names: Sequence[str] | None = None) -> dict[str, Reading]:
        return {row.name: row.reading() for row in self._rows(names)}

    def quiet_times(self) -> dict[str, str]:
        return {row.name: row.note.quiet_at.isoformat() for row in self._rows(None) if row.note and row.note.quiet_at}

    def watch(self, names: Sequence[str]) -> None:
        self.lock([row.name for row in self._rows(names) if not row.enabled])

    def lock(self, names: Sequence[str]) -> None:
        """It also notes who has written to each fence since the last look, which the lock would obscure."""
        before = {(row.name, row.seen.row_version): row for row in self._rows(names)}
        self._target.rows(DEFAULTS["lock"], {"fields": [], "names": names, "versions": []})
        for row in self._rows(names):
            note = row.note
            if note and not (note.enabled or row.enabled or row.seen.row_version == note.seen.row_version):
                self._follow(before.get((row.name, row.seen.row_version), row), note)

    def write(self, values: Mapping[str, bool], actor: str, reason: str) -> None:
        names = list(values)
        self.lock(names)
        starts = self._target.rows(_STARTING, {"function": names, "quiet": self.quiet_times()})
        were_disabled = {row.name for row in self._rows(names) if not row.enabled}
        quiet = {name for name in were_disabled if values[name]} - {start["function_name"] for start in starts}
        # To enable a function that is enabled must not dismiss its start.
        for name in sorted(name for name in names if name in were_disabled or not values[name]):
            self._target.rows(self._target.queries["set_enabled"], {"name": name, "value": values[name]})
        for row in self._rows(names):
            note = Note(row.enabled, str(uuid.uuid4()), actor, row.seen.at, reason, row.seen)
            quiet_at = row.seen.at if row.name in quiet else row.note.quiet_at if row.note else None
            self._save(row.name, replace(note, quiet_at=quiet_at))

    def _follow(self, row: _Row, note: Note) -> None:
        if (is_pgflows := row.is_only_pgflows_since(note)) is False:
            note = replace(note, explained=False, unexplained_version=row.seen.row_version)
        if is_pgflows is not None:
            self._save(row.name, replace(note, seen=row.seen))

    def _save(self, name: str, note: Note) -> None:
        self._target.conn.execute(_SAVE, [name, msgspec.json.encode(note).decode()])

    def _rows(self, names: Sequence[str] | None) -> list[_Row]:
        rows = (row.values() for row in self._target.rows(Query("", _ROWS), {"names": names}))
        return [
            _Row(name, on, watched, debounce, worker, Sighting(*seen), note and msgspec.json.decode(note, type=Note))
            for name, on, watched, debounce, worker, *seen, note in rows
        ]
