"""Syntax trees, for the few statements whose parts the runner has to know."""

from typing import Any

from psycopg import sql

from drydock.migrate.lexer import Statement


def parsed(statement: Statement) -> Any:
    """The statement's syntax tree, or None if the parser does not know its syntax: the server may be newer."""
    import postgast

    try:
        node = postgast.parse(statement.sql).stmts[0].stmt
    except postgast.PgQueryError:
        return None
    return getattr(node, str(node.WhichOneof("node")))


def quoted(*names: str) -> str:
    return sql.Identifier(*filter(None, names)).as_string()


def relation_name(relation: Any) -> str:
    return quoted(relation.schemaname, relation.relname)
