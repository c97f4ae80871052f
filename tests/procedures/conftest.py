import pytest

from tests.procedures.plant import Plant
from tests.queue.worker.conftest import jobs, serve  # noqa: F401
from tests.render.conftest import psql  # noqa: F401


@pytest.fixture
def plant(dsn, conn, cli):
    with Plant(dsn, conn, cli) as made:
        yield made
