import pytest

from tests.support.pgflow import FILES_BY_SCHEMA
from tests.support.pgflow_site import Site


@pytest.fixture(params=FILES_BY_SCHEMA)
def schema(request):
    return request.param


@pytest.fixture
def dsn(new_database, pgflow_template, schema):
    return new_database(pgflow_template(schema))


@pytest.fixture
def site(dsn, conn, tmp_path):
    return Site(dsn, conn, tmp_path)
