"""A call that began on the release's schema, and waited for the upgrade, ends well on the new one."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

from drydock.db.connect import connect
from drydock.migrate.install import export_sql
from tests.support.runs import SqlWorker, enqueue
from tests.support.waiting import scalar, wait_until

CALLS = [
    "register_worker(%(new)s, 'w', 'emails', 'v1', '{default}', '{a}', '30s', 'host', 1)",
    "heartbeat(%(worker)s, array[%(job)s]::bigint[], array[%(token)s]::bigint[])",
    "claim(%(worker)s, 1)",
    "complete(%(job)s, %(token)s)",
    "complete_many(array[%(job)s]::bigint[], array[%(token)s]::bigint[])",
    "fail(%(job)s, %(token)s, 'no')",
    "fail(%(job)s, %(token)s, 'no', false)",
    "defer(%(job)s, %(token)s, '1h', 'later')",
    "retry_later(%(job)s, %(token)s, '1h', 'later')",
    "suspend(%(job)s, %(token)s)",
    "reschedule(%(job)s, %(token)s, now() + '1h')",
    "touch(%(job)s, %(token)s)",
    "release(array[%(job)s]::bigint[], array[%(token)s]::bigint[])",
    "release_unheld(%(worker)s, '{}', now())",
    "stop_worker(%(worker)s)",
    "worker_died(%(worker)s)",
    "reserve_worker_starts('emails', 1)",
    "child_results(%(job)s)",
    "due_schedules()",
    "maintain()",
    "rescue()",
    "prune('completed', '0')",
    "prune_expired()",
    "enqueue('other', '{}')",
    "enqueue('other', '{}', dedup_key => 'key')",
    "enqueue('other', '{}', workflow_run => 'run', stage => 'one')",
    "enqueue_batch('other', '[1, 2]')",
    """enqueue_variants('[{"kind": "other", "tags": ["a"]}]', null, '[1, 2]')""",
    "delete_workflow_stages('run')",
    """enqueue_many('[{"kind": "other", "group_key": "g"}, {"kind": "other", "parent": 0}]')""",
    "cancel_jobs(array[%(job)s]::bigint[])",
    "retry_dead_jobs()",
    "list_jobs()",
    "queue_counts()",
    "set_function_enabled('another', false)",
]
# As a worker sends its outcomes: one call for each row. The second begins after the upgrade, in the same statement.
_TWICE = "select r from unnest(array[%(job)s, -1]::bigint[]) o (job), lateral drydock.{} r"


def test_every_call_that_waits_for_the_upgrade_succeeds(old, empty_dsn):
    upgrade = export_sql(since={"drydock": 1, "drydock_ops": 2}).removesuffix("commit;\n")
    with ThreadPoolExecutor(len(CALLS)) as pool, contextlib.ExitStack() as stack:
        conn, upgrading, *callers = (stack.enter_context(connect(empty_dsn)) for _ in range(len(CALLS) + 2))
        conn.execute("select drydock.create_function('another')")
        conn.execute("select drydock.enqueue('other', '{}', workflow_run => 'run', stage => 'one')")
        arguments = []
        for _ in CALLS:
            worker = SqlWorker(conn, lease="1h")
            enqueue(conn)
            [(job, token)] = worker.claim()
            arguments.append({"worker": worker.id, "job": job, "token": token, "new": uuid.uuid4()})
        enqueue(conn)

        upgrading.execute(upgrade)
        calls = {
            call: pool.submit(caller.execute, _TWICE.format(call.replace("%(job)s", "o.job")), values)
            for call, caller, values in zip(CALLS, callers, arguments, strict=True)
        }
        waiting = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'relation'"
        wait_until(lambda: scalar(conn, waiting) + sum(each.done() for each in calls.values()) == len(CALLS))
        upgrading.execute("commit")
        assert {call: str(each.exception()) for call, each in calls.items() if each.exception()} == {}
