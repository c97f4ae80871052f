"""Compares a folder with the ledger: what is pending, and what must be put right first."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from drydock.db.errors import InvalidInputError
from drydock.migrate.errors import without_passwords
from drydock.migrate.ledger.entries import Entry, Ledger
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.halves import above_plain_marker, has_statements
from drydock.migrate.reading.layouts import Role, find
from drydock.migrate.reading.tools import FLYWAY
from drydock.migrate.reading.versions import Version, format_version, leading_numbers, parse_version
from drydock.wording import listing, suggest

_LONGEST_DIFF = 60


@dataclass(frozen=True)
class Allowed:
    late: bool = False
    missing: bool = False
    repeats: bool = False
    """Of files that another tool's history lists."""


@dataclass(frozen=True)
class FileStatus:
    version: str
    file: str
    state: str
    """pending, applied or baselined; ahead (applied, and newer than the folder); or in need of a person: late, edited,
    missing, applying, reverting."""
    applied_at: datetime | None = None
    applied_by: str | None = None
    detail: str = ""

    @property
    def needs_attention(self) -> bool:
        return self.state in ("late", "edited", "missing", "applying", "reverting")


class MigrationPlan:
    def __init__(
        self,
        migrations: list[Migration],
        ledger: Ledger,
        unversioned: Sequence[Migration] = (),
        every_file: bool = False,
    ) -> None:
        """With `every_file`, those that a baseline file stands for count too."""
        self.ledger = ledger
        self.unversioned = unversioned
        self.repeated = ledger.repeated() if unversioned else {}
        stored = ledger.entries()
        self.renumbered = _renumbered(stored, migrations)
        self.entries = {self.renumbered.get(version, version): entry for version, entry in stored.items()}
        self._baselines = {each.version: each for each in migrations if each.role is Role.BASELINE}
        self.migrations = {each.version: each for each in (migrations if every_file else self._in_use(migrations))}
        self.entries = {version: entry for version, entry in self.entries.items() if not self._was_blank(version)}
        self._newest_file = max((each.version for each in migrations), default=())
        self._newest_entry = max(self.entries, default=())
        self.states = {v: self._state(v) for v in sorted(self.migrations.keys() | self.entries.keys())}

    def statuses(self) -> list[FileStatus]:
        statuses = [self._status(version, self.entries.get(version)) for version in self.states]
        for each in self.unversioned:
            if each.role is Role.REPEATABLE:
                status = FileStatus("", each.file, "pending" if self.is_due(each) else "applied", detail="repeatable")
                last = self.repeated.get(each.name)
                statuses.append(replace(status, applied_at=last.at, applied_by=last.by) if last else status)
        return statuses

    def is_due(self, migration: Migration) -> bool:
        if migration.version:
            entry = self.entries.get(migration.version)
            return entry is None or entry.state == "applying"
        last = self.repeated.get(migration.name)
        return last is None or not set(migration.checksum_with_values.split()) <= set(last.checksum.split())

    def to_follow(self, applying: list[Migration]) -> list[Migration]:
        """The repeatable files and callbacks to run after these. They are written for the folder's newest version."""
        if len(applying) < len(self._in("applying", "late", "pending")) or self._in("ahead"):
            return []
        due = [each for each in self.unversioned if self.is_due(each)]
        has_changes = applying or any(each.role is Role.REPEATABLE for each in due)
        return [each for each in due if has_changes or each.role is not Role.AFTER_CHANGES]

    def to_adopt(self, done: list[Migration]) -> list[Migration]:
        """Which of the files that a database has had are to be recorded."""
        plain = [each for each in done if each.role is Role.UP]
        start = max((each.version for each in done if each.role is Role.BASELINE), default=())
        if start and not self.entries and start not in {each.version for each in plain}:
            plain = [self._baselines[start], *(each for each in plain if each.version > start)]
        elif self.entries:
            plain = [each for each in plain if self.migrations.get(each.version) is each]
        return [each for each in (*plain, *(each for each in done if not each.version)) if self.is_due(each)]

    def version(self, text: str) -> Version:
        """A version that exists, so that a slip of the finger cannot mean 'everything'."""
        named = [v for v, each in self.migrations.items() if text in (each.file, leading_numbers(each.file))]
        named = named or [v for v, each in self.migrations.items() if text in each.aliases and not text.isdigit()]
        version = named[0] if len(named) == 1 else parse_version(text)
        if version not in self.states and version != (0,):
            known = map(format_version, self.states)
            raise InvalidInputError(f"There is no version {text}.", suggest(format_version(version), known, "version"))
        return version

    def to_apply(self, allowed: Allowed, to: str | None = None) -> list[Migration]:
        """An unfinished file comes first."""
        last = self._newest_file if to is None else self.version(to)
        versions = [v for v in self._in("applying") + self._in("late", "pending") if v <= last]
        self.refuse_edits()
        self._refuse_unfinished("reverting", "drydock migrate down")
        if not allowed.late and (late := [v for v in versions if self.states[v] == "late"]):
            raise InvalidInputError(
                f"{self._files(late)} arrived late: {self._files([self._newest_entry])} is already applied.",
                "Renumber it to come last or, if the order does not matter, add --allow-late.",
            )
        if not allowed.missing and (missing := self._in("missing")):
            raise InvalidInputError(
                f"Applied to this database but not in the folder: {self._files(missing)}.",
                "Put the files back or, if they were removed on purpose, add --allow-missing."
                " A second folder needs a history of its own: --series NAME",
            )
        for version in self._in("applying"):
            if version not in versions and versions:
                self._refuse_unfinished("applying", "drydock migrate up")
        return [self.migrations[version] for version in versions]

    def to_revert(self, to: str | None = None) -> list[Migration]:
        """The last one applied, or all those above `to`; latest first."""
        self.refuse_edits()
        self._refuse_unfinished("applying", "drydock migrate up")
        latest_first = list(dict.fromkeys([*self._in("reverting"), *reversed(self.entries)]))
        if to is None:
            versions = latest_first[:1]
        else:
            kept = self.version(to)
            versions = [v for v in latest_first if v > kept or kept == (0,)]
        if lacking := [v for v in versions if not (v in self.migrations and self.migrations[v].down)]:
            raise InvalidInputError(
                f"The folder has no way down for {self._files(lacking)}. Nothing was changed.",
                "Give it a down file or a down half, or undo it with a new migration.",
            )
        return [self.migrations[version] for version in versions]

    def refuse_edits(self) -> None:
        for version in self._in("edited"):
            applied, file = self.entries[version].file, self.migrations[version].file
            if self._ran_with_its_down_half(version):
                raise InvalidInputError(
                    f"{file} was applied whole: its down half ran right after its up half.",
                    "Look at what it has left, and at the data. Run its up half by hand if that is still needed,"
                    " and then: drydock migrate baseline DIR --accept-edits",
                )
            if applied != file:
                raise InvalidInputError(
                    f"Version {format_version(version)} was applied as {applied}, and {file} is a different file.\n"
                    + self._diff(version),
                    f"Put {applied} back and renumber {file}. A second folder needs its own --series NAME.",
                )
        if edited := self._in("edited"):
            raise InvalidInputError(
                f"Changed since it was applied: {self._files(edited)}.\n{self._diff(edited[0])}",
                "Put it back as it was, and make the change in a new file."
                " If the database already matches the new text: drydock migrate baseline DIR --accept-edits",
            )

    def _in_use(self, migrations: list[Migration]) -> list[Migration]:
        """An empty database starts from the newest baseline file. One with a history goes on as it began."""
        began = [v for v, entry in self.entries.items() if find(f"^{FLYWAY.names[Role.BASELINE]}$", entry.file)]
        start = max(began if self.entries else self._baselines, default=())
        first = [self._baselines[start]] if start in self._baselines else []
        return first + [each for each in migrations if each.role is not Role.BASELINE and each.version > start]

    def _source(self, version: Version) -> str:
        return self.ledger.source(self.entries[version].version)

    def _was_blank(self, version: Version) -> bool:
        """A file that was applied before anything was written in it has not had its turn."""
        entry, migration = self.entries[version], self.migrations.get(version)
        if not migration or entry.state != "applied" or entry.checksum == migration.up.checksum:
            return False
        return not has_statements(self._source(version)) and has_statements(migration.up.text)

    def _has_same_up_half(self, version: Version) -> bool:
        """The ledger may hold a whole file, and the down half does not count."""
        up, applied = self.migrations[version].up.canonical, self._source(version)
        is_marked = above_plain_marker(up) != up or above_plain_marker(applied) != applied
        return is_marked and above_plain_marker(applied) == above_plain_marker(without_passwords(up))

    def _ran_with_its_down_half(self, version: Version) -> bool:
        applied = self._source(version)
        ran_more = has_statements(applied[len(above_plain_marker(applied)) :])
        return ran_more and self.entries[version].state == "applied" and self._has_same_up_half(version)

    def _refuse_unfinished(self, state: str, command: str) -> None:
        if unfinished := self._in(state):
            raise InvalidInputError(
                f"{self._files(unfinished)} stopped partway while {state}.", f"Finish that first: {command} DIR"
            )

    def _state(self, version: Version) -> str:
        migration, entry = self.migrations.get(version), self.entries.get(version)
        if entry is None:
            return "late" if version < self._newest_entry else "pending"
        if migration is None:
            if any(version <= squashed <= self._newest_entry for squashed in self._baselines):
                return entry.state
            return "ahead" if version > self._newest_file else "missing"
        if entry.state == "applying" or entry.checksum == migration.up.checksum:
            return entry.state
        return (
            entry.state if self._has_same_up_half(version) and not self._ran_with_its_down_half(version) else "edited"
        )

    def _status(self, version: Version, entry: Entry | None) -> FileStatus:
        known = (format_version(version), self._files([version]), self.states[version])
        if entry is None:
            return FileStatus(*known)
        details = []
        if progress := entry.progress:
            details.append(f"steps done: {progress.steps_done}")
            if progress.cursor:
                details.append(f"rows backfilled: {progress.cursor.seen:,}")
            if progress.doubt:
                details.append(f"under way or in doubt: line {progress.doubt.line}")
        return FileStatus(*known, entry.applied_at, entry.applied_by, "; ".join(details))

    def _in(self, *states: str) -> list[Version]:
        return [version for version, state in self.states.items() if state in states]

    def _files(self, versions: list[Version]) -> str:
        return listing((self.migrations.get(version) or self.entries[version]).file for version in versions)

    def _diff(self, version: Version) -> str:
        migration = self.migrations[version]
        before, after = self._source(version), without_passwords(migration.up.canonical)
        names = f"{self.entries[version].file} as applied", f"{migration.file} now"
        lines = list(difflib.unified_diff(before.split("\n"), after.split("\n"), *names, lineterm="", n=2))
        more = [f"... and {len(lines) - _LONGEST_DIFF:,} more lines"] if len(lines) > _LONGEST_DIFF else []
        return "\n".join([line[:300] for line in lines[:_LONGEST_DIFF]] + more) or "The change is in a password."


def _renumbered(entries: dict[Version, Entry], migrations: list[Migration]) -> dict[Version, Version]:
    """A file's version grows longer when another file comes to share its first number. It is still the same file."""
    now = {each.file: each.version for each in migrations}
    moves = {old: now[entry.file] for old, entry in entries.items() if now.get(entry.file, old) != old}
    return moves if len({moves.get(old, old) for old in entries}) == len(entries) else {}
