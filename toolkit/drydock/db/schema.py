"""Drydock's two schemas, and the guard that refuses a version which this code does not support."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import psycopg
from psycopg import sql
from psycopg.rows import tuple_row

from drydock.db.errors import IncompatibleSchemaError


class Installed(NamedTuple):
    """The one row of a schema's `schema_version` table, which its migrations keep."""

    version: int
    oldest_client: int
    """The lowest `Schema.version` that still works on it. Additive migrations leave this alone."""


@dataclass(frozen=True)
class Schema:
    name: str
    folder: str
    """Its sources, below `sql/`."""
    version: int
    """The number of its last migration."""

    def installed(self, conn: psycopg.Connection[Any]) -> Installed | None:
        """Never raises for a missing schema, so a caller's transaction survives."""
        with conn.cursor(row_factory=tuple_row) as cursor:
            if not cursor.execute(_HAS_VERSION_TABLE, [self.name]).fetchone():
                return None
            table = sql.Identifier(self.name, "schema_version")
            row = cursor.execute(sql.SQL("select version, oldest_client from {}").format(table)).fetchone()
        return Installed(*row) if row else None

    def require(self, conn: psycopg.Connection[Any], install_command: str = "drydock install") -> None:
        self.check(self.installed(conn), install_command)

    def check(self, installed: Installed | None, install_command: str = "drydock install") -> None:
        if installed is None:
            raise IncompatibleSchemaError(
                f"The {self.name} schema is not installed in this database.", f"Run: {install_command}"
            )
        found = f"The {self.name} schema is at version {installed.version}"
        if installed.version < self.version:
            raise IncompatibleSchemaError(f"{found}; this Drydock needs {self.version}.", f"Run: {install_command}")
        if installed.oldest_client > self.version:
            raise IncompatibleSchemaError(
                f"{found}, which is too new for this Drydock (built for {self.version}).",
                "Upgrade the pg-drydock package here.",
            )


_HAS_VERSION_TABLE = "select 1 from pg_catalog.pg_tables where schemaname = %s and tablename = 'schema_version'"

QUEUE = Schema("drydock", "queue", version=2)
OPS = Schema("drydock_ops", "ops", version=3)
