"""What a statement about an index left in the catalog."""

from typing import NamedTuple

from drydock.migrate.applying.session import MigrationSession
from drydock.migrate.errors import MigrationError
from drydock.migrate.reading.lexer import Statement
from drydock.migrate.reading.syntax import parsed, relation_name


class Index(NamedTuple):
    qualified: str
    name: str
    is_valid: bool


def indexes(session: MigrationSession, table: str | None = None) -> list[Index]:
    """Those of one table, or else the invalid ones of all. A partitioned index is invalid until its parts are there."""
    rows = session.conn.execute(
        """
        select format('%%s.%%I', c.relnamespace::regnamespace, c.relname), c.relname, i.indisvalid or c.relkind = 'I'
        from pg_catalog.pg_index i join pg_catalog.pg_class c on c.oid = i.indexrelid
        where i.indrelid = pg_catalog.to_regclass(%(table)s) or %(table)s::text is null and not i.indisvalid
        """,
        {"table": table},
    )
    return [Index(*row) for row in rows]


def require_valid_index(session: MigrationSession, statement: Statement) -> None:
    """IF NOT EXISTS is content with the remains of a failed build, which no query can use."""
    tree = parsed(statement)
    for index in indexes(session, relation_name(tree.relation)) if tree else []:
        if index.name == tree.idxname and not index.is_valid:
            raise MigrationError(
                f"{statement.place}: the index {index.qualified} exists but is invalid, left by a build that failed.",
                f"Remove it first: drop index concurrently {index.qualified};",
            )
