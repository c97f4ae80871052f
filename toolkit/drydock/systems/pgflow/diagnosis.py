"""Why a worker did not drain, or did not come back."""

import shlex
from collections.abc import Iterator, Sequence

from drydock.db.connect import Connection
from drydock.systems.pgflow.snapshot import Fleet, FunctionRow, WorkerRow
from drydock.targets.model import Check, Renewal, Verdict

CRON_JOB = "pgflow_ensure_workers"
_WORKERS_SHOWN = 5

_CAN_READ_CRON = """
    select has_schema_privilege(relnamespace, 'usage') and has_table_privilege(pg_class.oid, 'select')
    from pg_catalog.pg_class join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
    where nspname = 'cron' and relname = 'job'
"""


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


def how_to_renew(functions: Sequence[str]) -> Renewal:
    return Renewal(
        "Supabase sends requests to an instance that is running, and up to pgflow 0.14.1 an instance starts no second "
        "worker. So none follows a deprecated one until its instance ends, up to 400s later, or the function is "
        "deployed again, even unchanged",
        f"supabase functions deploy {shlex.join(functions)}",
    )


def describe_fleet(fleet: Fleet) -> Iterator[str]:
    for function in fleet.functions.values():
        workers = fleet.workers_of(function.name)
        yield from _describe_function(fleet, function, workers)
        shown = [worker for worker in workers if fleet.is_present(worker)] or workers
        yield from (_describe_worker(fleet, worker) for worker in shown[-_WORKERS_SHOWN:])


def _describe_function(fleet: Fleet, function: FunctionRow, workers: list[WorkerRow]) -> Iterator[str]:
    invoked_at = function.last_invoked_at
    invoked = f"{invoked_at:%Y-%m-%d %H:%M:%S %Z} ({fleet.ago(invoked_at)})" if invoked_at else "never"
    status = f"; its invocation is {function.invocation_status}" if function.invocation_status else ""
    error = f": {function.invocation_error}" if function.invocation_error else ""
    state = "enabled" if function.enabled else "disabled"
    yield f"function {function.name} is {state}; last_invoked_at is {invoked}{status}{error}"
    if not function.enabled or any(map(fleet.is_alive, workers)):
        return
    if function.bounds.is_process:
        yield f"pgflow does not start {function.name}, which runs as a process: look at its manager"
    elif invoked_at and not any(worker.started_at >= invoked_at for worker in workers):
        yield from _describe_missing_start(fleet, function, workers)
    elif not invoked_at or fleet.now - invoked_at > function.bounds.round_trip:
        yield (
            f"{function.name} is not being invoked: that takes the cron job, and the vault's supabase_project_id "
            "and pgflow_auth_secret"
        )


def _describe_missing_start(fleet: Fleet, function: FunctionRow, workers: list[WorkerRow]) -> Iterator[str]:
    tracked_at = function.tracked_at
    has_begun = tracked_at and not any(worker.started_at >= tracked_at for worker in workers)
    serves_flow = not workers or fleet.flows_of(function.name)
    shape = "A changed flow shape stops a worker at start-up; give the changed flow a new slug"
    if has_begun or function.invocation_error:
        yield f"a start of {function.name} did not get as far as registering: read its log. {shape * bool(serves_flow)}"
    else:
        yield f"no worker of {function.name} has begun to start since: read its log"
    if spent := fleet.spent_worker(function.name):
        yield (
            f"the instance of worker {spent.name} has not ended, and takes the requests unless {function.name} has "
            f"been deployed since. {how_to_renew([function.name])}"
        )


def _describe_worker(fleet: Fleet, worker: WorkerRow) -> str:
    facts = [f"registered {fleet.ago(worker.started_at)}", f"last heartbeat {fleet.ago(worker.heard_at)}"]
    if worker.deprecated_at:
        answer = "has answered" if worker.has_answered else "has not answered"
        facts.append(f"deprecated {fleet.ago(worker.deprecated_at)} and {answer}")
    if worker.stopped_at:
        facts.append(f"stopped {fleet.ago(worker.stopped_at)}")
    return f"worker {worker.name} of {worker.function} on queue {worker.queue}: {', '.join(facts)}"
