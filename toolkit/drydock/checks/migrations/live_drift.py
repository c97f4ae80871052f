"""How a live database differs from what its applied files build. The live one is only read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from psycopg import sql

from drydock.checks.migrations.respelling import is_only_respelled
from drydock.checks.migrations.schema import Difference, Objects, compare, lineage, read_schema
from drydock.checks.migrations.scratch import Build, Scratch
from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.db.redaction import MASK
from drydock.db.server import throwaway_server
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.errors import MigrationError
from drydock.migrate.ledger.plan import MigrationPlan
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.layouts import Role, find
from drydock.migrate.reading.tools import LAYOUTS
from drydock.wording import listing

# These depend on who runs the files and on which server, so two honest builds differ in them.
_OF_THE_SERVER = ("privileges *", "version of extension *")
_UNKNOWN = "So the folder does not say what the database should hold."
_HISTORIES = [history.name for layout in LAYOUTS for history in layout.histories.values()]
_OF_OTHER_TOOLS = (
    *(f"table {name}" if "." in name else f"table *.{name}" for name in _HISTORIES),
    *(f"schema {name.partition('.')[0]}" for name in _HISTORIES if "." in name),
    *(f"table *.{name}" for name in ("_yoyo_log", "_yoyo_version", "yoyo_lock", "databasechangeloglock")),
    "table *.atlas_schema_revisions",
)


@dataclass(frozen=True)
class Report:
    schema: str | None
    applied: int
    pending: int
    differences: list[Difference]


def drift_from_files(
    migrators: Sequence[Migrator], build: Build, ignore: Sequence[str] = (), image: str | None = None
) -> list[Report]:
    """One report for each migrator: they share a database, and each has its own schema or none."""
    tenants = [migrator.schema for migrator in migrators if migrator.schema]
    with connect(migrators[0].dsn, purpose="migrate drift", deadline=300) as conn:
        [(database, path)] = conn.execute("select current_database(), current_schemas(false)::text[]")
        live, live_major = read_schema(conn, tenants), conn.info.server_version // 10_000
    histories = []
    for migrator in migrators:
        try:
            histories.append(_history(migrator))
        except InvalidInputError as error:
            error.remedy = migrator.typed_out(error.remedy)
            raise
    with throwaway_server(image) as server:
        scratch = Scratch(server, build, database, tenants)
        _copy_search_path(scratch, database, [each for each in path if each not in tenants], histories[0][0])
        for migrator, (applied, _) in zip(migrators, histories, strict=True):
            for script in (each.up.script for each in applied):
                # They were about rows and workers, and held when the file ran.
                script.requires, script.verifies, script.contracts = [], [], []
            try:
                scratch.apply(scratch.migrator(migrator.schema), applied)
            except MigrationError as error:
                raise InvalidInputError(
                    f"The applied files do not build on an empty database. {error.message}",
                    "The live database was only read. Put what the files expect to find in a file for --setup."
                    f" For an extension, give an --image of PostgreSQL {live_major} that has it.",
                ) from None
        built = scratch.objects(tenants)
        with connect(scratch.dsn) as conn:
            differences = [
                _without_old_secret(each)
                for each in compare(built, _without_histories(live, built), [*_OF_THE_SERVER, *ignore])
                if each.change != "changed" or not is_only_respelled(conn, each)
            ]
    return [
        Report(migrator.schema, len(applied), pending, _within(migrator.schema, differences, built | live))
        for migrator, (applied, pending) in zip(migrators, histories, strict=True)
    ]


def _history(migrator: Migrator) -> tuple[list[Migration], int]:
    """The files that have run, in the order in which they did, and how many have not."""
    with connect(migrator.dsn, purpose="migrate drift") as conn:
        plan = migrator.plan(conn)
        _refuse_unknown_state(plan)
    versioned = [plan.migrations[version] for version in plan.entries if version in plan.migrations]
    repeatable = [each for each in plan.unversioned if each.role is Role.REPEATABLE]
    if stale := [each.file for each in repeatable if each.name in plan.repeated and plan.is_due(each)]:
        raise InvalidInputError(
            f"Changed since it was applied: {listing(stale)}. {_UNKNOWN}",
            "Use the folder and the placeholders as they were deployed, or first: drydock migrate up DIR",
        )
    pending = sum(each.state in ("pending", "late") for each in plan.statuses())
    repeated = [each for each in repeatable if each.name in plan.repeated]
    callbacks = [each for each in plan.unversioned if each.role is not Role.REPEATABLE and not pending]
    if not versioned and not repeated:
        raise InvalidInputError(
            f"The ledger has none of these files{f' for {migrator.schema}' if migrator.schema else ''}.",
            "Check --dsn, --series and --schema. If another tool applied them: drydock migrate baseline DIR",
        )
    return [*versioned, *repeated, *callbacks], pending


def _refuse_unknown_state(plan: MigrationPlan) -> None:
    plan.refuse_edits()
    for states, trouble, remedy in (
        (("missing", "ahead"), "Applied but not in the folder", "Use the folder as it was deployed."),
        (("applying", "reverting"), "Stopped partway", "Finish that first. See: drydock migrate status DIR"),
    ):
        if files := [each.file for each in plan.statuses() if each.state in states]:
            raise InvalidInputError(f"{trouble}: {listing(files)}. {_UNKNOWN}", remedy)


def _copy_search_path(scratch: Scratch, database: str, path: list[str], files: list[Migration]) -> None:
    """Names without a schema must land where they did. A path or a schema that the files make is left to them."""
    text = "\n".join(each.up.text for each in files)
    if not path or find(r"alter\s+(database|role|user)\s[^;]*search_path", text):
        return
    for schema in path:
        if not find(rf"""create\s+schema\s+"?{re.escape(schema)}\b""", text):
            scratch.run("create schema if not exists {}", schema)
    scratch.run(f"alter database {{}} set search_path = {', '.join(['{}'] * len(path))}", database, *path)


def _without_old_secret(difference: Difference) -> Difference:
    """Where the files put a secret, the database may hold an earlier one, which nothing here would recognise."""
    if difference.found and difference.found.count(MASK) < (difference.expected or "").count(MASK):
        return replace(difference, found="(not shown, since it may hold another secret)")
    return difference


def _without_histories(live: Objects, built: Objects) -> Objects:
    """Another tool's table stays behind after `baseline`."""
    return {
        name: definition
        for name, definition in live.items()
        if not any(
            each not in built and any(fnmatchcase(each, rule) for rule in _OF_OTHER_TOOLS)
            for each in (name, *lineage(name, live))
        )
    }


def _within(schema: str | None, differences: list[Difference], objects: Objects) -> list[Difference]:
    if schema is None:
        return differences
    names = {f"schema {schema}", f"schema {sql.Identifier(schema).as_string()}"}
    return [each for each in differences if not names.isdisjoint(lineage(each.object, objects))]
