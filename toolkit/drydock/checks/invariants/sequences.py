"""Finds sequences that would hand out a number again. Logical replication copies rows, and leaves sequences behind."""

from collections.abc import Iterator

from psycopg import sql

from drydock.checks.invariants.model import Violation
from drydock.engine.journal.session import Session

# An identity column's sequence is found in the catalog. Those that several columns draw on are listed.
_USES = """
    with shared (sequence, column_name, tables) as (values
        ('job_id_seq', 'id', '{live_job, finished_job}'::name[]),
        ('job_id_seq', 'group_position', '{live_job}'),
        ('revision_seq', 'revision', '{worker_functions, function_versions, queues, limits, schedules}')
    )
    select nspname, sequence.relname, array_agg(array[used.table_name, used.column_name]::text[])
    from pg_catalog.pg_class as sequence join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace, lateral (
        select owner.relname, attname
        from pg_catalog.pg_depend join pg_catalog.pg_class as owner on owner.oid = refobjid
            join pg_catalog.pg_attribute on (attrelid, attnum) = (refobjid, refobjsubid)
        where classid = 'pg_catalog.pg_class'::regclass and objid = sequence.oid and deptype in ('a', 'i')
        union all
        select unnest(tables), column_name from shared where nspname = 'drydock' and shared.sequence = sequence.relname
    ) as used (table_name, column_name)
    where sequence.relkind = 'S' and nspname in ('drydock', 'drydock_ops')
    group by 1, 2 order by 1, 2
"""


def sequences_left_behind(session: Session) -> Iterator[Violation]:
    for schema, sequence, columns in session.conn.execute(_USES).fetchall():
        maxima = (
            sql.SQL("(select max({}) from {})").format(sql.Identifier(column), sql.Identifier(schema, table))
            for table, column in columns
        )
        query = sql.SQL("select last_value + is_called::integer, greatest({}) from {}").format(
            sql.SQL(", ").join(maxima), sql.Identifier(schema, sequence)
        )
        upcoming, highest = session.conn.execute(query).fetchall()[0]
        if highest is not None and upcoming <= highest:
            name = f"{schema}.{sequence}"
            yield Violation(
                f"The sequence {name} gives {upcoming} next, but {highest} is in use, so numbers will repeat.",
                f"As the schema's owner, run: select setval('{name}', greatest({highest}, nextval('{name}')));",
            )
