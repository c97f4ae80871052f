from contextlib import ExitStack

import pytest

from tests.gate.own_queue import TABLE, OwnQueue


@pytest.fixture
def bare(dsn, conn, tmp_path):
    conn.execute(TABLE)
    with ExitStack() as stack:
        yield OwnQueue(dsn, conn, tmp_path, stack)


@pytest.fixture
def shop(bare):
    bare.install()
    return bare
