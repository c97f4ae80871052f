"""Each runbook against real processes and traffic, judged by the handlers' own records."""

import time

from drydock import engine
from tests.support.runs import Watcher, enqueue, is_enabled, retired_versions
from tests.support.waiting import scalar, wait_until

QUICK_CANARY = {"function": "emails", "shares": "50%, 20%", "watch": "100ms", "samples": 8}


def assert_in_turn(earlier, later):
    assert max(record.at for record in earlier) < min(record.at for record in later)


def test_update_then_rollback_then_restart_never_mix_old_and_new(plant, conn):
    plant.supervise()
    plant.produce()
    for runbook, params, retired in [
        ("update-workers", {"version": "v2", "deploy": plant.ship("v2")}, ["v1"]),
        ("rollback", {"version": "v1", "deploy": plant.ship("v1")}, ["v2"]),
        ("restart-workers", {}, ["v2"]),
    ]:
        old = {record.pid for record in plant.records()}
        assert plant.run(runbook, function="emails", **params).ok
        plant.await_more_work()
        new = [record for record in plant.records() if record.pid not in old]
        assert_in_turn([record for record in plant.records() if record.pid in old], new)
        assert {record.version for record in new} == {params.get("version", "v1")}
        assert (retired_versions(conn), is_enabled(conn)) == (retired, True)
    plant.assert_each_job_finished_once()
    assert scalar(conn, "select max(attempt) from drydock.jobs") == 1


def test_a_rolling_update_under_a_supervisor_keeps_old_workers_until_a_new_one_has_worked(plant, conn):
    plant.supervise(2)
    plant.produce()
    watcher = Watcher(before={"confirm-kinds": lambda: plant.await_more_work(version="v1")})
    params = {"function": "emails", "version": "v2", "deploy": plant.ship("v2"), "room_after": "0", "watch": "300ms"}
    outcome = plant.run("rolling-update", watcher, **params)
    ended = time.monotonic()
    assert outcome.ok, outcome
    plant.await_more_work(version="v2")
    plant.assert_each_job_finished_once()
    assert max(record.at for record in plant.records(version="v1")) < ended
    assert retired_versions(conn) == ["v1"]
    assert scalar(conn, "select count(*) from drydock_ops.events where data ->> 'field' = 'enabled'") == 0


def test_a_bad_canary_is_rolled_back_and_a_good_one_then_takes_over(plant, conn):
    plant.worker("v1")
    plant.produce()

    def canary(version):
        def start_and_see_it_idle():
            plant.worker(version)
            plant.await_more_work()
            assert plant.records(version=version) == []

        watcher = Watcher(during={"deploy": start_and_see_it_idle})
        return plant.run("canary", watcher, version=version, deploy="true", **QUICK_CANARY)

    outcome = canary("bad")
    assert (outcome.status, outcome.failure.step_id) == ("aborted", "stage[0.2]")
    assert "fails more often: bad failed" in outcome.failure.message
    rolled_back = scalar(conn, "select clock_timestamp()")
    assert plant.worker("bad").wait(60) == 0
    late = "select count(*) from drydock.attempts where claimed_version = 'bad' and claimed_at > %s"
    assert (scalar(conn, late, rolled_back), retired_versions(conn)) == (0, ["bad"])

    assert canary("v2").ok
    assert retired_versions(conn) == ["bad", "v1"]
    assert scalar(conn, "select count(share) from drydock.function_versions") == 0
    plant.await_more_work(version="v2")
    plant.assert_each_job_finished_once()


def test_a_function_is_retired_only_once_its_producer_has_stopped(plant, conn):
    worker = plant.worker()
    plant.produce()
    late = []
    watcher = Watcher(before={"backlog": plant.stop_producing, "recheck": lambda: late.append(enqueue(conn))})
    outcome = plant.run("retire-function", watcher, function="emails")
    assert (outcome.status, outcome.failure.step_id, is_enabled(conn)) == ("aborted", "recheck", True)

    assert plant.run("retire-function", function="emails").ok
    assert len(plant.records("finished")) == len(plant.enqueued) + 1
    assert (worker.wait(60), is_enabled(conn), retired_versions(conn)) == (0, False, ["v1"])
    plant.assert_each_job_finished_once(*late)


def test_a_maintenance_window_stops_only_its_queues_and_restores_each(plant, conn):
    plant.worker("v1", "--queue", "default", "--queue", "other", "--queue", "held")
    conn.execute("select drydock.set_queue_paused('held', true)")
    plant.produce("default", "other")

    def inside():
        before = plant.records(queue="default")
        assert len(before) == 2 * len(plant.records("finished", queue="default"))
        plant.await_more_work(queue="other")
        assert plant.records(queue="default") == before

    watcher = Watcher(during={"maintain": inside})
    assert plant.run("maintenance-window", watcher, queue="default, held", command="true").ok
    assert not watcher.during
    assert scalar(conn, "select array_agg(queue) from drydock.queues where paused") == ["held"]
    plant.assert_each_job_finished_once()


def test_a_move_keeps_each_groups_order_while_both_queues_are_served(plant, conn, jobs):
    plant.worker("v1", "--queue", "default", "--queue", "fresh")
    plant.produce("default", "fresh")
    grouped = jobs.add_all([{"kind": "send", "payload": {}, "group_key": f"g{n % 5}"} for n in range(100)])
    tomorrow = jobs.add("send", delay="1 day")
    outcome = plant.run("move-queue", queue="default", to="fresh", batch=7)
    assert outcome.ok, outcome
    plant.assert_each_job_finished_once(*grouped)
    for group in (grouped[n::5] for n in range(5)):
        assert [r.job for r in plant.records() if r.job in group] == [job for job in group for _ in "se"]
    assert jobs.get(tomorrow, "queue", "status") == ("fresh", "scheduled")
    assert any(record.job in grouped for record in plant.records(queue="fresh"))


def test_stuck_jobs_come_back_from_a_dead_worker_and_from_a_hung_handler(plant, conn, jobs):
    doomed = plant.worker("v1", "--lease", "500ms")
    orphan = jobs.add("send", {"hang": True})
    wait_until(lambda: plant.records(job=orphan))
    doomed.kill()
    wait_until(lambda: jobs.get(orphan, "lease_expires_at < now()"))
    watcher = Watcher()
    assert plant.run("recover-stuck-jobs", watcher).ok
    assert jobs.get(orphan, "status") == "ready"
    assert "no live worker runs it" in str(watcher.seen)

    plant.worker("v1", "--lease", "2s")
    plant.produce()
    hung = jobs.add("send", {"hang": True})
    wait_until(lambda: plant.records(job=hung))
    conn.execute("update drydock.live_job set claimed_at = claimed_at - interval '2h' where id = %s", [hung])
    assert plant.run("recover-stuck-jobs", running_for="1h").ok
    plant.assert_each_job_finished_once(orphan, hung)
    assert jobs.get(hung, "attempt", "interruptions") == (1, 1)


def test_a_replay_stops_while_the_cause_remains_and_goes_on_once_it_is_fixed(plant, dsn, jobs):
    (plant.folder / "outage").touch()
    plant.worker()
    plant.produce()
    spec = {"kind": "send", "max_attempts": 1}
    dead = jobs.add_all([spec | {"payload": {"fragile": "smtp is down"}}] * 30)
    unrelated = jobs.add_all([spec | {"payload": {"fragile": "no such user"}}] * 3)
    jobs.wait_for_count("dead", 33)

    outcome = plant.run("replay-dead-jobs", queue="default", error="smtp", pause="10ms", batch=10)
    assert (outcome.status, "smtp is down" in outcome.failure.details[0]) == ("stopped", True)
    jobs.wait_for_count("dead", 33)
    assert [len(plant.records("started", job=job)) for job in dead] == [2] * 5 + [1] * 25

    (plant.folder / "outage").unlink()
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    plant.assert_each_job_finished_once(*dead[5:])
    assert {jobs.get(job, "status") for job in (*dead[:5], *unrelated)} == {"dead"}


def test_a_drained_shard_has_run_all_its_jobs_and_takes_no_more(plant, conn):
    plant.worker()
    plant.produce()
    shard = scalar(conn, "select drydock.create_shard('default', now() - interval '1h', now() + interval '1h')")
    schedule = """select drydock.schedule_in_shard(%s, '{"kind": "send", "payload": {}, "delay": "500ms"}')"""
    held = [scalar(conn, schedule, shard) for _ in range(20)]
    assert plant.run("drain-shard", shard=shard).ok
    assert {record.job for record in plant.records("finished")} >= set(held)
    assert scalar(conn, schedule, shard) is None
    plant.assert_each_job_finished_once(*held)
