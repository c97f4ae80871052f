"""The rendered script, run by the real psql, on a database without Drydock's journal."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from drydock.systems.pgflow.sample.worker import Code
from tests.render.conftest import Psql
from tests.support.pgflow_site import V1
from tests.support.waiting import scalar, wait_until


@pytest.fixture
def by_hand(site, local_server, tmp_path):
    site.conn.execute("drop schema drydock_ops cascade")
    site.conn.execute("create schema drydock_ops create table target_notes (subject text, data jsonb)")  # For `age`.
    psql = Psql(local_server.bindir / "psql", site.dsn, tmp_path)
    return lambda **options: psql("update-workers", target="pgflow", **site.params(**options))


def test_it_rolls_out_and_keeps_a_disabled_function_disabled(site, by_hand):
    site.add()
    site.add("thumbs", Code("v1", plain_queue="thumbs"))
    with site.hosting() as hosting:
        wait_until(lambda: len({each.function for each in hosting.handled}) == 2)
        site.set_enabled(False, "thumbs")
        assert "function thumbs has enabled = false" in by_hand(function="emails,thumbs")
    assert {(worker.function, worker.code.version) for worker in hosting.workers if worker.polling} == {
        ("emails", "v2")
    }
    assert (site.enabled(), site.enabled("thumbs")) == (True, False)


def test_its_drain_waits_for_what_the_engines_does(site, by_hand):
    def drain():
        said = by_hand(function="emails,thumbs", drain_timeout="0", confirm_timeout="0", ok=False)
        site.conn.execute("update pgflow.worker_functions set enabled = true")
        return said

    site.add(code=replace(V1, ignores_handshake=True), debounce="6s")
    site.add("thumbs", Code("v1", plain_queue="thumbs"), debounce="6s")
    site.tick()
    assert "may be starting" in drain()
    worker, plain = site.busy_worker(), site.worker("thumbs")
    site.conn.execute("select pgmq.send('thumbs', '{}'::jsonb)")
    (message,) = plain.poll()
    said = drain()
    assert all(
        words in said for words in (f"{str(worker.id)[:8]}: it has not answered", "task Greet.draft", "message 1")
    )
    assert "set enabled = true where function_name = 'emails'" in said
    plain.finish(message)
    site.age(100)
    assert scalar(site.conn, "select pgflow.requeue_stalled_tasks()") == 1
    assert "task Greet.draft" in drain() and not site.marker.exists()
    site.age(500)
    assert "emails has no live worker" in drain() and site.marker.exists()


@pytest.mark.parametrize("schema", ["0.18"])
def test_it_refuses_what_the_fence_cannot_hold(site, by_hand):
    site.add()
    site.add("spare", replace(V1, is_process=True), debounce="6s")
    site.worker(), site.worker("spare")
    assert "also served by spare" in by_hand(ok=False)
    assert "spare runs as a process" in by_hand(function="emails,spare", ok=False)
    assert site.enabled() and site.enabled("spare")


@pytest.mark.parametrize("schema", ["0.14"])
def test_a_retry_does_not_hold_it(site, by_hand):
    site.add(code=Code("v1", plain_queue="thumbs"))
    worker = site.worker()
    site.conn.execute("select pgmq.send('thumbs', '{}'::jsonb)")
    worker.retry(worker.poll()[0], delay=300)
    with site.hosting(traffic=False) as hosting:
        hosting.adopt(worker)
        assert "update-workers is done" in by_hand(drain_timeout="30s")


@pytest.mark.parametrize("schema", ["0.14"])
def test_it_waits_for_a_start_that_was_overtaken_and_takes_its_write_for_pgflows(site, by_hand):
    site.add()
    hosting = site.hosting()
    hosting.cold_starts = [7.5, 0]
    with hosting:
        wait_until(lambda: hosting.requests >= 2)
        assert "update-workers is done" in by_hand()
        wait_until(lambda: sum(worker.code.version == "v1" for worker in hosting.workers) >= 2)
        assert site.stop_in_claims(hosting) > 0


def test_it_does_not_deploy_after_a_persons_write(site, by_hand):
    site.add(debounce="6s")
    worker = site.worker()
    with ThreadPoolExecutor() as pool:
        script = pool.submit(by_hand, ok=False)
        wait_until(lambda: scalar(site.conn, "select deprecated_at from pgflow.workers"))
        site.conn.execute("update pgflow.worker_functions set enabled = false, updated_at = now() - interval '1 hour'")
        worker.heartbeat()
        assert "someone else has changed function emails" in script.result()
    assert not site.marker.exists()
