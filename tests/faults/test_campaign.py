"""The short form. `python -m tests.faults` runs the same, and prints its figures."""

import pytest

from tests.faults.campaign import SHORT, run_campaign


@pytest.mark.timeout(900)
def test_every_promise_holds_under_every_kind_of_fault(local_server, tmp_path):
    report = run_campaign(tmp_path, SHORT, seed=1)
    assert report.broken == {}, f"The record and the logs are in {tmp_path}"
    assert min(report.faults.values()) >= 1
    assert min(report.figures["rollouts from enabled"], report.figures["rollouts from disabled"]) >= 1
    assert report.figures["jobs acknowledged"] >= SHORT.jobs
