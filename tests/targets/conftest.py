import pytest

from drydock.db.schema import OPS
from drydock.migrate.install import install
from tests.support.pgflow import install_pgflow


@pytest.fixture(scope="session")
def pgflow_template(server):
    """Gives the name of a template database with that pgflow schema and Drydock's journal."""
    made = {}

    def template(schema):
        if schema not in made:
            name = f"pgflow_{schema.replace('.', '_')}"
            server.drop_database(name)
            dsn = server.create_database(name)
            install_pgflow(dsn, schema)
            install(dsn, [OPS])
            made[schema] = name
        return made[schema]

    return template
