"""What pgflow's own worker and Supabase do: whole batches, instances that are reused, and starts that overtake."""

import re
from dataclasses import replace

import pytest

from drydock import engine
from drydock.engine.steps.events import StepProgress
from drydock.systems.pgflow.sample.worker import Code, StandInWorker
from tests.support.pgflow_site import V1, told
from tests.support.runs import Watcher
from tests.support.waiting import scalar, wait_until

THUMBS = Code("v1", plain_queue="thumbs")
only_014 = pytest.mark.parametrize("schema", ["0.14"])


def read_a_message(site):
    worker = site.worker()
    site.conn.execute("select pgmq.send('thumbs', '{}'::jsonb)")
    (message,) = worker.poll()
    return worker, message


def requeue(site):
    site.age(100)
    assert scalar(site.conn, "select pgflow.requeue_stalled_tasks()") == 1


class Waiting(Watcher):
    """Calls `look` each time that the deprecation is put off."""

    def __init__(self, look, **answers):
        super().__init__(**answers)
        self.look = look

    def notify(self, event):
        super().notify(event)
        if isinstance(event, StepProgress) and event.step_id == "deprecate":
            self.look()


@pytest.mark.parametrize("pgmq_has_read_times", [True, False])
def test_a_retry_holds_no_worker_that_answers_between_batches(site, schema, pgmq_has_read_times):
    site.add(code=THUMBS, debounce="6s")
    worker, message = read_a_message(site)
    worker.retry(message, delay=300)
    if not pgmq_has_read_times:
        site.conn.execute("alter table pgmq.q_thumbs drop column last_read_at")
    site.run_to_drain()
    worker.heartbeat()
    assert site.drains() == (schema == "0.14"), "a later worker answers while its handlers run"


@pytest.mark.parametrize("schema", ["0.18"])
def test_a_later_worker_goes_on_claiming_until_the_retries_that_it_had_are_over(site):
    site.add(code=THUMBS, debounce="6s")
    worker, message = read_a_message(site)
    worker.retry(message, delay=0)
    newer = []

    def retry_and_take_another():
        worker.heartbeat()
        assert worker.polling
        worker.finish(worker.poll()[0])
        site.conn.execute("select pgmq.send('thumbs', '{}'::jsonb)")
        newer.extend(worker.poll())

    operator = Waiting(retry_and_take_another, during={"drain": lambda: (worker.finish(*newer), worker.heartbeat())})
    site.run(operator, drain_timeout="20s", confirm_timeout="0")
    assert site.marker.exists()


@only_014
def test_a_message_is_waited_for_while_its_worker_is_deep_in_a_batch(site):
    site.add(code=replace(THUMBS, handler=1000, heartbeat=0), debounce="6s")
    worker, message = read_a_message(site)
    site.run_to_drain()
    worker.move()
    site.conn.execute("update pgmq.q_thumbs set enqueued_at = enqueued_at - interval '100s'")
    site.age(100)
    assert not site.drains() and "message 1 of queue thumbs" in told(site.last)
    worker.retry(message, delay=300)
    worker.move()
    assert site.drains()


@only_014
def test_an_earlier_requeue_holds_no_worker_that_has_reported_since(site):
    site.add(debounce="6s")
    worker = site.busy_worker()
    requeue(site)
    worker.finish(worker.running[0])
    worker.finish(worker.poll()[0])
    worker.heartbeat()
    site.run_to_drain()
    worker.heartbeat()
    assert site.drains()


def test_a_silent_workers_handler_ends_with_the_workers_lifetime(site):
    site.add(debounce="6s")
    site.busy_worker()  # It is two minutes old.
    requeue(site)
    site.age(190)
    site.run_to_drain()
    site.age(11)
    assert site.drains()


def test_a_platform_that_lets_workers_live_longer_is_not_taken_for_supabase(site):
    site.add(debounce="6s")
    site.busy_worker()
    site.conn.execute("update pgflow.workers set started_at = started_at - interval '1 hour'")
    site.age(400)
    site.run_to_drain()


def test_a_worker_that_says_it_has_stopped_may_still_be_in_a_handler(site):
    site.add(debounce="6s")
    site.busy_worker().stop()
    site.run_to_drain()
    site.age(61)
    assert site.drains()


def test_live_workers_claim_while_a_dead_ones_handler_is_waited_out(site):
    site.add(debounce="6s")
    site.busy_worker()
    requeue(site)
    alive = site.worker()
    alive.finish(alive.poll()[0])
    site.conn.execute("update pgflow.workers set started_at = now() - interval '90s' where worker_id = %s", [alive.id])
    claiming = []

    def time_passes():
        site.age(110)
        alive.heartbeat()
        claiming.append(alive.polling)

    site.run(Waiting(time_passes, during={"drain": alive.heartbeat}), drain_timeout="20s", confirm_timeout="0")
    assert len(claiming) >= 2 and all(claiming) and site.marker.exists()


@only_014
def test_a_quick_start_does_not_answer_for_the_slow_one_that_it_overtook(site):
    site.add()
    hosting = site.hosting()
    hosting.cold_starts = [7.5, 0]
    with hosting:
        wait_until(lambda: hosting.requests >= 2)
        outcome = site.run()
        wait_until(lambda: sum(worker.code.version == "v1" for worker in hosting.workers) >= 2)
        assert outcome.ok, outcome
        assert site.stop_in_claims(hosting) > 0
        assert {worker.code.version for worker in hosting.workers if worker.polling} == {"v2"}


@pytest.mark.parametrize("registers", [True, False])
def test_a_start_that_pgflow_did_not_invoke_is_waited_for_once_it_has_shown_itself(site, registers):
    site.add(code=replace(V1, ignores_handshake=True), debounce="6s")
    site.worker().stop()
    site.conn.execute("select pgflow.track_worker_function('emails')")  # A direct request, which is slow to compile.
    assert "emails began to start" in told(site.run_to_drain())
    if registers:
        late = StandInWorker(site.conn, "emails", site.old["emails"])
        late.register(), late.stop()
    site.age(13)
    assert site.drains() == registers
    if not registers:
        site.age(48)
        assert site.drains()


@only_014
def test_a_start_that_shows_itself_during_the_deploy_keeps_the_fence_up(site):
    site.add(debounce="6s")
    operator = Watcher(during={"deploy": lambda: site.conn.execute("select pgflow.track_worker_function('emails')")})
    outcome = site.run(operator, confirm_timeout="0")
    assert "emails began to start" in told(outcome) and not site.enabled()


@only_014
def test_a_worker_goes_on_claiming_while_a_request_that_it_may_have_taken_is_waited_out(site):
    site.add(debounce="6s")
    worker = site.worker()
    site.age(7)
    assert site.tick()
    claiming = []

    def time_passes():
        site.age(31)
        worker.heartbeat()
        claiming.append(worker.polling)

    site.run(Waiting(time_passes, during={"drain": worker.heartbeat}), drain_timeout="20s", confirm_timeout="0")
    assert claiming == [True, True] and site.marker.exists()


@only_014
def test_a_rollback_stops_the_bad_code_first_and_then_waits_for_starts(site):
    site.add(debounce="6s")
    worker = site.worker()
    site.age(7)
    site.tick()
    operator = Watcher(during={"drain": worker.heartbeat})
    outcome = engine.run("rollback", site.params(drain_timeout="1s"), operator=operator, dsn=site.dsn, target="pgflow")
    assert not worker.polling and "may be starting" in told(outcome) and not site.marker.exists()


@only_014
def test_the_only_start_since_a_rollout_is_not_waited_out(site):
    site.add(debounce="1 minute")
    site.conn.execute("update pgflow.worker_functions set created_at = 'yesterday', updated_at = 'yesterday'")
    site.run(confirm_timeout="0")
    engine.abort(operator=Watcher(), dsn=site.dsn)
    site.marker.unlink()
    assert site.tick()
    StandInWorker(site.conn, "emails", V1).start()
    assert "emails was invoked" not in told(site.run_to_drain())


@pytest.mark.parametrize("registers", [True, False])
def test_a_start_that_nobody_watched_is_not_someone_elses_write(site, registers):
    site.add(code=replace(V1, ignores_handshake=True))
    first = site.worker()
    site.run_to_drain()
    first.stop()
    last_look = (
        "update drydock_ops.target_notes set data = jsonb_set(data, '{seen,at}', to_jsonb(now() - %s::interval))"
    )
    site.conn.execute(last_look, ["1 hour"])
    site.conn.execute("select pgflow.track_worker_function('emails')")
    if registers:
        # Whoever locks the row wipes out the mark that the worker's write left.
        site.conn.execute("select from pgflow.worker_functions for update")
        late = StandInWorker(site.conn, "emails", site.old["emails"])
        late.register()
        late.stop()
    assert site.resume({"drain_timeout": "1m"}).failure.step_id == "confirm" and site.enabled()


@only_014
@pytest.mark.parametrize(("change", "answer"), [("enabled = false", "keep"), ("updated_at = now()", "overwrite")])
def test_a_write_that_may_be_a_persons_is_asked_about_before_the_deploy(site, change, answer):
    site.add(code=replace(V1, ignores_handshake=True))
    first = site.worker()
    site.run_to_drain()
    first.stop()
    late = StandInWorker(site.conn, "emails", site.old["emails"])
    late.start(), late.stop()
    site.conn.execute(f"update pgflow.worker_functions set {change}")
    assert "--changed keep" in site.resume({"drain_timeout": "1m"}).failure.choices and not site.marker.exists()
    assert site.drains(changed=answer) and site.enabled() == (answer == "overwrite")


@pytest.mark.parametrize("runbook", ["update-workers", "restart-workers", "rollback"])
def test_a_failure_speaks_only_of_what_pgflow_has(site, runbook):
    site.add()
    params = {"function": "emails"} if runbook == "restart-workers" else site.params()
    outcome = engine.run(runbook, params | {"confirm_timeout": "0"}, operator=Watcher(), dsn=site.dsn, target="pgflow")
    assert outcome.failure.step_id == "confirm"
    assert not re.search("label|retire|supervisor|version", told(outcome) + outcome.failure.guidance)
