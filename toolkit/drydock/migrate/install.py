"""Installs Drydock's own schemas."""

from collections.abc import Sequence

from drydock.bundled import SQL
from drydock.db.connect import connect
from drydock.db.schema import OPS, QUEUE, Schema


def install(dsn: str | None = None, schemas: Sequence[Schema] = (OPS, QUEUE)) -> None:
    with connect(dsn, purpose="install") as conn, conn.transaction():
        conn.execute("select pg_advisory_xact_lock(hashtext('drydock install'))")
        for schema in schemas:
            if schema.installed(conn) is None:
                for part in ("migrations", "functions"):
                    for path in sorted((SQL / schema.folder / part).glob("*.sql")):
                        conn.execute(path.read_bytes())
