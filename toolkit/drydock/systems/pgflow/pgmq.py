"""The queues under pgflow."""

from psycopg import sql

from drydock.db.connect import Connection


def queue_table(queue: str) -> sql.Identifier:
    return sql.Identifier("pgmq", f"q_{queue.lower()}")


def pgmq_queues(conn: Connection) -> list[str]:
    return [name for (name,) in conn.execute("select distinct lower(queue_name) from pgmq.meta order by 1")]
