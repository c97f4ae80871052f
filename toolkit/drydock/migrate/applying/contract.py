"""Whether anyone still needs what a contract file takes away."""

from psycopg import sql

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.db.schema import QUEUE
from drydock.durations import format_duration
from drydock.migrate.errors import ContractError
from drydock.migrate.reading.directives import Contract
from drydock.migrate.reading.script import ParsedFile
from drydock.migrate.reading.syntax import created_table, tables_losing_a_name
from drydock.wording import count, listing

_MOST_LISTED = 20

# A silent worker may only be frozen. It stops counting once it holds nothing and can never claim again.
_WORKERS = """
    select name, function_name, version, host, pid, running, present,
        extract(epoch from statement_timestamp() - heartbeat_at)::float8
    from drydock.workers
    where {named} and (present or running > 0 or state in ('active', 'fenced'))
"""
_JOBS = """
    select kind, status, count(*), (array_agg(id order by id))[:5]
    from drydock.jobs where not finished and {named} group by kind, status
"""


def blocking_workers_sql(contract: Contract) -> str:
    of_functions = f" and {_among('function_name', contract.functions)}" if contract.functions else ""
    return _WORKERS.format(named=_among("version", contract.versions) + of_functions)


def blocking_jobs_sql(contract: Contract) -> str:
    return _JOBS.format(named=_among("kind", contract.kinds))


def holdouts(conn: Connection, script: ParsedFile) -> list[str]:
    """A line for each worker, and each kind and status of job, that stands in the file's way."""
    if not script.contracts:
        return []
    if QUEUE.installed(conn) is None:
        has_pgflow = conn.execute("select 1 from pg_catalog.pg_namespace where nspname = 'pgflow'").fetchone()
        return ["pgflow's workers report no version, so there is no telling who still runs"] if has_pgflow else []
    lines = []
    for contract in script.contracts:
        if contract.versions:
            lines += [
                _worker(*row) for row in conn.execute(f"{blocking_workers_sql(contract)} order by 2, 3, 1".encode())
            ]
        if contract.kinds:
            for kind, status, number, ids in conn.execute(f"{blocking_jobs_sql(contract)} order by 1, 2".encode()):
                lines.append(f"{count(number, f'{status} job')} of kind {kind}: {listing(ids)}{', ...' * (number > 5)}")
    return lines


def require_contract(conn: Connection, script: ParsedFile) -> None:
    if lines := holdouts(conn, script):
        more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
        raise ContractError(
            "\n  ".join(
                [f"{script.file} is a contract, and these still need what it removes:", *lines[:_MOST_LISTED], *more]
            ),
            "Replace the workers (drydock run update-workers), let the jobs finish or cancel them, and run this again.",
        )


def unknown_names(conn: Connection, script: ParsedFile) -> list[str]:
    """Names that no worker here has ever had: right in a young database, a slip of the finger in an old one."""
    if not script.contracts or QUEUE.installed(conn) is None:
        return []
    rows = conn.execute("select function_name, version, kinds from drydock.function_versions").fetchall()
    known = {name.lower() for function, version, kinds in rows for name in (function, version, *kinds)}
    named = [name for each in script.contracts for name in (*each.functions, *each.versions, *each.kinds)]
    return [name for name in named if rows and name.lower() not in known]


def refuse_unmarked_removal(script: ParsedFile) -> None:
    """For the phases that run while the old code does."""
    own = set()
    for statement in script.statements:
        own.add(created_table(statement))
        if tables_losing_a_name(statement) - own:
            raise InvalidInputError(
                f"{statement.place} takes away what running code may need, but is not marked as a contract.\n"
                f"  statement: {statement.summary}",
                "Put `-- drydock:contract versions=OLD` in its file, or apply it by itself with --to.",
            )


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
