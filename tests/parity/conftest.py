import pytest

from drydock.db.connect import connect
from tests.targets.conftest import pgflow_template  # noqa: F401

_TABLES = "select schemaname || '.' || tablename from pg_tables where starts_with(schemaname, 'drydock')"
_REWIND_SEQUENCES = """
    select format('select setval(%L, %s, %L)',
        schemaname || '.' || sequencename, coalesce(last_value, start_value), last_value is not null)
    from pg_sequences
"""
_DROP_WHAT_SCENARIOS_MAKE = "drop table if exists sample_users; drop index if exists drydock.mine"


@pytest.fixture(scope="module")
def emptied_database(server, installed_template):
    """Gives the same database each time, as it was installed. A new one would cost as much as the run in it."""
    dsn = server.create_database("parity", installed_template)
    with connect(dsn, purpose="test") as conn:
        conn.execute("set session_replication_role = replica")
        way_back = [_DROP_WHAT_SCENARIOS_MAKE, *(row[0] for row in conn.execute(_REWIND_SEQUENCES))]
        for number, (table,) in enumerate(conn.execute(_TABLES).fetchall()):
            way_back.append(f"delete from {table}")
            if conn.execute(f"create temp table kept_{number} as table {table}").rowcount:
                way_back.append(f"insert into {table} overriding system value table kept_{number}")

        def emptied():
            conn.execute(";".join(way_back))
            return dsn

        yield emptied
    server.drop_database("parity")
