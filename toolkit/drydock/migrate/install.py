"""Installs and upgrades Drydock's own schemas, and exports the same SQL for other tools."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from psycopg import sql

from drydock.bundled import SQL
from drydock.db import settings
from drydock.db.connect import Connection
from drydock.db.errors import IncompatibleSchemaError, InvalidInputError
from drydock.db.schema import OPS, QUEUE, Schema
from drydock.migrate.applying.atomic import run_script
from drydock.migrate.applying.session import Limits, MigrationSession, StatementError
from drydock.migrate.errors import ContractError
from drydock.migrate.ledger.entries import Ledger
from drydock.migrate.observer import Observer
from drydock.migrate.reading.folder import Migration, Source, read_folder, read_source
from drydock.migrate.reading.script import ParsedFile
from drydock.wording import count, listing

_OLDEST_SERVER = 14
_OUR_SETTINGS = settings.for_this_transaction([*settings.MEANING, "statement_timeout", *settings.DURABLE])
_TAKE_BACK = "select * from drydock_ops.take_back_default_privileges()"
_ADVICE = {
    "42501": "Nothing was changed. Connect as a role with CREATE on the database or, to upgrade, as the owner.",
    "42P06": "Nothing was changed. That schema is not Drydock's, or has lost its schema_version table: rename it.",
    "25006": "Nothing was changed. Connect to the primary, with a role that may write.",
}
# An upgrade that took its locks as it went would deadlock with a busy fleet at every attempt: a claim takes a view and
# waits for an altered table, and then the upgrade needs the view. So it takes them all at once, in the order that
# workers do. They take `settings` first, and wait there with nothing in hand.
_LOCK_SCHEMA = """
do $$ begin
    execute (
        select 'lock table ' || string_agg(oid::regclass::text, ', ' order by relname <> 'settings', relkind desc, oid)
        from pg_catalog.pg_class where relnamespace = {name}::regnamespace and relkind in ('r', 'v'));
end $$;
"""


@dataclass(frozen=True)
class Change:
    """What installing does to one schema. `before` is 0 where there is none yet."""

    schema: str
    before: int
    after: int
    outcome: str
    """installed, upgraded, repaired, current, or newer (than this Drydock, and left alone)."""

    @property
    def writes(self) -> bool:
        return self.outcome not in ("current", "newer")


def install(
    dsn: str | None = None,
    schemas: Sequence[Schema] = (OPS, QUEUE),
    *,
    repair: bool = False,
    limits: Limits | None = None,
    observer: Observer | None = None,
) -> list[Change]:
    """All in one transaction. With `repair`, function files are applied again even where the version stays."""
    schemas = with_ledger(schemas)
    with MigrationSession(dsn, limits or Limits(), observer or Observer()) as session:

        def attempt() -> list[Change]:
            taken_back = []
            with session.exclusive_transaction():
                changes = plan_install(session.conn, schemas, repair)
                for schema, change in zip(schemas, changes, strict=True):
                    if change.writes:
                        _apply(session, schema, change.before)
                if any(change.writes for change in changes):
                    session.conn.execute(_OUR_SETTINGS.encode())
                    taken_back = session.execute(Source("privileges", _TAKE_BACK).script.statements[0]).fetchall()
            for row in taken_back:
                _tell_what_was_taken(*row)
            return changes

        planned = plan_install(session.conn, schemas, repair)
        try:
            return session.retrying(attempt) if any(change.writes for change in planned) else planned
        except StatementError as error:
            error.remedy = _ADVICE.get(
                error.sqlstate or "", "The installation is one transaction: all of it or nothing."
            )
            if error.sqlstate == "42501" and (new := [change.schema for change in planned if not change.before]):
                role = session.value("select pg_catalog.quote_ident(current_user)")
                statements = " ".join(f"create schema {name} authorization {role};" for name in new)
                error.remedy += f" Or have an administrator run: {statements}"
            raise


def apply_sql(
    dsn: str | None, name: str, text: str, limits: Limits | None = None, observer: Observer | None = None
) -> None:
    """One transaction, which takes its locks as a migration does: briefly, and again until it has them."""
    script = Source(name, text).script
    with MigrationSession(dsn, limits or Limits(), observer or Observer()) as session:

        def attempt() -> None:
            with session.exclusive_transaction():
                session.conn.execute(_OUR_SETTINGS.encode())
                run_script(session, script, quiet=True)

        try:
            session.retrying(attempt)
        except StatementError as error:
            rights = " Connect as the owner of the queue's tables, with CREATE on the database."
            error.remedy = f"Nothing of {name} was changed." + rights * (error.sqlstate == "42501")
            raise


def _tell_what_was_taken(role: str, objects: str, keeps: str | None) -> None:
    """Logged, so that a program or a migration that installs the schemas says it too."""
    logging.getLogger("drydock").warning(
        "Took back what default privileges gave %s on %s. %s To give access, run: drydock grant KIND ROLE",
        *(role, objects, f"It keeps {keeps} access." if keeps else "It has no grant."),
    )


def with_ledger(schemas: Sequence[Schema]) -> list[Schema]:
    """The ledger's schema comes first, since the others are recorded in it."""
    return list({schema.name: schema for schema in (OPS, *schemas)}.values())


def plan_install(conn: Connection, schemas: Sequence[Schema], repair: bool = False) -> list[Change]:
    """Reads only. Refuses a schema that is too new to work with."""
    if (major := conn.info.server_version // 10_000) < _OLDEST_SERVER:
        raise IncompatibleSchemaError(
            f"This server is PostgreSQL {major}.", f"Drydock needs {_OLDEST_SERVER} or later."
        )
    changes = []
    for schema in schemas:
        installed = schema.installed(conn)
        before = installed.version if installed else 0
        if before > schema.version:
            schema.check(installed)
            outcome = "newer"
        elif before == schema.version:
            outcome = "repaired" if repair else "current"
        else:
            outcome = "upgraded" if before else "installed"
        changes.append(Change(schema.name, before, max(before, schema.version), outcome))
    return changes


def export_sql(schemas: Sequence[Schema] = (OPS, QUEUE), since: dict[str, int] | None = None) -> str:
    """One transaction that does what `install` would, on a database whose schemas are at the versions `since`."""
    schemas, since = with_ledger(schemas), since or {}
    for name in since.keys() - {schema.name for schema in schemas}:
        raise InvalidInputError(f"{name} is not among the schemas: {', '.join(each.name for each in schemas)}.")
    parts = []
    for schema in schemas:
        before = since.get(schema.name, 0)
        if before > schema.version:
            raise InvalidInputError(f"This Drydock has {schema.name} only up to version {schema.version}.")
        if before < schema.version:
            parts += [f"-- {source.file}\n{source.text.strip()}\n" for source in _sources(schema, before)]
    reaches = ",".join(f"{schema.name}={schema.version}" for schema in schemas)
    heading = f"-- Drydock's schemas. Export the next upgrade with: drydock install --sql --since {reaches}\n"
    opening = f"begin;\nset local lock_timeout = '2s';\n{_OUR_SETTINGS};\n"
    return "\n".join([heading, opening, *parts, *([f"{_TAKE_BACK};\n"] if parts else []), "commit;\n"])


def _apply(session: MigrationSession, schema: Schema, before: int) -> None:
    began = time.monotonic()
    session.observer.started(schema.name)
    sources = _sources(schema, before)
    # Reading SQL takes time, which must not be spent while table locks are held.
    scripts = [source.script for source in sources]
    if not before:
        scripts = _using_a_prepared_schema(session.conn, schema, scripts)
    for script in scripts:
        session.conn.execute(_OUR_SETTINGS.encode())
        run_script(session, script, quiet=True)
    if schema.name == QUEUE.name and before:
        _refuse_to_strand_workers(session.conn, schema, before)
    for migration in _pending(schema, before):
        Ledger(session.conn, schema.name).record(migration)
    session.observer.finished(schema.name, time.monotonic() - began)


def _using_a_prepared_schema(conn: Connection, schema: Schema, scripts: list[ParsedFile]) -> list[ParsedFile]:
    """An administrator may have made it, empty, for a role that cannot make schemas."""
    query = (
        "select from pg_catalog.pg_namespace n where nspname = %s and not exists (select from pg_catalog.pg_depend"
        " where refclassid = n.tableoid and refobjid = n.oid and deptype = 'n')"
    )
    if conn.execute(query, [schema.name]).fetchone() is None:
        return scripts
    owners_work = f"(create|comment on) schema {schema.name}"
    return [replace(each, steps=[s for s in each.steps if not s.first.matches(owners_work)]) for each in scripts]


def _refuse_to_strand_workers(conn: Connection, schema: Schema, before: int) -> None:
    """Workers that ran on the schema as it was cannot be of a later release than that."""
    installed = schema.installed(conn)
    if installed and installed.oldest_client > before:
        rows = conn.execute("select function_name, count(*) from drydock.workers where present group by 1 order by 1")
        if workers := [f"{count(number, 'worker')} of {function}" for function, number in rows]:
            raise ContractError(
                f"Version {installed.version} of the {schema.name} schema would break {listing(workers)}.",
                "Nothing was changed. Stop them first, or upgrade by way of a release in between.",
            )


def _pending(schema: Schema, before: int) -> list[Migration]:
    migrations = read_folder(SQL / schema.folder / "migrations")
    return [each for each in migrations if (before,) < each.version <= (schema.version,)]


def _sources(schema: Schema, before: int) -> list[Source]:
    name = sql.quote(schema.name)
    functions = sorted((SQL / schema.folder / "functions").glob("*.sql"))
    opening = _expect_version(schema, before) + f"select drydock_ops.begin_upgrade({name});" if before else ""
    if 0 < before < schema.version:
        opening += _LOCK_SCHEMA.format(name=name)
    if before == schema.version and schema.name == OPS.name:
        # A repair has to work when the damage is to the very functions that it calls.
        opening = (SQL / schema.folder / "functions" / "ledger.sql").read_text() + opening
    closing = _expect_version(schema, schema.version) + f"select drydock_ops.finish_install({name});"
    return [
        *([Source(f"{schema.name}: before", opening)] if opening else []),
        *(migration.up for migration in _pending(schema, before)),
        *(read_source(path, f"functions/{path.name}") for path in functions),
        Source(f"{schema.name}: after", closing),
    ]


def _expect_version(schema: Schema, version: int) -> str:
    """An export meets databases that it was not made for, and must then write nothing."""
    return (
        "do $$ begin\n"
        f"    if (select version from {schema.name}.schema_version) <> {version} then\n"
        f"        raise exception 'The {schema.name} schema is not at version {version}, as this SQL expects';\n"
        "    end if;\n"
        "end $$;\n"
    )
