"""The workers and jobs of Drydock's own queue that a contract migration waits for."""

from psycopg import sql

from drydock.db.connect import Connection
from drydock.durations import format_duration
from drydock.migrate.reading.directives import Contract
from drydock.wording import count, listing

# A silent worker may only be frozen. It stops counting once it holds nothing and can never claim again.
_WORKERS = """
    select name, function_name, version, host, pid, running, present,
        extract(epoch from statement_timestamp() - heartbeat_at)::float8
    from drydock.workers
    where {named} and (present or running > 0 or state in ('active', 'fenced'))
    order by 2, 3, 1
"""
_JOBS = """
    select kind, status, count(*), (array_agg(id order by id))[:5]
    from drydock.jobs where not finished and {named} group by kind, status order by 1, 2
"""


def find_holdouts(conn: Connection, contract: Contract) -> list[str]:
    lines = []
    if contract.versions:
        of_functions = f" and {_among('function_name', contract.functions)}" if contract.functions else ""
        query = _WORKERS.format(named=_among("version", contract.versions) + of_functions)
        lines += [_worker(*row) for row in conn.execute(query.encode())]
    if contract.kinds:
        for kind, status, number, ids in conn.execute(_JOBS.format(named=_among("kind", contract.kinds)).encode()):
            lines.append(f"{count(number, f'{status} job')} of kind {kind}: {listing(ids)}{', ...' * (number > 5)}")
    return lines


def _among(column: str, names: tuple[str, ...]) -> str:
    """Letter case is ignored: to wait for a namesake is the lesser mistake."""
    return f"lower({column}) in ({', '.join(f'lower({sql.quote(name)})' for name in names)})"


def _worker(
    name: str, function: str, version: str, host: str | None, pid: int | None, running: int, present: bool, age: float
) -> str:
    where = f" (pid {pid} on {host})" if host and pid else ""
    line = f"worker {name}{where} of {function} {version}, running {count(running, 'job')}"
    if present:
        return line
    retire = f"select drydock.set_version_retired({sql.quote(function)}, {sql.quote(version)}, true);"
    return f"{line}, silent for {format_duration(age)}; to keep it from coming back: {retire}"
