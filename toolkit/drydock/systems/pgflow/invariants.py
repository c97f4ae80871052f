"""Invariants of a pgflow installation."""

from collections.abc import Iterator

from drydock.checks.invariants.model import ROWS_SHOWN, Invariant, Violation
from drydock.engine.journal.session import Session
from drydock.systems.pgflow.diagnosis import check_cron, select
from drydock.targets.findings import Row, fill
from drydock.targets.model import function_subject

_WITHOUT_WORKERS = """
    select function_name, array_remove(array_agg(queue), null) as queues
    from {functions} left join {serving} using (function_name) where enabled and function_name not in (
        select function_name from {worker} where is_present and deprecated_at is null) group by 1 order by 1
"""
_BEHIND_FENCES = """
    select function_name, name, clock_timestamp() - started_at as age from {worker}
    where is_heard and deprecated_at is null and not enabled order by function_name, started_at
"""
# pgflow looks every 15 s for tasks that are 30 s past their timeout.
_OVERDUE = """
    select name, date_trunc('second', task.started_at)::text as since, left(last_worker_id::text, 8) as id
    from {task} join pgflow.runs using (run_id) join pgflow.flows on flows.flow_slug = task.flow_slug
    where task.status = 'started' and runs.status = 'started' and stalled_at is null
        and task.started_at < now() - make_interval(secs => greatest(timeout, opt_timeout) + 90)
    order by since
"""
_GIVEN_UP = """
    select name, date_trunc('second', stalled_at)::text as since from {task}
    where status = 'started' and stalled_at is not null order by started_at
"""


def _outside_rollouts(session: Session, query: str) -> list[Row]:
    """A function's executor is the judge of it."""
    held = {subject for run in session.history.runs(only_open=True) if run.executor for subject in run.subjects}
    return [row for row in select(session.target, query) if function_subject(row["function_name"]) not in held]


def _listed(rows: list[Row], each: str, message: str, remedy: str) -> Iterator[Violation]:
    if rows:
        yield Violation(message, remedy, tuple(fill(each, row) for row in rows[:ROWS_SHOWN]))


def _cron(session: Session) -> Iterator[Violation]:
    needed = select(session.target, "select function_name from {bounds} where enabled and not is_process")
    if needed and not (check := check_cron(session.conn)).passed:
        yield Violation(check.summary, "Connect as the role that installed pgflow, and look at cron.job.")


def _functions_without_workers(session: Session) -> Iterator[Violation]:
    ready = {queue.name for queue in session.target.queues() if queue.counts.get("ready")}
    # A worker that is deep in its handlers sends no heartbeat.
    busy = {worker.function for worker in session.target.workers() if worker.running and worker.state == "silent"}
    for row in _outside_rollouts(session, _WITHOUT_WORKERS):
        if (name := row["function_name"]) not in busy and (ready.intersection(row["queues"]) or not row["queues"]):
            yield Violation(
                f"Function {name} is enabled and may have work waiting, but no live worker.",
                f"Mend what stops it from starting. If it is meant to be off: drydock function disable {name} "
                "--target pgflow",
                tuple(session.target.diagnose([name])),
            )


def _queues_without_functions(session: Session) -> Iterator[Violation]:
    ready = {queue.name: queue.counts.get("ready") for queue in session.target.queues()}
    routes = select(session.target, "select * from {route} where functions = '{}' order by queue")
    rows = [route | {"ready": ready[route["queue"]]} for route in routes if ready.get(route["queue"])]
    each = "queue {queue} of flow {flow_slug}: {ready:task}"
    remedy = "Deploy a worker function for each, and invoke it once."
    return _listed(rows, each, "Tasks wait in queues that no function serves.", remedy)


def _workers_behind_fences(session: Session) -> Iterator[Violation]:
    rows, each = _outside_rollouts(session, _BEHIND_FENCES), "worker {name} of {function_name}, registered {age} ago"
    remedy = "To stop them: update pgflow.workers set deprecated_at = clock_timestamp() where function_name = ..."
    return _listed(rows, each, "Workers of disabled functions are still claiming.", remedy)


def _overdue(session: Session) -> Iterator[Violation]:
    message = "Tasks are long past their timeout, and have not been requeued."
    remedy = "Check the cron job pgflow_requeue_stalled_tasks. To requeue now: select pgflow.requeue_stalled_tasks();"
    return _listed(select(session.target, _OVERDUE), "{name} was started at {since}, by worker {id}", message, remedy)


def _given_up(session: Session) -> Iterator[Violation]:
    message = "pgflow has given up on stalled tasks, so their runs will never end."
    remedy = "Find out why their workers die, then end each with pgflow.fail_task."
    return _listed(select(session.target, _GIVEN_UP), "{name}, since {since}", message, remedy)


INVARIANTS = (
    Invariant("cron-job", "The cron job that starts workers exists and is active.", _cron),
    Invariant("no-worker", "Every enabled function with work waiting has a live worker.", _functions_without_workers),
    Invariant("unserved-queue", "Every queue with tasks waiting has a function.", _queues_without_functions),
    Invariant("fence-bypassed", "No worker of a disabled function is claiming.", _workers_behind_fences, "warning"),
    Invariant("overdue-task", "No task is long past its timeout.", _overdue),
    Invariant("stalled-task", "No task is stalled for good.", _given_up),
)
