"""The twelve ways in which the procedure goes wrong by hand, numbered as in the manual."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.systems.pgflow.sample.worker import Code, Flow, StandInWorker
from tests.support.pgflow_site import FLOW, V1, told
from tests.support.runs import Watcher
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by

BEFORE_HANDSHAKES = replace(V1, ignores_handshake=True)
PAST_A_HANDLERS_BOUND = 500


def report_if_free(worker):
    if not worker.is_in_batch:
        worker.heartbeat()


def test_01_a_start_under_way_is_waited_for(site):
    site.add(code=BEFORE_HANDSHAKES, debounce="6s")
    (invocation,) = site.tick()
    assert "emails was invoked" in told(site.run_to_drain())
    late = StandInWorker(site.conn, "emails", BEFORE_HANDSHAKES)
    assert late.start(invocation)
    assert not site.drains()
    late.heartbeat()
    assert not late.polling
    assert not site.drains() and "another may follow" in told(site.last)
    site.age(61)
    assert site.drains()


def test_01_a_slow_start_never_outlives_a_rollout(site):
    site.add(code=replace(BEFORE_HANDSHAKES, cold_start=0.8))
    with site.hosting() as hosting:
        wait_until(lambda: scalar(site.conn, "select last_invoked_at from pgflow.worker_functions"))
        outcome = site.run()
    # The old worker wrote to the fenced row as it started, and that was not taken for an operator's change.
    assert outcome.ok, outcome
    assert hosting.workers[0].code.version == "v1"
    assert {worker.code.version for worker in hosting.workers if worker.polling} == {"v2"}


@pytest.mark.parametrize("schema", ["0.18"])
def test_01_a_pending_handshake_is_dismissed(site):
    site.add()
    site.worker().stop()
    (invocation,) = site.tick()
    assert site.run(confirm_timeout="0").failure.step_id == "confirm"
    assert site.enabled() and not StandInWorker(site.conn, "emails", V1).start(invocation)
    site.age(2)
    assert len(site.tick()) == 1, "the replacement must not wait for the reservation to expire"


def test_02_a_worker_that_looks_gone_is_waited_for(site):
    site.add(debounce="6s")
    worker = site.worker()
    site.age(7)
    assert "1 worker may still be polling" in told(site.run_to_drain())
    worker.heartbeat()
    assert site.drains()


def test_02_silence_has_a_longer_rule(site):
    site.add(debounce="6s")
    site.worker()
    site.age(13)
    site.run_to_drain()
    site.age(48)
    assert site.drains()


def test_03_what_a_deprecated_worker_claims_is_waited_for(site):
    site.add(debounce="6s")
    worker = site.worker()
    site.run_to_drain()
    site.start_flow()
    (task,) = worker.poll()
    worker.heartbeat()
    assert not site.drains() and "task Greet.draft[0]" in told(site.last)
    worker.finish(task)
    assert site.drains()


def test_04_a_plain_queues_handler_is_waited_for(site):
    site.add(code=Code("v1", plain_queue="Thumbs", visibility=0), debounce="6s")
    worker = site.worker()
    site.conn.execute("select pgmq.send('Thumbs', '{}'::jsonb)")
    (message,) = worker.poll()
    site.run_to_drain()
    report_if_free(worker)
    assert not site.drains() and "message 1 of queue thumbs" in told(site.last)
    worker.finish(message)
    worker.heartbeat()
    assert site.drains()


def test_05_a_requeued_tasks_handler_may_still_run(site):
    site.add(debounce="6s")
    worker = site.busy_worker()
    site.run_to_drain()
    report_if_free(worker)
    site.age(100)
    assert scalar(site.conn, "select pgflow.requeue_stalled_tasks()") == 1
    assert not site.drains() and "was requeued" in told(site.last)
    site.age(PAST_A_HANDLERS_BOUND)
    assert site.drains()


def test_05_so_may_that_of_a_task_whose_run_has_failed(site):
    site.add(code=Code("v1", Flow("pair", {"left": [], "right": []})), debounce="6s")
    site.conn.execute("update pgflow.flows set opt_max_attempts = 1")
    worker = site.busy_worker()
    site.run_to_drain()
    worker.heartbeat()
    failing, sibling = worker.running
    site.conn.execute("select from pgflow.fail_task(%s, %s, %s::integer, 'broken')", failing.task)
    assert not site.drains() and f"task pair.{sibling.task[1]}[0]" in told(site.last)
    worker.stop()
    site.age(61)
    assert site.drains()


def test_06_an_operator_can_vouch_for_a_dead_worker(site):
    site.add(debounce="6s")
    name = str(site.busy_worker().id)[:8]
    site.run_to_drain()
    assert not site.drains(vouched=(name,)), "a worker that was just heard from is not in doubt"
    site.age(20)
    assert not site.drains(vouched=("another",)) and f"--vouch {name}" in site.last.failure.choices
    assert site.drains(vouched=(name,))
    assert scalar(site.conn, "select message from drydock_ops.events where kind = 'vouched'").endswith(f"{name}.")


def test_06_a_task_that_is_stalled_for_good_does_not_block_for_ever(site):
    site.add(debounce="6s")
    site.busy_worker()
    site.conn.execute("update pgflow.step_tasks set requeued_count = 3")
    site.age(100)
    site.conn.execute("select pgflow.requeue_stalled_tasks()")
    assert (
        scalar(site.conn, "select status from pgflow.step_tasks where permanently_stalled_at is not null") == "started"
    )
    site.run_to_drain()
    site.age(PAST_A_HANDLERS_BOUND)
    assert site.drains()


def test_07_a_direct_request_during_the_deploy_stops_the_restore(site):
    site.add(code=BEFORE_HANDSHAKES)
    intruder = StandInWorker(site.conn, "emails", BEFORE_HANDSHAKES)
    outcome = site.run(Watcher(during={"deploy": intruder.start}))
    assert outcome.failure.step_id == "restore" and "1 worker got past the fence" in told(outcome)
    assert not site.enabled()
    with site.hosting() as hosting:
        assert site.resume(during={"drain": intruder.heartbeat}, changed="overwrite").ok
    assert not intruder.polling and {worker.code.version for worker in hosting.workers} == {"v2"}
    assert site.marker.read_text() == "shipped\n"


@pytest.mark.parametrize("schema", ["0.18"])
def test_07_a_running_process_is_refused_and_one_that_returns_is_doubted(site):
    site.add(code=replace(V1, is_process=True), debounce="6s")
    worker = site.worker()
    with pytest.raises(InvalidInputError, match="runs as a process, which pgflow cannot fence"):
        site.run()
    worker.stop()
    restarted = StandInWorker(site.conn, "emails", site.old["emails"])
    assert site.run(Watcher(during={"deploy": restarted.start}), confirm_timeout="0").failure.step_id == "confirm"
    site.conn.execute("update pgflow.workers set started_at = started_at - interval '3 seconds'")
    outcome = site.resume(during={"confirm": restarted.heartbeat})
    assert "started before the deploy ended" in told(outcome)
    assert site.resume(during={"confirm": restarted.heartbeat}, vouched=(str(restarted.id)[:8],)).ok


def test_08_a_tick_that_overlaps_the_fence_is_seen(site, schema):
    site.add(debounce="6s")
    site.worker().stop()
    with connect(site.dsn) as cron, connect(site.dsn) as observer, ThreadPoolExecutor() as pool:
        ticks = []

        def tick_behind_the_fences_lock():
            cron.execute("begin")
            ticks.append(pool.submit(cron.execute, "select from pgflow.ensure_workers()"))
            wait_until(lambda: scalar(observer, "select pg_blocking_pids(%s)", cron.info.backend_pid))

        run = pool.submit(
            site.run, Watcher(during={"fence": tick_behind_the_fences_lock}), drain_timeout="0", confirm_timeout="0"
        )
        invoked = wait_until(lambda: ticks)[0].result().rowcount
        if invoked:
            wait_until_blocked_by(observer, cron)
        cron.execute("commit")
        outcome = run.result()
    if schema == "0.18":
        assert not invoked and site.marker.exists()
    else:
        assert invoked and not site.marker.exists() and "A worker may be starting" in told(outcome)


def test_09_a_mistyped_function_is_refused(site):
    site.add()
    with pytest.raises(InvalidInputError, match=r"no worker function named email\. Did you mean emails"):
        site.run(function="email")
    assert scalar(site.conn, "select count(*) from drydock_ops.runs") == 0


def test_10_another_function_on_the_queue_is_refused(site):
    for name in ("emails", "spare"):
        site.add(name)
        site.worker(name).stop()
    with pytest.raises(InvalidInputError, match=r"also served by spare.*function=emails,spare"):
        site.run()
    assert site.enabled()
    site.set_enabled(False, "spare")
    site.run(confirm_timeout="0")
    assert site.marker.exists()


def test_11_a_worker_that_has_just_stopped_confirms_nothing(site):
    site.add()

    def start_and_stop():
        site.worker(version="v2").stop()

    outcome = site.run(Watcher(before={"confirm": start_and_stop}), confirm_timeout="0")
    assert "emails has no live worker" in told(outcome) and "stopped" in told(outcome)


def test_12_a_changed_flow_shape_is_diagnosed(site, schema):
    site.add()
    assert site.run(confirm_timeout="0").failure.step_id == "confirm"
    changed = Code("v2", replace(FLOW, steps={"draft": []}))
    (invocation,) = site.tick()
    assert not StandInWorker(site.conn, "emails", changed).start(invocation)
    said = told(site.resume())
    assert "A changed flow shape" in said and "pgflow_ensure_workers exists and is active" in said
    assert ("Flow shape mismatch" in said) == (schema == "0.18")
