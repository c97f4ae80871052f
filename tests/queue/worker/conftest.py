import threading

import pytest

from drydock import App
from tests.support.workers import Fleet, Jobs


@pytest.fixture
def app():
    return App()


@pytest.fixture
def jobs(conn):
    return Jobs(conn)


@pytest.fixture
def serve(dsn, conn):
    with Fleet(dsn, conn) as fleet:
        yield fleet


@pytest.fixture
def gate(serve):
    """An event for handlers to wait on. It opens before the workers are stopped."""
    event = threading.Event()
    yield event
    event.set()
