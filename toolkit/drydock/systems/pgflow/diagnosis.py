"""What to know before a rollout, and why a worker did not drain or did not come back."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from drydock.db.connect import Connection
from drydock.durations import format_duration
from drydock.targets.base import Target
from drydock.targets.findings import Row
from drydock.targets.model import Check, Renewal, Verdict
from drydock.targets.queries import Query
from drydock.wording import listing

CRON_JOB = "pgflow_ensure_workers"
_WORKERS_SHOWN = 5

_CAN_READ_CRON = """
    select has_schema_privilege(relnamespace, 'usage') and has_table_privilege(pg_class.oid, 'select')
    from pg_catalog.pg_class join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
    where nspname = 'cron' and relname = 'job'
"""
_FUNCTIONS = """
    select *, clock_timestamp() as now,
        function_name in (select function_name from {serving} join {step} using (queue)) as serves_flow,
        (select min(name) from {single_use} as spent
            where spent.function_name = bounds.function_name and is_latest and has_answered) as spent_worker
    from {bounds} where function_name = any(:function) order by function_name
"""
_WORKERS = "select *, clock_timestamp() as now from {worker} where function_name = :function order by started_at"


def select(target: Target, text: str, **values: object) -> list[Row]:
    return target.rows(Query("", text), values)


def check_cron(conn: Connection) -> Check:
    """pg_cron shows a role only its own jobs, so one that is not seen may still exist."""
    readable = conn.execute(_CAN_READ_CRON).fetchone()
    if not readable:
        return Check(Verdict.FAIL, f"pg_cron is not installed here, so there is no cron job {CRON_JOB}.")
    if not readable[0]:
        return Check(Verdict.UNKNOWN, f"This role cannot read cron.job, to look for the cron job {CRON_JOB}.")
    job = conn.execute("select active, schedule from cron.job where jobname = %s", [CRON_JOB]).fetchone()
    if job and job[0]:
        return Check(Verdict.PASS, f"The cron job {CRON_JOB} exists and is active (schedule: {job[1]}).")
    state = "is not active" if job else "does not exist, or is another role's"
    remedy = "select pgflow.setup_ensure_workers_cron();"
    return Check(Verdict.FAIL, f"The cron job {CRON_JOB} {state}. It starts the workers; to set it up: {remedy}")


def how_to_renew(target: Target, functions: Sequence[str]) -> Renewal:
    why = target.queries["workers_come_back"].words["each"]
    return Renewal(why, f"supabase functions deploy {shlex.join(functions)}")


def cautions(target: Target, functions: Sequence[str]) -> Iterator[str]:
    rows = select(target, _FUNCTIONS, function=functions)
    for name, row in ((row["function_name"], row) for row in rows):
        if row["is_process"]:
            yield f"{name} runs as a process: only workers that start after the deploy has ended count as new code."
        if row["scale"] < 1:
            yield (
                f"The debounce of {name}, {format_duration(row['debounce'])}, is shorter than the "
                "5s between the heartbeats of pgflow's worker. Waits are scaled down to it."
            )
    routes = select(target, "select * from {route} order by queue")
    for flow in sorted({route["flow_slug"] for route in routes if {*functions} & {*route["functions"]}}):
        serving = {route["queue"]: route["functions"] for route in routes if route["flow_slug"] == flow}
        if others := sorted({name for names in serving.values() for name in names if name not in functions}):
            yield f"Flow {flow} is also served by {listing(others)}. To include all, use: -p function=flow:{flow}"
        if unserved := [queue for queue, names in serving.items() if not names]:
            yield f"Flow {flow} has no function for queue {listing(unserved)}. The run cannot end until it has."
    if not all(row["is_process"] for row in rows) and not (cron := check_cron(target.conn)).passed:
        yield cron.summary


def describe(target: Target, functions: Sequence[str]) -> Iterator[str]:
    for row in select(target, _FUNCTIONS, function=functions):
        name, at, fields = row["function_name"], row["last_invoked_at"], row["fields"]
        workers = select(target, _WORKERS, function=name)
        invoked = f"{at:%Y-%m-%d %H:%M:%S %Z} ({_ago(row, 'last_invoked_at')})" if at else "never"
        status = ": ".join(filter(None, (fields.get("invocation_status"), fields.get("invocation_error"))))
        state = "enabled" if row["enabled"] else "disabled"
        yield f"function {name} is {state}; last_invoked_at is {invoked}{status and f'; its invocation is {status}'}"
        if row["enabled"] and not any(worker["is_heard"] and not worker["deprecated_at"] for worker in workers):
            yield from _why_no_worker(target, row, [worker["started_at"] for worker in workers])
        shown = [worker for worker in workers if worker["is_present"]] or workers
        yield from map(_describe_worker, shown[-_WORKERS_SHOWN:])


def _why_no_worker(target: Target, row: Row, registrations: list[datetime]) -> Iterator[str]:
    name, invoked_at = row["function_name"], row["last_invoked_at"]
    if row["is_process"]:
        yield f"pgflow does not start {name}, which runs as a process: look at its manager"
    elif invoked_at and all(each < invoked_at for each in registrations):
        if row["updated_at"] > max([row["created_at"], *registrations]) or row["fields"].get("invocation_error"):
            shape = "A changed flow shape stops a worker at start-up; give the changed flow a new slug"
            may_serve_flow = row["serves_flow"] or not registrations
            yield f"a start of {name} did not get as far as registering: read its log. {shape * may_serve_flow}"
        else:
            yield f"no worker of {name} has begun to start since: read its log"
        if spent := row["spent_worker"]:
            yield (
                f"the instance of worker {spent} has not ended, and takes the requests unless {name} has "
                f"been deployed since. {how_to_renew(target, [name])}"
            )
    elif not invoked_at or row["now"] - invoked_at > row["round_trip"]:
        yield (
            f"{name} is not being invoked: that takes the cron job, and the vault's supabase_project_id "
            "and pgflow_auth_secret"
        )


def _describe_worker(row: Row) -> str:
    facts = [f"registered {_ago(row, 'started_at')}", f"last heartbeat {_ago(row, 'heard_at')}"]
    if row["deprecated_at"]:
        facts.append(f"deprecated {_ago(row, 'deprecated_at')} and has {'' if row['has_answered'] else 'not '}answered")
    if row["stopped_at"]:
        facts.append(f"stopped {_ago(row, 'stopped_at')}")
    return f"worker {row['name']} of {row['function_name']} on queue {row['queue']}: {', '.join(facts)}"


def _ago(row: Row, column: str) -> str:
    return f"{format_duration(row['now'] - row[column])} ago"
