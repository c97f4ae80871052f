import pytest

from drydock.checks.fleet.native import NativeFleet
from drydock.checks.fleet.nursery import open_nursery


@pytest.fixture(scope="session")
def nursery():
    with open_nursery([NativeFleet.__module__]) as opened:
        yield opened
