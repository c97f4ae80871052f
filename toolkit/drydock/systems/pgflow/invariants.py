"""Invariants of a pgflow installation."""

from collections.abc import Iterator

from drydock.checks.invariants.model import ROWS_SHOWN, Invariant, Violation, rows_of
from drydock.engine.journal.session import Session
from drydock.systems.pgflow.diagnosis import check_cron
from drydock.systems.pgflow.schema import Schema
from drydock.systems.pgflow.snapshot import Fleet
from drydock.targets.model import function_subject
from drydock.wording import count

# pgflow looks every 15 s for tasks that are 30 s past their timeout.
_OVERDUE = """
    select format('task %s.%s[%s] of run %s was started at %s, by worker %s', step_tasks.flow_slug, step_slug,
        task_index, run_id, date_trunc('second', step_tasks.started_at), left(last_worker_id::text, 8))
    from pgflow.step_tasks join pgflow.steps using (flow_slug, step_slug) join pgflow.flows using (flow_slug)
        join pgflow.runs using (run_id)
    where step_tasks.status = 'started' and runs.status = 'started' and step_tasks.permanently_stalled_at is null
        and step_tasks.started_at < now() - make_interval(secs => greatest(steps.opt_timeout, flows.opt_timeout) + 90)
    order by step_tasks.started_at
"""
_GIVEN_UP = """
    select format('task %s.%s[%s] of run %s, since %s', flow_slug, step_slug, task_index, run_id,
        date_trunc('second', step_tasks.permanently_stalled_at))
    from pgflow.step_tasks where status = 'started' and step_tasks.permanently_stalled_at is not null
    order by started_at
"""


def _fleet(session: Session) -> Fleet:
    return Fleet.read(session.conn, Schema.of(session.conn))


def _in_rollout(session: Session) -> set[str]:
    """Subjects whose executor is the judge of them."""
    return {subject for run in session.history.runs(only_open=True) if run.executor for subject in run.subjects}


def _cron(session: Session) -> Iterator[Violation]:
    needed = any(each.enabled and not each.bounds.is_process for each in _fleet(session).functions.values())
    if needed and not (check := check_cron(session.conn)).passed:
        yield Violation(check.summary, "Connect as the role that installed pgflow, and look at cron.job.")


def _functions_without_workers(session: Session) -> Iterator[Violation]:
    fleet, held = _fleet(session), _in_rollout(session)
    ready = {queue.name for queue in session.target.queues() if queue.counts.get("ready")}
    # A worker that is deep in its handlers sends no heartbeat.
    busy = {worker.function for worker in session.target.workers() if worker.running and worker.state == "silent"}
    for name, function in fleet.functions.items():
        alive = name in busy or any(map(fleet.may_claim, fleet.workers_of(name)))
        queues = fleet.queues_of(name)
        if function.enabled and not alive and function_subject(name) not in held and (queues & ready or not queues):
            yield Violation(
                f"Function {name} is enabled and may have work waiting, but no live worker.",
                f"Mend what stops it from starting. If it is meant to be off: drydock function disable {name} "
                "--target pgflow",
                tuple(session.target.diagnose([name])),
            )


def _queues_without_functions(session: Session) -> Iterator[Violation]:
    fleet = _fleet(session)
    rows = [
        f"queue {queue.name} of flow {fleet.flows[queue.name]}: {count(queue.counts['ready'], 'task')}"
        for queue in session.target.queues()
        if queue.counts.get("ready") and queue.name in fleet.flows and not fleet.functions_on(queue.name)
    ]
    if rows:
        remedy = "Deploy a worker function for each, and invoke it once."
        yield Violation("Tasks wait in queues that no function serves.", remedy, tuple(rows[:ROWS_SHOWN]))


def _workers_behind_fences(session: Session) -> Iterator[Violation]:
    fleet, held = _fleet(session), _in_rollout(session)
    rows = [
        f"worker {worker.name} of {worker.function}, registered {fleet.ago(worker.started_at)}"
        for worker in fleet.workers
        if fleet.is_alive(worker)
        and not fleet.functions[worker.function].enabled
        and function_subject(worker.function) not in held
    ]
    if rows:
        remedy = "To stop them: update pgflow.workers set deprecated_at = clock_timestamp() where function_name = ..."
        yield Violation("Workers of disabled functions are still claiming.", remedy, tuple(rows[:ROWS_SHOWN]))


def _tasks(query: str, message: str, remedy: str, session: Session) -> Iterator[Violation]:
    yield from rows_of(Schema.of(session.conn).fit(query), message, remedy)(session)


def _overdue(session: Session) -> Iterator[Violation]:
    remedy = "Check the cron job pgflow_requeue_stalled_tasks. To requeue now: select pgflow.requeue_stalled_tasks();"
    return _tasks(_OVERDUE, "Tasks are long past their timeout, and have not been requeued.", remedy, session)


def _given_up(session: Session) -> Iterator[Violation]:
    remedy = "Find out why their workers die, then end each with pgflow.fail_task."
    return _tasks(_GIVEN_UP, "pgflow has given up on stalled tasks, so their runs will never end.", remedy, session)


INVARIANTS = (
    Invariant("cron-job", "The cron job that starts workers exists and is active.", _cron),
    Invariant("no-worker", "Every enabled function with work waiting has a live worker.", _functions_without_workers),
    Invariant("unserved-queue", "Every queue with tasks waiting has a function.", _queues_without_functions),
    Invariant("fence-bypassed", "No worker of a disabled function is claiming.", _workers_behind_fences, "warning"),
    Invariant("overdue-task", "No task is long past its timeout.", _overdue),
    Invariant("stalled-task", "No task is stalled for good.", _given_up),
)
