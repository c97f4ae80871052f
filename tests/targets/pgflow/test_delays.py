"""When the deprecation is put off, so that the old workers claim while a drain could not end."""

import contextlib
from datetime import timedelta

import pytest

from drydock.engine.steps.events import StepProgress
from drydock.systems.pgflow.sample.worker import Code
from tests.support.pgflow_site import told
from tests.support.runs import Watcher
from tests.support.waiting import scalar

only_018 = pytest.mark.parametrize("schema", ["0.18"])


def plain_worker(site):
    site.add(code=Code("v1", plain_queue="thumbs"), debounce="6s")
    return site.worker()


def read_a_message(site, worker):
    site.conn.execute("select pgmq.send('thumbs', '{}'::jsonb)")
    (message,) = worker.poll()
    return message


def now(site):
    return scalar(site.conn, "select clock_timestamp()")


def look(site, began=None):
    site.set_enabled(False)
    with site.conn.transaction():
        return site.target.ready_to_deprecate(["emails"], began or now(site))


def test_a_first_attempt_in_a_handler_is_left_to_the_drain(site):
    read_a_message(site, plain_worker(site))
    assert look(site).passed


def test_a_retry_puts_off_only_a_worker_whose_answer_would_not_clear_it(site, schema):
    worker = plain_worker(site)
    worker.retry(read_a_message(site, worker), delay=300)
    check = look(site)
    assert check.passed == (schema == "0.14") and not check.doubts
    assert check.passed or "probably awaits a retry" in check.details[0]


@only_018
def test_a_failure_after_the_wait_began_counts_until_its_last_attempt_has_ended(site):
    worker = plain_worker(site)
    began = now(site)
    worker.retry(read_a_message(site, worker), delay=0)
    assert not look(site, began).passed
    (second_attempt,) = worker.poll()
    check = look(site, began)
    assert not check.passed and "awaits a retry" not in check.details[0]
    worker.finish(second_attempt)
    assert look(site, began).passed


@only_018
def test_a_retry_is_not_waited_for_with_no_worker_left_to_take_it(site):
    worker = plain_worker(site)
    worker.retry(read_a_message(site, worker), delay=300)
    worker.stop()
    assert look(site).passed


@only_018
def test_a_retry_that_outlasts_the_patience_is_left_to_the_drain_which_takes_no_hint_for_proof(site):
    worker = plain_worker(site)
    worker.retry(read_a_message(site, worker), delay=300)
    outcome = site.run(Watcher(during={"drain": worker.heartbeat}), drain_timeout="1s")
    assert not worker.polling and "probably awaits a retry" in told(outcome) and not site.marker.exists()


def test_a_silent_worker_is_waited_for_only_until_it_reports(site):
    site.add(debounce="6s")
    slow, other = site.busy_worker(), site.worker()
    site.age(20)
    other.heartbeat()
    assert look(site).doubts == (str(slow.id)[:8],)
    began = now(site)
    slow.heartbeat()
    site.age(20)  # Its next batch is as long.
    other.heartbeat()
    assert look(site, began - timedelta(seconds=20)).passed


def test_the_only_worker_is_deprecated_however_long_its_batch(site):
    site.add(debounce="6s")
    site.busy_worker()
    site.age(20)
    assert look(site).passed


def test_the_wait_for_a_silent_worker_says_how_to_vouch_and_ends_with_that(site):
    site.add(debounce="6s")
    dead, alive = str(site.busy_worker().id)[:8], site.worker()
    site.age(20)
    alive.heartbeat()

    class Interrupting(Watcher):
        def notify(self, event):
            if isinstance(event, StepProgress):
                assert event.step_id == "deprecate" and f"--vouch {dead}" in event.check.summary
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        site.run(Interrupting())
    alive.heartbeat()
    assert alive.polling
    site.resume({"confirm_timeout": "0"}, vouched=(dead,), during={"drain": alive.heartbeat})
    assert site.marker.exists()
