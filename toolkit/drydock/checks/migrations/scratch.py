"""A folder's files on a database of their own, on a throwaway server."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from psycopg import sql

from drydock.checks.migrations.schema import Objects, read_schema
from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.db.server import Server
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.applying.session import Limits, MigrationSession, StatementError
from drydock.migrate.observer import Observer
from drydock.migrate.reading.folder import Migration, read_source
from drydock.migrate.reading.lexer import Statement, split
from drydock.migrate.reading.placeholders import Values

# There is no traffic to let through.
_LIMITS = Limits(lock_timeout=60)
_NO_SUCH_ROLE = re.compile(r': role "(.+)" does not exist$', re.MULTILINE)


@dataclass(frozen=True)
class Build:
    """The files, and what they expect to find."""

    folder: Path
    values: Values = field(default_factory=Values)
    role: str | None = None
    setup: Sequence[Statement] = ()
    observer: Observer = field(default_factory=Observer)


def read_setup(path: Path | None) -> list[Statement]:
    pieces = split(path.name, read_source(path, path.name).text) if path else []
    return [piece for piece in pieces if isinstance(piece, Statement)]


class Scratch:
    """Nothing here can reach a configured database: the server's own connection string is the only one in use."""

    def __init__(self, server: Server, build: Build, database: str, schemas: Sequence[str] = ()) -> None:
        """`schemas` are created, empty."""
        self._build = build
        self.dsn = server.dsn() if database == "postgres" else server.create_database(database)
        with MigrationSession(self.dsn, _LIMITS, build.observer) as session:
            try:
                for statement in build.setup:
                    self._creating_roles(partial(session.execute, statement, quiet=True))
            except StatementError as error:
                raise InvalidInputError(f"The setup SQL failed. {error.message}", error.remedy) from None
        with connect(self.dsn) as conn:
            if build.role and not conn.execute("select from pg_roles where rolname = %s", [build.role]).rowcount:
                self.run("create role {} superuser", build.role)
        for schema in schemas:
            self.run("create schema if not exists {} authorization {}", schema, build.role or "postgres")

    def migrator(self, schema: str | None) -> Migrator:
        build = self._build
        return Migrator(build.folder, self.dsn, limits=_LIMITS, schema=schema, role=build.role, values=build.values)

    def apply(self, migrator: Migrator, migrations: list[Migration]) -> None:
        self._creating_roles(lambda: migrator.apply(migrations))

    def objects(self, only: Sequence[str] = ()) -> Objects:
        with connect(self.dsn, deadline=None) as conn:
            return read_schema(conn, only)

    def run(self, statement: str, *names: str) -> None:
        with connect(self.dsn) as conn:
            conn.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))

    def _creating_roles(self, work: Callable[[], object]) -> None:
        """Roles belong to a server and not to a folder, so one that a file expects is created."""
        while True:
            try:
                work()
                return
            except StatementError as error:
                lacking = error.sqlstate in ("42704", "22023") and _NO_SUCH_ROLE.search(error.message)
                if not lacking or error.statement.matches("drop (role|user)"):
                    raise
                self.run("create role {}", lacking[1])
                self._build.observer.note(f"{error.statement.place} expects the role {lacking[1]}, so it was created")
