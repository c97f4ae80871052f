"""The history tables of other migration tools."""

import contextlib
import re
import shlex
from dataclasses import dataclass

from psycopg import sql

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.migrate.ledger.entries import Ledger
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.layouts import HistoryTable, find
from drydock.migrate.reading.tools import LAYOUTS
from drydock.migrate.reading.versions import Version, format_version, parse_version
from drydock.wording import listing

# Those that need the most columns first, since several tools' tables have one name.
_TABLES = sorted(
    ((tool, table) for layout in LAYOUTS for tool, table in layout.histories.items()),
    key=lambda each: -len(each[1].columns.split()),
)
_CANDIDATES = """
    select n.nspname, c.relname, array_agg(a.attname::text),
        has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'),
        coalesce(%(table)s::text, %(schema)s::text) is null
            and not (pg_table_is_visible(c.oid) or n.nspname || '.' || c.relname = any(%(elsewhere)s))
    from pg_class c join pg_namespace n on n.oid = c.relnamespace join pg_attribute a on a.attrelid = c.oid
    where c.relkind = 'r' and a.attnum > 0 and case
        when %(table)s::text is not null then c.oid = to_regclass(%(table)s)
        when c.relname !~* 'migrat|version|revision|history|changelog' then false
        when n.nspname in ('drydock', 'drydock_ops') then false
        else n.nspname = coalesce(%(schema)s::text, n.nspname)
    end
    group by 1, 2, 4, 5 order by 5, 1, 2
"""
_COMMON_COLUMNS = {"id", "name", "version", "hash", "dirty", "created_at", "applied_at", "run_on"}
_NAMED_LIKE_A_HISTORY = "migrat|schema|changelog"
_ANY_ROWS = "select to_jsonb(t) from {} t limit 20000"
_UNRELATED = "If that history is of other files, or they were reverted since, add --ignore-history."


@dataclass(frozen=True)
class ToolHistory:
    tool: str
    """Empty if the table is of no known tool. What its other columns mean is then unknown, so it is not adopted."""
    table: str
    by_number: bool
    distant_schema: str | None
    """Its schema, if that is off the search path."""
    applied: list[Migration]
    failed: list[Migration]
    unknown: dict[str, str]
    """What it lists that is not in the folder, and whether that was applied or failed."""

    def __str__(self) -> str:
        return f"{self.tool}'s table {self.table}" if self.tool else f"The table {self.table}"


def read_histories(
    conn: Connection,
    migrations: list[Migration],
    table: str | None = None,
    schema: str | None = None,
    off_the_path: bool = False,
) -> list[ToolHistory]:
    """Those that have rows: in `table`, or else in `schema`, or else wherever the tools would keep them."""
    histories = []
    asked = {"table": table, "schema": schema, "elsewhere": [each.name for _, each in _TABLES]}
    for its_schema, name, columns, is_readable, is_distant in conn.execute(_CANDIDATES, asked).fetchall():
        if is_distant and not (off_the_path and is_readable):
            continue
        identifier, where = sql.Identifier(its_schema, name), its_schema if is_distant else None
        fitting = [
            (tool, kind)
            for tool, kind in _TABLES
            if set(kind.columns.split()) <= set(columns) and (table or _may_be_called(kind, name))
        ]
        if fitting:
            tool, kind = max(fitting, key=lambda each: (len(each[1].columns.split()), each[1].name == name))
            if not is_readable:
                raise InvalidInputError(
                    f"{its_schema}.{name} looks like {tool}'s history, and this role may not read it.",
                    f"Connect as its owner, or grant SELECT on it. {_UNRELATED}",
                )
            if rows := conn.execute(sql.SQL(kind.query).format(identifier)).fetchall():
                lists = _replay(kind, rows, migrations)
                histories.append(ToolHistory(tool, f"{its_schema}.{name}", kind.by_number, where, *lists))
                continue
        # Django's lists a 0001_initial for every app.
        if is_readable and find(_NAMED_LIKE_A_HISTORY, name) and name != "django_migrations":
            records = [row for (row,) in conn.execute(sql.SQL(_ANY_ROWS).format(identifier))]
            named = _named_in(records, migrations)
            listed = named or ([] if is_distant or fitting else _numbered_in(records, migrations))
            histories.append(ToolHistory("", f"{its_schema}.{name}", not named, where, listed, [], {}))
    return [history for history in histories if history.applied or history.failed or history.unknown]


def refuse_foreign_history(
    ledger: Ledger, migrations: list[Migration], pending: list[Migration], schema: str | None = None
) -> None:
    """Running files again that another tool has run would repeat their data changes."""
    about_to_run = {each.file for each in pending if each.version} - ledger.reverted()
    if not about_to_run:
        return
    states = {entry.state for entry in ledger.entries().values()}
    # Other schemas may be other services', so they are asked only before a folder's first file.
    for history in read_histories(ledger.conn, migrations, schema=schema, off_the_path=not states):
        listed = [each for each in history.applied + history.failed if each.version]
        # Every folder has a version 1, so numbers alone do not show whose history it is.
        if history.by_number and "baselined" not in states and (states or ledger.adopted_elsewhere(listed)):
            continue
        if history.distant_schema and history.by_number and len(history.unknown) > len(listed):
            continue
        if repeated := [each.file for each in listed if each.file in about_to_run]:
            raise InvalidInputError(
                f"{history} says that these files have run: {listing(repeated)}.",
                f"{_how_to_adopt(history)}\n{_UNRELATED}",
            )


def _may_be_called(kind: HistoryTable, name: str) -> bool:
    """The less its columns say, the more its name must: password_history too has an id, a hash and a created_at."""
    columns = set(kind.columns.split())
    if len(columns) == 1:
        return name == kind.name
    return not columns <= _COMMON_COLUMNS or bool(find("migrat|schema|db_?version", name))


def _named_in(rows: list[dict[str, object]], migrations: list[Migration]) -> list[Migration]:
    """In any column, also after a path or a namespace, or as an id and a name."""
    names = set()
    for row in rows:
        for value in (*row.values(), f"{row.get('id')}_{row.get('name')}"):
            parts = re.split(r"[./\\]", value) if isinstance(value, str) and len(value) < 500 else []
            names |= {_plain(".".join(parts[n:])) for n in range(len(parts))}
    return [each for each in migrations if any(not n.isdigit() and _plain(n) in names for n in each.aliases)]


def _numbered_in(rows: list[dict[str, object]], migrations: list[Migration]) -> list[Migration]:
    versions = set()
    for row in rows:
        with contextlib.suppress(InvalidInputError):
            versions.add(parse_version(str(row.get("version"))))
    return [each for each in migrations if each.version in versions]


def _how_to_adopt(history: ToolHistory) -> str:
    if not history.tool:
        return "See in it how far the database has come, and say so: drydock migrate baseline DIR --to VERSION"
    if not history.distant_schema:
        return "Adopt it first: drydock migrate baseline DIR"
    return (
        f"If they ran in that schema, add --schema {shlex.quote(history.distant_schema)} to every command. Otherwise"
        f" adopt it first: drydock migrate baseline DIR --history-table {shlex.quote(history.table)}"
    )


def _replay(
    kind: HistoryTable, rows: list[tuple[str, ...]], migrations: list[Migration]
) -> tuple[list[Migration], list[Migration], dict[str, str]]:
    by_name = {_plain(alias): [each] for each in migrations for alias in each.aliases}
    by_name |= {alias: [each] for each in migrations for alias in each.aliases}
    by_version: dict[Version, list[Migration]] = {}
    for each in migrations:
        by_version.setdefault(each.version, []).append(each)
    newest = max(by_version, default=())
    last: dict[str, str] = {}
    unknown: dict[str, str] = {}
    for *given, event in rows:
        names = [re.sub(r".*[/\\]", "", name) for name in given if name]
        version: Version = ()
        with contextlib.suppress(InvalidInputError, IndexError):
            version = parse_version(names[0]) if kind.by_number else ()
        if event == "all up to" and version:
            last |= {each.file: "applied" for each in migrations if () < each.version <= version}
            unknown |= {format_version(version): "applied"} if version > newest else {}
        elif (
            found := by_version.get(version)
            if version
            else next(filter(None, map(by_name.get, [*names, *map(_plain, names)])), None)
        ):
            last |= {each.file: event for each in found}
        elif version or (names and not kind.by_number):
            unknown[format_version(version) or names[0]] = event
    applied, failed = ([each for each in migrations if last.get(each.file) == what] for what in ("applied", "failed"))
    return applied, failed, {name: event for name, event in unknown.items() if event != "undone"}


def _plain(name: str) -> str:
    """1-Init and 0001_init are one file, renamed."""
    return re.sub(r"^0+(?=[0-9])", "", name.lower()).replace("-", "_")
