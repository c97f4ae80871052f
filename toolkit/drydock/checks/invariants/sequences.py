"""Finds sequences that would hand out a number again. Logical replication copies rows, and leaves sequences behind."""

from collections.abc import Iterator
from itertools import groupby

from psycopg import sql

from drydock.checks.invariants.model import Violation
from drydock.engine.journal.session import Session

_IDENTITIES = """
    select nspname || '.' || sequence.relname, nspname || '.' || owner.relname, attname
    from pg_catalog.pg_class as sequence join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
        join pg_catalog.pg_depend on classid = 'pg_catalog.pg_class'::regclass and objid = sequence.oid
        join pg_catalog.pg_class as owner on owner.oid = refobjid
        join pg_catalog.pg_attribute on (attrelid, attnum) = (refobjid, refobjsubid)
    where sequence.relkind = 'S' and nspname = any(%s) and deptype in ('a', 'i')
"""


def sequences_left_behind(session: Session) -> Iterator[Violation]:
    identities = session.conn.execute(_IDENTITIES, [[schema.name for schema in session.target.schemas]]).fetchall()
    uses = sorted([*identities, *session.target.shared_sequences])
    for name, columns in groupby(uses, key=lambda use: use[0]):
        maxima = (
            sql.SQL("(select max({}) from {})").format(sql.Identifier(column), sql.Identifier(*table.split(".")))
            for _, table, column in columns
        )
        query = sql.SQL("select last_value + is_called::integer, greatest({}) from {}").format(
            sql.SQL(", ").join(maxima), sql.Identifier(*name.split("."))
        )
        upcoming, highest = session.conn.execute(query).fetchall()[0]
        if highest is not None and upcoming <= highest:
            yield Violation(
                f"The sequence {name} gives {upcoming} next, but {highest} is in use, so numbers will repeat.",
                f"As the schema's owner, run: select setval('{name}', greatest({highest}, nextval('{name}')));",
            )
