"""Statements sent without a cursor, for the calls whose latency matters: an enqueue, a claim and a lent commit."""

from collections.abc import Sequence
from typing import Any

import msgspec
from psycopg import BaseConnection, errors, generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult


def int_array(numbers: list[int]) -> str:
    """An array literal, several times quicker to make than the driver's adaptation of a list."""
    return f"{{{msgspec.json.encode(numbers)[1:-1].decode()}}}"


def as_bytes(params: Sequence[object]) -> list[bytes | None]:
    return [None if param is None else str(param).encode() for param in params]


def send_as_text(conn: BaseConnection[Any], query: str, params: Sequence[object]) -> PQGen[list[PGresult]]:
    """`params` are $1, $2 and so on. Pass the answer to `conn.wait`."""
    conn.pgconn.send_query_params(query.encode(), as_bytes(params))
    results: PQGen[list[PGresult]] = generators.execute(conn.pgconn)
    return results


def require_status(results: list[PGresult], encoding: str, *expected: ExecStatus) -> None:
    """Raises the server's error for the first result that has another."""
    for result in results:
        if result.status not in expected:
            raise errors.error_from_result(result, encoding)


def first_row(results: list[PGresult], encoding: str = "utf-8") -> list[str]:
    """As text, with "" for null. Raises the server's error if there was one."""
    require_status(results, encoding, ExecStatus.TUPLES_OK)
    return [(results[0].get_value(0, column) or b"").decode(encoding) for column in range(results[0].nfields)]
