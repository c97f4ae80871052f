"""Each runbook against real processes and traffic, judged by the handlers' own records."""

import signal
import time

from drydock import engine
from tests.procedures.live_workers import KIND
from tests.support.runs import Watcher, enqueue, is_enabled, retired_versions
from tests.support.waiting import scalar, wait_until

QUICK_CANARY = {"function": "emails", "shares": "50%, 20%", "watch": "100ms", "samples": 8}


def assert_in_turn(earlier, later):
    assert max(record.at for record in earlier) < min(record.at for record in later)


def test_update_then_rollback_then_restart_never_mix_old_and_new(live_workers, conn):
    fleet = live_workers(workers=1)
    fleet.await_more_work()
    for runbook, params, retired in [
        ("update-workers", {"version": "v2", "deploy": fleet.deploy_command("v2")}, ["v1"]),
        ("rollback", {"version": "v1", "deploy": fleet.deploy_command("v1")}, ["v2"]),
        ("restart-workers", {}, ["v2"]),
    ]:
        old = {record.pid for record in fleet.records()}
        assert fleet.run(runbook, function="emails", **params).ok
        fleet.await_more_work()
        new = [record for record in fleet.records() if record.pid not in old]
        assert_in_turn([record for record in fleet.records() if record.pid in old], new)
        assert {record.version for record in new} == {params.get("version", "v1")}
        assert (retired_versions(conn), is_enabled(conn)) == (retired, True)
    fleet.assert_each_job_finished_once()
    assert scalar(conn, "select max(attempt) from drydock.jobs") == 1


def test_a_rolling_update_under_a_supervisor_keeps_old_workers_until_a_new_one_has_worked(live_workers, conn):
    fleet = live_workers(workers=2)
    fleet.await_more_work()
    watcher = Watcher(before={"confirm-kinds": lambda: fleet.await_more_work(version="v1")})
    params = {
        "function": "emails",
        "version": "v2",
        "deploy": fleet.deploy_command("v2"),
        "room_after": "0",
        "watch": "300ms",
    }
    outcome = fleet.run("rolling-update", watcher, **params)
    ended = time.time()
    assert outcome.ok, outcome
    fleet.await_more_work(version="v2")
    fleet.assert_each_job_finished_once()
    assert max(record.at for record in fleet.records(version="v1")) < ended
    assert retired_versions(conn) == ["v1"]
    assert scalar(conn, "select count(*) from drydock_ops.events where data ->> 'field' = 'enabled'") == 0


def test_a_bad_canary_is_rolled_back_and_a_good_one_then_takes_over(live_workers, conn):
    fleet = live_workers()
    fleet.worker("v1")
    fleet.await_more_work()

    def canary(version):
        def start_and_see_it_idle():
            fleet.worker(version)
            fleet.await_more_work()
            assert fleet.records(version=version) == []

        watcher = Watcher(during={"deploy": start_and_see_it_idle})
        return fleet.run("canary", watcher, version=version, deploy="true", **QUICK_CANARY)

    outcome = canary("bad")
    assert (outcome.status, outcome.failure.step_id) == ("aborted", "stage[0.2]")
    assert "fails more often: bad failed" in outcome.failure.message
    rolled_back = scalar(conn, "select clock_timestamp()")
    assert fleet.worker("bad").poll(60) == 0
    late = "select count(*) from drydock.attempts where claimed_version = 'bad' and claimed_at > %s"
    assert (scalar(conn, late, rolled_back), retired_versions(conn)) == (0, ["bad"])

    assert canary("v2").ok
    assert retired_versions(conn) == ["bad", "v1"]
    assert scalar(conn, "select count(share) from drydock.function_versions") == 0
    fleet.await_more_work(version="v2")
    fleet.assert_each_job_finished_once()


def test_a_function_is_retired_only_once_its_producer_has_stopped(live_workers, conn):
    fleet = live_workers()
    worker = fleet.worker()
    fleet.await_more_work()
    late = []
    watcher = Watcher(before={"backlog": fleet.stop_traffic, "recheck": lambda: late.append(enqueue(conn, KIND))})
    outcome = fleet.run("retire-function", watcher, function="emails")
    assert (outcome.status, outcome.failure.step_id, is_enabled(conn)) == ("aborted", "recheck", True)

    assert fleet.run("retire-function", function="emails").ok
    assert len(fleet.records("finished")) == len(fleet.enqueued) + 1
    assert (worker.poll(60), is_enabled(conn), retired_versions(conn)) == (0, False, ["v1"])
    fleet.assert_each_job_finished_once(*late)


def test_a_maintenance_window_stops_only_its_queues_and_restores_each(live_workers, conn):
    fleet = live_workers("default", "other", "held")
    fleet.worker()
    conn.execute("select drydock.set_queue_paused('held', true)")
    fleet.await_more_work()

    def inside():
        before = fleet.records(queue="default")
        assert len(before) == 2 * len(fleet.records("finished", queue="default"))
        fleet.await_more_work(queue="other")
        assert fleet.records(queue="default") == before

    watcher = Watcher(during={"maintain": inside})
    assert fleet.run("maintenance-window", watcher, queue="default, held", command="true").ok
    assert not watcher.during
    assert scalar(conn, "select array_agg(queue) from drydock.queues where paused") == ["held"]
    fleet.assert_each_job_finished_once()


def test_a_move_keeps_each_groups_order_while_both_queues_are_served(live_workers, conn, jobs):
    fleet = live_workers("default", "fresh")
    fleet.worker()
    fleet.await_more_work()
    grouped = jobs.add_all([{"kind": KIND, "payload": {}, "group_key": f"g{n % 5}"} for n in range(100)])
    tomorrow = jobs.add(KIND, delay="1 day")
    outcome = fleet.run("move-queue", queue="default", to="fresh", batch=7)
    assert outcome.ok, outcome
    fleet.assert_each_job_finished_once(*grouped)
    for group in (grouped[n::5] for n in range(5)):
        assert [r.job for r in fleet.records() if r.job in group] == [job for job in group for _ in "se"]
    assert jobs.get(tomorrow, "queue", "status") == ("fresh", "scheduled")
    assert any(record.job in grouped for record in fleet.records(queue="fresh"))


def test_a_stuck_job_comes_back_from_a_dead_worker(live_workers, conn, jobs):
    fleet = live_workers(jobs_per_second=0, lease=0.5)
    doomed = fleet.worker()
    orphan = jobs.add(KIND, {"hang": True})
    wait_until(lambda: fleet.records(job=orphan))
    doomed.send_signal(signal.SIGKILL)
    wait_until(lambda: jobs.get(orphan, "lease_expires_at < now()"))
    watcher = Watcher()
    assert fleet.run("recover-stuck-jobs", watcher).ok
    assert jobs.get(orphan, "status") == "ready"
    assert "no live worker runs it" in str(watcher.seen)
    fleet.worker()
    fleet.assert_each_job_finished_once(orphan)


def test_a_stuck_job_comes_back_from_a_hung_handler(live_workers, conn, jobs):
    fleet = live_workers(lease=2)
    fleet.worker()
    fleet.await_more_work()
    hung = jobs.add(KIND, {"hang": True})
    wait_until(lambda: fleet.records(job=hung))
    conn.execute("update drydock.live_job set claimed_at = claimed_at - interval '2h' where id = %s", [hung])
    assert fleet.run("recover-stuck-jobs", running_for="1h").ok
    fleet.assert_each_job_finished_once(hung)
    assert jobs.get(hung, "attempt", "interruptions") == (1, 1)


def test_a_replay_stops_while_the_cause_remains_and_goes_on_once_it_is_fixed(live_workers, dsn, jobs):
    fleet = live_workers()
    (fleet.site.folder / "outage").touch()
    fleet.worker()
    fleet.await_more_work()
    spec = {"kind": KIND, "max_attempts": 1}
    dead = jobs.add_all([spec | {"payload": {"fragile": "smtp is down"}}] * 30)
    unrelated = jobs.add_all([spec | {"payload": {"fragile": "no such user"}}] * 3)
    jobs.wait_for_count("dead", 33)

    outcome = fleet.run("replay-dead-jobs", queue="default", error="smtp", pause="10ms", batch=10)
    assert (outcome.status, "smtp is down" in outcome.failure.details[0]) == ("stopped", True)
    jobs.wait_for_count("dead", 33)
    assert [len(fleet.records("started", job=job)) for job in dead] == [2] * 5 + [1] * 25

    (fleet.site.folder / "outage").unlink()
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    fleet.assert_each_job_finished_once(*dead[5:])
    assert {jobs.get(job, "status") for job in (*dead[:5], *unrelated)} == {"dead"}


def test_a_drained_shard_has_run_all_its_jobs_and_takes_no_more(live_workers, conn):
    fleet = live_workers()
    fleet.worker()
    fleet.await_more_work()
    shard = scalar(conn, "select drydock.create_shard('default', now() - interval '1h', now() + interval '1h')")
    schedule = f"""select drydock.schedule_in_shard(%s, '{{"kind": "{KIND}", "payload": {{}}, "delay": "500ms"}}')"""
    held = [scalar(conn, schedule, shard) for _ in range(20)]
    assert fleet.run("drain-shard", shard=shard).ok
    assert {record.job for record in fleet.records("finished")} >= set(held)
    assert scalar(conn, schedule, shard) is None
    fleet.assert_each_job_finished_once(*held)
