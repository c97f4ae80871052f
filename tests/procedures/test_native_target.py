import uuid

from psycopg.conninfo import make_conninfo

from drydock import engine
from drydock.systems.native import NativeTarget
from tests.support.runs import SqlWorker, Watcher, enqueue
from tests.support.waiting import scalar


def test_queues_are_counted_by_status_and_a_polling_worker_is_shown(conn, jobs):
    worker = SqlWorker(conn)
    SqlWorker(conn, "reports", queue="idle")
    conn.execute("select drydock.heartbeat(%s, listening => false)", [worker.id])
    conn.execute("select drydock.set_queue_paused('held', true)")
    jobs.add_all([{"kind": "send", "payload": {}}] * 5)
    jobs.add("send", delay="1h")
    done, dead, _ = worker.claim(3)
    worker.complete(done)
    conn.execute("select drydock.fail(%s, %s, 'boom', retry => false)", dead)
    target = NativeTarget(conn)
    assert [(queue.name, queue.paused, queue.counts) for queue in target.queues()] == [
        ("default", False, {"ready": 2, "scheduled": 1, "running": 1, "dead": 1}),
        ("held", True, {}),
        ("idle", False, {}),
    ]
    assert [each.polling for each in target.workers()] == [True, False]


def test_the_operator_role_is_enough_for_the_library(dsn, conn, jobs):
    role = f"operator_{uuid.uuid4().hex}"
    conn.execute(f"create role {role}")
    conn.execute("select drydock.grant_access(%s, 'operator')", [role])
    as_operator = make_conninfo(dsn, options=f"-c role={role}")

    def run(runbook, operator=None, **params):
        return engine.run(runbook, params, operator=operator or Watcher(), dsn=as_operator)

    worker, _ = SqlWorker(conn), SqlWorker(conn)
    job = enqueue(conn)
    worker.claim()
    assert run("recover-stuck-jobs", running_for="1ms").ok
    assert run("move-queue", queue="default", to="later", park=True).ok
    assert run("replay-dead-jobs", queue="default").ok
    assert run("drain-shard", shard=scalar(conn, "select drydock.create_shard('default', now(), now() + '1h')")).ok
    starting = Watcher(during={"confirm": lambda: SqlWorker(conn, version="v2")})
    assert run("rolling-update", starting, function="emails", version="v2", deploy="true", room_after="0", watch="0").ok
    assert jobs.get(job, "queue", "interruptions") == ("later", 1)
