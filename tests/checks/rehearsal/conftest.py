import pytest

from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.site import Shape
from drydock.checks.rehearsal.matrix import PRELOAD, Extent, Stage
from drydock.checks.rehearsal.scenario import script_for
from drydock.engine.planning.loader import load_runbook


@pytest.fixture(scope="session")
def fork_server():
    with open_fork_server(PRELOAD) as opened:
        yield opened


@pytest.fixture(scope="session")
def stage(server, fork_server):
    return Stage(server, fork_server)


@pytest.fixture
def rehearse(stage):
    def play(runbook, params=None, sample=None, **extent):
        script = script_for(load_runbook(runbook), params or {}, sample=sample or Shape())
        return stage.rehearse(script, Extent(**extent))

    return play
