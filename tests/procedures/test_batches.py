"""move-queue, replay-dead-jobs, recover-stuck-jobs and drain-shard, one move at a time."""

import signal

import pytest

from drydock import App, engine
from drydock.db.connect import connect
from drydock.db.errors import DrydockError
from drydock.engine.journal.reading import History
from drydock.engine.steps import events
from tests.support.runs import SqlWorker, Watcher, enqueue, start_run_signalled_in
from tests.support.waiting import scalar

MOVE = {"queue": "default", "to": "fresh", "batch": 10}
REPLAY = {"queue": "default", "pause": "0"}


def by_queue(conn):
    return dict(conn.execute("select queue, count(*) from drydock.jobs group by 1").fetchall())


def summary_of(conn, step_id):
    return next(step.summary for step in History(conn).steps(1) if step.id == step_id)


def kill_all(conn, kinds=("send",)):
    worker = SqlWorker(conn, kinds=kinds)
    for claim in worker.claim(1000):
        conn.execute("select drydock.fail(%s, %s, 'boom', retry => false)", claim)


class AfterABatch(Watcher):
    def __init__(self, action):
        super().__init__()
        self.actions = [action]

    def notify(self, event):
        if isinstance(event, events.StepProgress) and event.step_id == "move" and self.actions:
            self.actions.pop()()


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def waiting(conn, jobs):
    SqlWorker(conn, queue="fresh")
    return jobs.add_all([{"kind": "send", "payload": {}}] * 35)


@pytest.fixture
def ran(serve):
    """The jobs that a worker has run, in order."""
    app, seen = App(), []
    app.job("send")(lambda job: seen.append(job.id))
    return seen, lambda: serve(app)


def test_a_move_killed_inside_a_batch_is_counted_once(dsn, conn, cli, waiting):
    assert start_run_signalled_in(cli, "move", signal.SIGKILL, "move-queue", MOVE).wait() == -signal.SIGKILL
    assert engine.resume(operator=AfterABatch(interrupt), dsn=dsn).status == "stopped"
    assert by_queue(conn) == {"default": 25, "fresh": 10}
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert (by_queue(conn), summary_of(conn, "move")) == ({"fresh": 35}, "Found 35 jobs and moved 35 to fresh.")


def test_an_aborted_move_says_what_stays_and_opens_the_queue(dsn, conn, waiting):
    engine.run("move-queue", MOVE, operator=AfterABatch(interrupt), dsn=dsn)
    assert engine.abort(operator=Watcher(), dsn=dsn).not_undone == (
        "move: Moved 10 jobs to queue fresh, where they stay.",
    )
    assert SqlWorker(conn).claim()


def test_a_move_accounts_for_jobs_cancelled_and_enqueued_meanwhile(dsn, conn, waiting):
    def meanwhile():
        conn.execute("select drydock.cancel_jobs(%s::bigint[])", [waiting[-2:]])
        enqueue(conn)

    assert engine.run("move-queue", MOVE, operator=AfterABatch(meanwhile), dsn=dsn).ok
    assert summary_of(conn, "move") == (
        "Found 35 jobs and moved 33 to fresh; 2 ended or were cancelled first. "
        "Still in default: 1 job, enqueued since or in a shard."
    )


def test_a_move_stops_once_when_jobs_have_vanished(dsn, conn, waiting):
    vanish = AfterABatch(lambda: conn.execute("delete from drydock.live_job where id = %s", [waiting[-1]]))
    assert "deleted the other 1" in engine.run("move-queue", MOVE, operator=vanish, dsn=dsn).failure.message
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert "deleted the other 1" in summary_of(conn, "move")


def test_a_locked_job_is_passed_over_and_then_moved(dsn, conn, waiting):
    class Unlocking(Watcher):
        def notify(self, event):
            if isinstance(event, events.StepProgress) and "locked" in event.check.summary:
                holder.execute("commit")

    with connect(dsn) as holder:
        holder.execute("begin")
        holder.execute("select from drydock.live_job where id = %s for update", [waiting[3]])
        assert engine.run("move-queue", MOVE, operator=Unlocking(), dsn=dsn).ok
    assert by_queue(conn) == {"fresh": 35}


def test_only_the_named_kinds_move_and_only_they_need_a_worker(dsn, conn, waiting):
    enqueue(conn, "digest")
    with pytest.raises(DrydockError, match="digest in queue fresh: 1 ready"):
        engine.run("move-queue", MOVE, operator=Watcher(), dsn=dsn)
    assert engine.run("move-queue", MOVE | {"kind": "send"}, operator=Watcher(), dsn=dsn).ok
    assert by_queue(conn) == {"default": 1, "fresh": 35}


@pytest.mark.parametrize(
    ("runbook", "params", "words"),
    [
        ("move-queue", MOVE | {"to": "frseh"}, "Did you mean fresh"),
        ("move-queue", MOVE | {"to": "default"}, "two different queues"),
        ("move-queue", MOVE | {"to": "q" * 129, "park": "true"}, "128"),
        ("move-queue", MOVE | {"batch": 0}, "not between 1 and 5000"),
        ("replay-dead-jobs", REPLAY | {"tolerance": "10"}, "not between 0 and 1"),
        ("replay-dead-jobs", {"queue": "defualt"}, "Did you mean default"),
        ("recover-stuck-jobs", {"running_for": "0"}, "every running job"),
        ("drain-shard", {"shard": 7}, "no shard 7"),
    ],
)
def test_bad_input_changes_nothing(dsn, conn, waiting, runbook, params, words):
    with pytest.raises(DrydockError, match=words):
        engine.run(runbook, params, operator=Watcher(), dsn=dsn)
    assert History(conn).runs() == []


def test_a_replay_killed_inside_a_batch_revives_each_job_once(dsn, conn, cli, waiting, ran):
    seen, start_worker = ran
    kill_all(conn)
    start_worker()
    assert start_run_signalled_in(cli, "replay", signal.SIGKILL, "replay-dead-jobs", REPLAY).wait() == -signal.SIGKILL
    assert seen == []
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert (sorted(seen), summary_of(conn, "replay")) == (waiting, "Replayed 35 of 35 dead jobs; 0 failed.")


def test_a_replay_follows_its_filters_and_passes_over_a_taken_key(dsn, conn, jobs, ran):
    seen, start_worker = ran
    long_ago, wanted, _, _ = jobs.add("send"), jobs.add("send"), jobs.add("digest"), jobs.add("send", dedup_key="k")
    kill_all(conn, ("send", "digest"))
    conn.execute("update drydock.finished_job set finished_at = now() - interval '2h' where id = %s", [long_ago])
    jobs.add("send", dedup_key="k", delay="1 day")
    start_worker()
    params = REPLAY | {"kind": "send", "died_within": "1h"}
    assert engine.run("replay-dead-jobs", params, operator=Watcher(), dsn=dsn).ok
    assert (seen, jobs.count("dead")) == ([wanted], 3)
    assert "passed over 1" in summary_of(conn, "replay")


def test_a_batch_that_has_not_run_holds_the_next_back(dsn, conn, jobs, waiting):
    kill_all(conn)
    outcome = engine.run("replay-dead-jobs", REPLAY | {"timeout": "0"}, operator=Watcher(), dsn=dsn)
    assert "5 of the last 5 have yet to run" in outcome.failure.message
    assert not engine.resume(operator=Watcher(), dsn=dsn).ok
    assert "Replayed 5 of 35" in engine.abort(operator=Watcher(), dsn=dsn).not_undone[0]
    assert jobs.count("dead") == 30
    conn.execute("select drydock.set_queue_paused('default', true)")
    with pytest.raises(DrydockError, match="30 dead; the queue is paused"):
        engine.run("replay-dead-jobs", REPLAY, operator=Watcher(), dsn=dsn)


def test_a_resumed_replay_counts_the_rest_of_the_batch_that_stopped_it(dsn, conn, jobs):
    def fail(most):
        for claim in worker.claim(most):
            conn.execute("select drydock.fail(%s, %s, 'again', retry => false)", claim)

    class FailingOne(Watcher):
        def notify(self, event):
            if isinstance(event, events.StepProgress):
                fail(1)

    jobs.add_all([{"kind": "send", "payload": {}}] * 5)
    kill_all(conn)
    worker = SqlWorker(conn)
    assert "1 of the last 5" in engine.run("replay-dead-jobs", REPLAY, operator=FailingOne(), dsn=dsn).failure.message
    assert engine.resume(operator=FailingOne(), dsn=dsn).ok
    assert summary_of(conn, "replay") == "Replayed 5 of 5 dead jobs; 5 failed."


def test_recovery_frees_the_job_that_blocks_another_runs_drain(dsn, conn, jobs):
    worker = SqlWorker(conn)
    hung, _ = enqueue(conn), enqueue(conn)
    stale, fresh = worker.claim(2)
    conn.execute("update drydock.live_job set claimed_at = now() - interval '2h' where id = %s", [hung])
    window = {"queue": "default", "command": "true", "drain_timeout": "0"}
    assert engine.run("maintenance-window", window, operator=Watcher(), dsn=dsn).failure.step_id == "drain"
    assert engine.run("recover-stuck-jobs", {"running_for": "1h", "queue": "default"}, operator=Watcher(), dsn=dsn).ok
    assert (worker.complete(stale), worker.complete(fresh)) == ("superseded", "applied")
    assert jobs.get(hung, "status", "attempt") == ("scheduled", 0)
    assert engine.resume(operator=Watcher(), dsn=dsn).ok


def test_a_resumed_recovery_takes_what_its_corrected_limit_says(dsn, conn):
    worker = SqlWorker(conn)
    enqueue(conn)
    [slow] = worker.claim()
    conn.execute("update drydock.live_job set claimed_at = now() - interval '5m'")
    watcher = Watcher(during={"take-back": interrupt})
    assert engine.run("recover-stuck-jobs", {"running_for": "1m"}, operator=watcher, dsn=dsn).status == "stopped"
    assert engine.resume(None, {"running_for": "1h"}, operator=Watcher(), dsn=dsn).ok
    assert worker.complete(slow) == "applied"


def test_a_shard_that_cannot_drain_in_time_stays_open(dsn, conn):
    SqlWorker(conn)
    shard = scalar(conn, "select drydock.create_shard('default', now(), now() + interval '1 day')")
    conn.execute("""select drydock.schedule_in_shard(%s, '{"kind": "send", "payload": {}, "delay": "3h"}')""", [shard])
    with pytest.raises(DrydockError, match="the last is due in"):
        engine.run("drain-shard", {"shard": shard}, operator=Watcher(), dsn=dsn)
    assert scalar(conn, "select closed_at from drydock.shards") is None
    engine.run("drain-shard", {"shard": shard, "timeout": "4h"}, operator=Watcher(during={"drain": interrupt}), dsn=dsn)
    assert "stays closed" in engine.abort(operator=Watcher(), dsn=dsn).not_undone[0]


def test_a_locked_job_does_not_draw_later_jobs_into_a_move(dsn, conn, waiting):
    class Unlocking(Watcher):
        def notify(self, event):
            super().notify(event)
            if isinstance(event, events.StepProgress) and "locked" in event.check.summary:
                holder.execute("commit")

    with connect(dsn) as holder:
        holder.execute("begin")
        holder.execute("select from drydock.live_job where id = %s for update", [waiting[-1]])
        assert engine.run("move-queue", MOVE, operator=Unlocking(during={"move": lambda: enqueue(conn)}), dsn=dsn).ok
    assert summary_of(conn, "move").startswith("Found 35 jobs and moved 35")
