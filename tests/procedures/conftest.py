import pytest

from tests.procedures.plant import Plant
from tests.render.conftest import psql  # noqa: F401
from tests.support.workers import Fleet, Jobs


@pytest.fixture
def plant(dsn, conn, cli):
    with Plant(dsn, conn, cli) as made:
        yield made


@pytest.fixture
def jobs(conn):
    return Jobs(conn)


@pytest.fixture
def serve(dsn, conn):
    with Fleet(dsn, conn) as fleet:
        yield fleet
