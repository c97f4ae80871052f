"""What can be said about a layout. Those of the tools are in tools.py."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache


class Role(Enum):
    DOWN = auto()
    UP = auto()
    BASELINE = auto()
    """Builds an empty database up to its version, in place of the files up to there."""
    REPEATABLE = auto()
    """Runs after the versioned files, whenever it has changed."""
    AFTER_CHANGES = auto()
    AFTER_EVERY_RUN = auto()
    UNSUPPORTED = auto()
    """The tool runs it, and Drydock cannot."""
    IGNORED = auto()
    """The tool does not run it either."""


@dataclass(frozen=True)
class Markers:
    """The lines that split a file into its up and down halves."""

    up: str | None
    down: str
    blank: str
    """What a new file holds."""
    skips_what_is_above: bool = False
    """The tool passes over statements above the up marker."""
    plain_comments: bool = False
    """People write these without the tool too, so they count only in a pair, and never inside a string."""


@dataclass(frozen=True)
class Refusal:
    """A line that asks for something which Drydock does not do."""

    line: str
    way_out: str


@dataclass(frozen=True)
class PlaceholderSyntax:
    pattern: str
    """Its first group that matches is the name. A match with none is a template, which only the tool can expand."""
    switch: str | None = None
    """A line that turns placeholders on or off, as its group says. They start off."""
    verbatim: str = ""
    """How the tool is told that the text is no placeholder."""
    escapes: Mapping[str, str] = field(default_factory=dict)
    """Matches that stand for other text."""


@dataclass(frozen=True)
class HistoryTable:
    name: str
    """With its schema, if that is not on the search path."""
    columns: str
    query: str
    """Oldest first: one or more names for a file, then `applied`, `undone`, `failed` or `all up to`."""
    by_number: bool = True
    """Whether those names are versions."""


@dataclass(frozen=True)
class Layout:
    tool: str
    names: Mapping[Role, str]
    """The first that matches counts. The groups `version` and `title` pair an up file with its down file."""
    new: tuple[str, ...] = ("{number}_{slug}.sql",)
    down_file: str = "0001_name.down.sql"
    """An example, for messages."""
    sign_file: str | None = None
    sign_line: str | None = None
    """A layout with signs or markers is considered only where one of them is found."""
    markers: Markers | None = None
    no_transaction: str | None = None
    settings: str | None = None
    """A file beside the migration, whose lines count as the migration's own."""
    refusals: tuple[Refusal, ...] = ()
    placeholders: PlaceholderSyntax | None = None
    depends: str | None = None
    """A line that names the files which must come first."""
    separator: str | None = None
    """What it matches counts as a semicolon."""
    delimiter: str | None = None
    """Up to the next such line, what its group matches counts as a semicolon, alone on a line or after one."""
    header: str | None = None
    """In a file with this line, the tool passes over statements above the first `delimiter` line."""
    journal: str | None = None
    sorts_as_text: bool = False
    shares_versions: bool = False
    """Files may have the same number, and then go by name."""
    histories: Mapping[str, HistoryTable] = field(default_factory=dict)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.MULTILINE)


def find(pattern: str | None, text: str) -> re.Match[str] | None:
    return _compiled(pattern).search(text) if pattern else None


def find_all(pattern: str | None, text: str) -> list[re.Match[str]]:
    return list(_compiled(pattern).finditer(text)) if pattern else []


def line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
