"""Reads a folder of migrations in the one layout that it has."""

import hashlib
import re
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec

from drydock.db.errors import InvalidInputError, InvalidLimitError
from drydock.migrate.reading.changelog import changelog_objection
from drydock.migrate.reading.flyway_settings import other_prefix
from drydock.migrate.reading.halves import Half, halves, refuse_stray_marker, skipped_statements
from drydock.migrate.reading.layouts import Layout, Role, find, find_all, line_of
from drydock.migrate.reading.placeholders import Filler, Values
from drydock.migrate.reading.placing import Place, choose_layout, is_sql, place_files, shows
from drydock.migrate.reading.script import ParsedFile, read_script
from drydock.migrate.reading.tools import FLYWAY, LAYOUTS, NUMBERED
from drydock.migrate.reading.versions import Version
from drydock.wording import listing

LARGEST_FILE = 64 * 2**20


@dataclass(frozen=True)
class Source:
    """The SQL of one direction. What is wrong with it is raised by `script`, so only when it is about to run."""

    file: str
    text: str
    first_line: int = 1
    declines_transaction: bool = False
    may_hide_a_down_half: bool = False
    layout: Layout = field(default=NUMBERED, compare=False)
    fill: Filler | None = field(default=None, compare=False)
    refusal: InvalidInputError | None = field(default=None, compare=False)

    @cached_property
    def script(self) -> ParsedFile:
        if self.refusal:
            raise InvalidInputError(self.refusal.message, self.refusal.remedy)
        text = _with_semicolons(self.layout, "\n" * (self.first_line - 1) + self.text)
        if self.may_hide_a_down_half:
            refuse_stray_marker(self.file, text, self.layout)
        return read_script(self.file, text, self.declines_transaction, self.fill)

    @cached_property
    def canonical(self) -> str:
        return re.sub("\r\n?", "\n", self.text).strip()

    @cached_property
    def checksum(self) -> str:
        return _checksum(self.canonical)


@dataclass(frozen=True)
class Migration:
    version: Version
    """Empty for a repeatable file or a callback."""
    up: Source
    down: Source | None = None
    role: Role = Role.UP
    aliases: frozenset[str] = frozenset()
    """What other tools' histories call it, apart from its version."""

    @property
    def file(self) -> str:
        return self.up.file

    @property
    def name(self) -> str:
        """By which a repeatable file is known, whichever subfolder it is moved to."""
        return PurePosixPath(self.file).name

    @cached_property
    def checksum_with_values(self) -> str:
        """One word for the text and one for each value, so that a value which is not given is no change."""
        return " ".join([self.up.checksum, *map(_checksum, self.up.fill.used() if self.up.fill else [])])


@dataclass(frozen=True)
class Folder:
    layout: Layout
    migrations: list[Migration]
    """Oldest first."""
    unversioned: list[Migration]
    """Repeatable files and then callbacks, in the order in which they run."""
    ignored: list[str]

    def mentions(self, text: str) -> bool:
        sources = (source for each in self.migrations + self.unversioned for source in (each.up, each.down) if source)
        return any(text in source.text.lower() for source in sources)

    def __str__(self) -> str:
        left_out = f" Not run, since they are no migrations in it: {listing(self.ignored)}." if self.ignored else ""
        return f"Layout: {self.layout.tool}.{left_out}"


class _JournalEntry(msgspec.Struct):
    tag: str
    when: int


class _Journal(msgspec.Struct):
    entries: list[_JournalEntry]


def read_folder(folder: Path) -> list[Migration]:
    """The versioned files, oldest first, with their placeholders as they are written."""
    return open_folder(folder).migrations


def open_folder(folder: Path, values: Values | None = None) -> Folder:
    if not folder.is_dir():
        raise InvalidInputError(f"{folder} is not a folder.", "Give the folder that holds the .sql files.")
    reader = _Reader(folder, values)
    migrations = [reader.migration(place) for place in reader.places if place.role is not Role.IGNORED]
    return Folder(
        reader.layout,
        [each for each in migrations if each.version],
        [each for each in migrations if not each.version],
        [place.file for place in reader.places if place.role is Role.IGNORED],
    )


def read_source(path: Path, file: str) -> Source:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InvalidLimitError(
                f"{file} is larger than {LARGEST_FILE >> 20} MB.", "Split it, or load it with psql."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"{file} cannot be read: {error.strerror}.", "Put it right, or remove it.") from None
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{file}:{line}: this is not UTF-8.", "Save the file as UTF-8.") from None
    if "\0" in text:
        raise InvalidInputError(f"{file} has NUL bytes, as UTF-16 does.", "Save the file as UTF-8.")
    # Where other lines end in a bare LF, a CR is somebody's data, as in pg_dump's output.
    if text.count("\n") == text.count("\r\n"):
        text = text.replace("\r\n" if "\n" in text else "\r", "\n")
    return Source(file, text)


class _Reader:
    def __init__(self, folder: Path, values: Values | None) -> None:
        self.folder, self.values = folder, values
        files = [path.relative_to(folder).as_posix() for path in _files(folder)]
        self.by_lower_case = {file.lower(): file for file in files}
        self.texts = {file: read_source(folder / file, file).text for file in files if is_sql(file)}
        self.layout = layout = choose_layout(files, self.texts)
        self.journal = _read_journal(folder, layout.journal) if layout.journal else {}
        self.places = place_files(layout, files, list(self.journal) if layout.journal else None)
        self.objection = changelog_objection(folder, files, [each.file for each in self.places if each.role is Role.UP])
        """To running any of the files."""
        self.prefix = other_prefix(folder) if layout is FLYWAY else None

    def migration(self, place: Place) -> Migration:
        up, down = halves(place.file, self.texts[place.file])
        if up is None:
            raise InvalidInputError(
                f"{place.file} has a down marker and no up marker.", "Add the up marker above its first statement."
            )
        if place.down and down:
            raise InvalidInputError(f"{place.file} has a down half, and {place.down} undoes it too.", "Remove one.")
        if place.down:
            first, second = halves(place.down, self.texts[place.down])
            down = second or first
        source = self._source(place.file, up, self.texts[place.file][len(up.text) :])
        refusal = source.refusal or skipped_statements(place.file, self.texts[place.file]) or self._out_of_place(place)
        return Migration(
            place.version,
            replace(source, may_hide_a_down_half=True, refusal=refusal or self.objection),
            self._source(place.down or place.file, down, "" if place.down else up.text) if down else None,
            place.role,
            self._aliases(place),
        )

    def _source(self, file: str, half: Half, other_half: str) -> Source:
        """A tool's own lines count in a folder of any layout: ignoring one would misread the file."""
        whole, own = self.texts[file], "\n" * (half.first_line - 1) + half.text
        others = [each for each in LAYOUTS if each is NUMBERED or shows(each, whole)]
        tools = [self.layout, *(each for each in others if each is not self.layout)]
        wanted = self.layout.settings and self.layout.settings.format(file=file, folder=PurePosixPath(file).parent)
        beside = self.by_lower_case.get(wanted.lower(), "") if wanted else ""
        said = {file: own} | ({beside: read_source(self.folder / beside, beside).text} if beside else {})
        # On a marker's line it is about that half, and anywhere else about the whole file.
        shared = re.sub(r"(?im)^.*\b(up|down)\b.*", "", other_half)
        declines = any(find(tool.no_transaction, text) for tool in tools for text in (*said.values(), shared))
        refusals = (
            InvalidInputError(
                f"{name}:{line_of(found)}: Drydock does not follow `{found[0].strip()[:100]}`"
                + ("." if tool is NUMBERED else f" of {tool.tool}."),
                rule.way_out,
            )
            for tool in tools
            for rule in tool.refusals
            for name, text in said.items()
            if (found := find(rule.line, text))
        )
        fill = self._filler(tools, whole, said.get(beside, ""))
        return Source(
            file, half.text, half.first_line, declines, layout=self.layout, fill=fill,
            refusal=next(refusals, None) or (self.prefix.refusal(file, own) if self.prefix else None),
        )  # fmt: skip

    def _filler(self, tools: list[Layout], text: str, settings: str) -> Filler | None:
        if self.values is None:
            return None
        for tool in tools:
            if syntax := tool.placeholders:
                is_off = syntax.verbatim and find(f"^{syntax.verbatim}", settings.replace(" ", ""))
                return None if is_off else Filler(self.values, text, tool.tool, syntax)
        return Filler(self.values, text)

    def _out_of_place(self, place: Place) -> InvalidInputError | None:
        """Why the file must not run where its number puts it."""
        if (found := re.fullmatch(r"(.*[._-]|)down", place.title)) and self.layout is NUMBERED:
            for other in self.places:
                if other.title == f"{found[1]}up":
                    return InvalidInputError(
                        f"{place.file} looks like the down file of {other.file}, and would run as part of `up`.",
                        "If it is, give both the same number. If it is not, end its name in another word.",
                    )
        for line in find_all(self.layout.depends, self.texts[place.file]):
            later = {PurePosixPath(each.file).stem for each in self.places[self.places.index(place) :]}
            for name in later.intersection(line[1].split()):
                return InvalidInputError(
                    f"{place.file}:{line_of(line)}: {self.layout.tool} would run {name} first.",
                    "Renumber the one that is not applied, so that each file follows those that it depends on.",
                )
        return None

    def _aliases(self, place: Place) -> frozenset[str]:
        path, text = PurePosixPath(place.file), self.texts[place.file]
        if place.role is Role.REPEATABLE:
            crc = zlib.crc32(re.sub("[\r\n]", "", text).encode())
            return frozenset({f"{path.name}:{crc - (crc >> 31 << 32)}"})  # Flyway's checksum, which has a sign.
        names = {hashlib.sha256(text.encode()).hexdigest(), self.journal.get(place.file, place.file)}
        if not re.search("[0-9]", path.name):
            numbers = (place.number, path.parts[0].partition("_")[0])
            return frozenset({*names, path.parts[0], *(number.replace("-", "") for number in numbers)})
        changesets = len(find_all(r"^[ \t]*--[ \t]*changeset[ \t]", text))
        logical = [found[1] for found in find_all(r"^[ \t]*--.*logicalFilePath:(?:\S*/)?(\S+)", text)]
        names |= {name + suffix for name in (path.name, *logical) for suffix in ("", f":{changesets or 1}")}
        return frozenset({*names, path.stem, path.stem.removesuffix(".up")})


def _with_semicolons(layout: Layout, text: str) -> str:
    """In place of what else ends a statement for the tool."""
    end, flags = len(text), re.IGNORECASE | re.MULTILINE
    for found in reversed(find_all(layout.delimiter, text)):
        if found[1]:
            ending = rf"(^|;)[ \t]*{re.escape(found[1])}[ \t]*$"
            text = text[: found.end()] + re.sub(ending, ";", text[found.end() : end], flags=flags) + text[end:]
        end = found.start()
    return re.sub(layout.separator, ";", text, flags=flags) if layout.separator else text


def _checksum(text: str) -> str:
    """Named, so that a later algorithm can still check the rows that this one wrote."""
    return "sha256-lf:" + hashlib.sha256(text.encode()).hexdigest()


def _files(folder: Path) -> list[Path]:
    """Without hidden folders, in which Kubernetes keeps copies, and the litter of macOS and editors."""
    found: list[Path] = []
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            found += [] if path.name.startswith((".", "__MACOSX")) else _files(path)
        elif not path.name.startswith(("._", ".#")):
            found.append(path)
    return found


def _read_journal(folder: Path, file: str) -> dict[str, str]:
    """The files in order, each with the time by which the history knows it."""
    try:
        journal = msgspec.json.decode(read_source(folder / file, file).text, type=_Journal)
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"{file} cannot be read: {error}.", "Look for a merge conflict in it.") from None
    return {f"{entry.tag}.sql": str(entry.when) for entry in journal.entries}
