"""Statements sent without a cursor, for the two calls whose latency matters: a single enqueue and a claim."""

from collections.abc import Sequence
from typing import Any

from psycopg import BaseConnection, errors, generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult


def send_as_text(conn: BaseConnection[Any], query: str, params: Sequence[object]) -> PQGen[list[PGresult]]:
    """`params` are $1, $2 and so on. Pass the answer to `conn.wait`."""
    conn.pgconn.send_query_params(query.encode(), [None if param is None else str(param).encode() for param in params])
    results: PQGen[list[PGresult]] = generators.execute(conn.pgconn)
    return results


def first_row(results: list[PGresult], encoding: str = "utf-8") -> list[str]:
    """As text, with "" for null. Raises the server's error if there was one."""
    for result in results:
        if result.status != ExecStatus.TUPLES_OK:
            raise errors.error_from_result(result, encoding)
    return [(results[0].get_value(0, column) or b"").decode(encoding) for column in range(results[0].nfields)]
