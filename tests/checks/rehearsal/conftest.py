import pytest

from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.site import Shape
from drydock.checks.rehearsal.matrix import PRELOAD, Extent, Rehearser
from drydock.checks.rehearsal.scenario import scenario_for
from drydock.engine.planning.loader import load_runbook


@pytest.fixture(scope="session")
def fork_server():
    with open_fork_server(PRELOAD) as opened:
        yield opened


@pytest.fixture(scope="session")
def rehearser(server, fork_server):
    return Rehearser(server, fork_server)


@pytest.fixture
def rehearse(rehearser):
    def play(runbook, params=None, sample=None, **extent):
        scenario = scenario_for(load_runbook(runbook), params or {}, sample=sample or Shape())
        return rehearser.rehearse(scenario, Extent(**extent))

    return play
