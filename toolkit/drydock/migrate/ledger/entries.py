"""The ledger's rows."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, LiteralString

import msgspec
from psycopg import sql

from drydock.db.connect import Connection
from drydock.db.identity import current_actor
from drydock.db.schema import OPS
from drydock.migrate.errors import without_passwords
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.layouts import Role
from drydock.migrate.reading.versions import Version, format_version, parse_version

DEFAULT_SERIES = "app"


class InDoubt(msgspec.Struct):
    """Written before a statement that no transaction covers, and cleared after it."""

    line: int
    sql: str
    before: list[str] = []
    """The names of the indexes that the statement must not take for its own work."""


class Cursor(msgspec.Struct):
    """How far a backfill has come, by primary key."""

    end: list[str]
    after: list[str] | None = None
    seen: int = 0
    changed: int = 0
    digest: str = ""
    """Of the statement that it belongs to."""


class Progress(msgspec.Struct):
    steps_done: int = 0
    digest: str = ""
    """Of the steps that are done. The rest of the file may still be corrected."""
    doubt: InDoubt | None = None
    cursor: Cursor | None = None


@dataclass(frozen=True)
class Entry:
    version: Version
    file: str
    checksum: str
    state: str
    progress: Progress | None
    applied_by: str
    applied_at: datetime


@dataclass(frozen=True)
class LastRun:
    """Of a repeatable file."""

    checksum: str
    by: str
    at: datetime


class Ledger:
    def __init__(self, conn: Connection, series: str) -> None:
        self.conn = conn
        self.series = series

    def entries(self) -> dict[Version, Entry]:
        """In the order of applying. Empty where the ledger does not exist yet."""
        installed = OPS.installed(self.conn)
        if installed is None:
            return {}
        if installed.version > OPS.version:
            OPS.check(installed)
        rows = self.conn.execute(
            "select version, file, checksum, state, progress, applied_by, to_json(applied_at)"
            " from drydock_ops.migrations where series = %s order by position",
            [self.series],
        )
        entries = {}
        for written, file, checksum, state, stored, by, at in rows:
            version, progress = parse_version(written), msgspec.convert(stored, Progress | None)
            entries[version] = Entry(version, file, checksum, state, progress, by, datetime.fromisoformat(at))
        return entries

    def stamp_query(self) -> str:
        """Its answer changes whenever `entries` would, and costs far less."""
        rows = f"drydock_ops.migrations where series = {sql.quote(self.series)}"
        return f"select count(*), sum(xmin::text::bigint) from {rows}"

    def source(self, version: Version) -> str:
        query = "select source from drydock_ops.migrations where series = %s and version = %s"
        return "".join(row[0] for row in self.conn.execute(query, self._key(version)))

    def record(self, migration: Migration, state: str = "applied", progress: Progress | None = None) -> None:
        if not migration.version:
            self._record_repeatable(migration)
            return
        self.conn.execute(
            """
            insert into drydock_ops.migrations (series, version, file, checksum, source, state, progress, applied_by)
            values (%s, %s, %s, %s, %s, %s, %s::jsonb, %s)
            on conflict (series, version) do update
            set (file, checksum, source, state, progress, applied_by, applied_at) = (
                excluded.file, excluded.checksum, excluded.source, excluded.state, excluded.progress,
                excluded.applied_by, excluded.applied_at
            )
            """,
            [
                *self._key(migration.version),
                migration.file,
                migration.up.checksum,
                without_passwords(migration.up.canonical),
                state,
                progress and msgspec.json.encode(progress).decode(),
                current_actor(),
            ],
        )

    def advance(self, migration: Migration, state: str, progress: Progress) -> None:
        updated = self.conn.execute(
            "update drydock_ops.migrations set state = %s, progress = %s::jsonb where series = %s and version = %s",
            [state, msgspec.json.encode(progress).decode(), *self._key(migration.version)],
        )
        if not updated.rowcount:
            self.record(migration, state, progress)

    def forget(self, version: Version) -> None:
        self.conn.execute("delete from drydock_ops.migrations where series = %s and version = %s", self._key(version))

    def note_revert(self, migration: Migration) -> None:
        """It may have taken with it what the repeatable files made."""
        self.conn.execute("delete from drydock_ops.repeatable_migrations where series = %s", [self.series])
        self.conn.execute(
            "insert into drydock_ops.reverted_migrations values (%s, %s) on conflict do nothing",
            [self.series, migration.file],
        )

    def reverted(self) -> set[str]:
        return {file for (file,) in self._rows("select file from drydock_ops.reverted_migrations where series = %s")}

    def repeated(self) -> dict[str, LastRun]:
        rows = self._rows(
            "select file, checksum, applied_by, to_json(applied_at)"
            " from drydock_ops.repeatable_migrations where series = %s"
        )
        return {file: LastRun(checksum, by, datetime.fromisoformat(at)) for file, checksum, by, at in rows}

    def home(self) -> str | None:
        """The schema that this history is about, if that is recorded and it still exists."""
        rows = self._rows(
            "select nspname from drydock_ops.migration_schemas"
            " join pg_catalog.pg_namespace on nspname = schema_name where series = %s"
        )
        return rows[0][0] if rows else None

    def set_home(self, schema: str | None) -> None:
        self.conn.execute(
            "insert into drydock_ops.migration_schemas values (%s, %s)"
            " on conflict (series) do update set schema_name = excluded.schema_name",
            [self.series, schema],
        )

    def renumber(self, moves: dict[Version, Version]) -> None:
        """By way of versions that no file has, since one may move to where another is."""
        update = "update drydock_ops.migrations set version = %s where series = %s and version = %s"
        for old in moves:
            self.conn.execute(update, [f"0{format_version(old)}", *self._key(old)])
        for old, new in moves.items():
            self.conn.execute(update, [format_version(new), self.series, f"0{format_version(old)}"])

    def adopted_elsewhere(self, migrations: list[Migration]) -> bool:
        """Whether another series has adopted other files of these versions."""
        if not OPS.installed(self.conn):
            return False
        query = (
            "select from drydock_ops.migrations"
            " where series <> %s and state = 'baselined' and version = any(%s) and file <> all(%s) limit 1"
        )
        versions, files = [format_version(each.version) for each in migrations], [each.file for each in migrations]
        return self.conn.execute(query, [self.series, versions, files]).fetchone() is not None

    def _record_repeatable(self, migration: Migration) -> None:
        if migration.role is Role.REPEATABLE:
            self.conn.execute(
                "insert into drydock_ops.repeatable_migrations values (%s, %s, %s, %s) on conflict (series, file)"
                " do update set checksum = excluded.checksum, applied_by = excluded.applied_by, applied_at = default",
                [self.series, migration.name, migration.checksum_with_values, current_actor()],
            )

    def _rows(self, query: LiteralString) -> list[tuple[Any, ...]]:
        """Of a table that a ledger has from its third version on. Reading must not need an upgrade."""
        installed = OPS.installed(self.conn)
        return self.conn.execute(query, [self.series]).fetchall() if installed and installed.version >= 3 else []

    def _key(self, version: Version) -> list[str]:
        return [self.series, format_version(version)]
