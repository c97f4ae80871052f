from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from drydock.db.connect import connect
from tests.sql.protocol import Queue


@pytest.fixture
def q(conn):
    return Queue(conn)


@pytest.fixture
def background():
    with ThreadPoolExecutor(16) as pool:
        yield pool.submit


@pytest.fixture
def session(dsn, background):
    """Opens further connections. They close before `background` waits, so a failed test leaves no call blocked."""
    with ExitStack() as stack:

        def open_session():
            connection = connect(dsn, purpose="test")
            stack.callback(connection.close)
            return Queue(connection)

        yield open_session
