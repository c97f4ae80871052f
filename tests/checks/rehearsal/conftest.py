import pytest

from drydock.checks.fleet.nursery import open_nursery
from drydock.checks.fleet.site import Shape
from drydock.checks.rehearsal.script import script_for
from drydock.checks.rehearsal.stage import PRELOAD, Extent, Stage
from drydock.engine.loader import load_runbook


@pytest.fixture(scope="session")
def nursery():
    with open_nursery(PRELOAD) as opened:
        yield opened


@pytest.fixture(scope="session")
def stage(server, nursery):
    return Stage(server, nursery)


@pytest.fixture
def rehearse(stage):
    def play(runbook, params=None, sample=None, **extent):
        script = script_for(load_runbook(runbook), params or {}, sample=sample or Shape())
        return stage.rehearse(script, Extent(**extent))

    return play
