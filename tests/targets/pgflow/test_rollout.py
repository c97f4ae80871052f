"""Whole rollouts, with flows running and the cron job ticking."""

from dataclasses import replace

import pytest

from drydock import engine
from drydock.checks.verify import verify
from drydock.db.errors import InvalidInputError
from drydock.engine.journal.session import Session
from drydock.systems.pgflow.sample.worker import Code, Flow
from tests.support.pgflow_site import V1, told
from tests.support.runs import Watcher
from tests.support.waiting import scalar, wait_until

STEPPED = Flow("stepped", {"first": [], "second": ["first"]}, queue_per_step=True)
only_018 = pytest.mark.parametrize("schema", ["0.18"])


def versions_run(hosting):
    hosting.raise_if_broken()
    return {each.version for each in hosting.handled}


def test_without_a_fence_the_old_code_comes_back(site):
    site.add()
    with site.hosting() as hosting:
        wait_until(lambda: versions_run(hosting))
        site.conn.execute("update pgflow.workers set deprecated_at = now()")
        deprecated = len(hosting.workers)
        wait_until(lambda: len(hosting.workers) > deprecated)  # The deploy takes at least this long.
        site.marker.touch()
        deployed_at = scalar(site.conn, "select clock_timestamp()")
        wait_until(lambda: any(each.version == "v1" and each.started_at > deployed_at for each in hosting.handled))


def test_with_drydock_it_does_not_and_every_flow_completes(site):
    site.add()
    with site.hosting() as hosting:
        wait_until(lambda: versions_run(hosting))
        # The deploy outlasts the debounce, so the cron job has every chance to start the old code.
        outcome = site.run(deploy=f"sleep 1.5; touch {site.marker}")
        assert outcome.ok, outcome
        wait_until(lambda: "v2" in versions_run(hosting))
        hosting.traffic = False
        wait_until(lambda: scalar(site.conn, "select bool_and(status = 'completed') from pgflow.runs"))
        with Session(site.dsn, "pgflow") as session:
            assert [finding for finding in verify(session) if finding.fails] == []
    deploy_began = scalar(site.conn, "select started_at from drydock_ops.steps where id = 'deploy'")
    assert all(each.finished_at < deploy_began for each in hosting.handled if each.version == "v1")
    assert len({each.task for each in hosting.handled}) == len(hosting.handled)
    assert site.enabled()
    assert scalar(site.conn, "select status from drydock_ops.steps where id = 'retire'") == "skipped"


def test_a_function_found_disabled_stays_disabled(site):
    site.add()
    with site.hosting() as hosting:
        wait_until(lambda: versions_run(hosting))
        site.set_enabled(False)
        assert site.run().ok
    assert site.marker.exists() and not site.enabled()
    assert versions_run(hosting) == {"v1"} and not any(worker.polling for worker in hosting.workers)
    assert site.tick() == []


@only_018
def test_a_flow_with_a_queue_per_step_rolls_out_together(site):
    for step in STEPPED.steps:
        site.add(step, Code("v1", STEPPED, step))
    with site.hosting() as hosting:
        wait_until(lambda: {each.function for each in hosting.handled} == {"first", "second"})
        partial = engine.preview("update-workers", site.params(function="first"), dsn=site.dsn, target="pgflow")
        assert any("function=flow:stepped" in warning for warning in partial.warnings)
        site.set_enabled(False, "second")
        fenced = []
        watcher = Watcher(before={"deprecate": lambda: fenced.extend(map(site.enabled, STEPPED.steps))})
        assert site.run(watcher, function="flow:Stepped").ok
    assert fenced == [False, False]
    assert (site.enabled("first"), site.enabled("second")) == (True, False)
    assert [(each.function, each.code.version) for each in hosting.workers if each.polling] == [("first", "v2")]
    with pytest.raises(InvalidInputError, match=r"no flow named steped\. Did you mean stepped"):
        site.run(function="flow:steped")


@only_018
def test_a_flow_is_not_confirmed_while_one_of_its_queues_has_no_worker(site):
    site.add("first", Code("v1", STEPPED, "first"))
    site.worker("first")
    check = site.target.confirmed("first", None, scalar(site.conn, "select now() - interval '1 minute'"))
    assert not check.passed and "no live worker on queue stepped__second" in check.summary


def test_a_cron_job_that_is_off_is_warned_of_and_diagnosed(site):
    site.add()
    site.conn.execute("update cron.job set active = false")
    plan = engine.preview("update-workers", site.params(version="v2"), dsn=site.dsn, target="pgflow")
    assert any("pgflow_ensure_workers is not active" in warning for warning in plan.warnings)
    assert "Version v2 cannot be checked: pgflow has no version labels." in plan.warnings
    site.conn.execute("delete from cron.job")
    said = told(site.run(confirm_timeout="0"))
    assert "last_invoked_at is never" in said and "pgflow_ensure_workers does not exist" in said


@pytest.mark.parametrize("writes", [[False], [True, False]], ids=["disabled again", "changed and changed back"])
@pytest.mark.parametrize("step", ["drain", "restore"])
def test_a_write_in_raw_sql_to_a_fenced_function_is_not_overwritten(site, writes, step):
    site.add()
    outcome = site.run(Watcher(before={step: lambda: [site.set_enabled(value) for value in writes]}))
    assert (
        outcome.failure.step_id == {"drain": "deploy"}.get(step, step) and "--changed keep" in outcome.failure.choices
    )
    assert site.marker.exists() == (step == "restore")
    assert site.resume(changed="keep").ok and not site.enabled()


def test_a_later_write_of_pgflows_does_not_hide_an_operators(site):
    site.add(code=replace(V1, ignores_handshake=True), debounce="6s")
    first = site.worker()
    site.run_to_drain()
    site.set_enabled(False)
    assert not site.drains()
    late = site.worker()
    assert not site.drains()
    first.stop(), late.stop()
    assert not site.drains() and "--changed keep" in site.last.failure.choices
