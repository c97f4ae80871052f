"""The guides for Django and FastAPI, followed from an empty folder."""

from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL

from drydock.db.connect import connect
from tests.support.manual import FENCE, save_titled
from tests.support.waiting import scalar

HOW_TO = Path(__file__).parents[2] / "runbooks" / "manual" / "how-to"


@pytest.fixture
def follow(cli, empty_dsn):
    def run(page, env):
        """Files are written and commands run in the page's order."""
        steps = [
            f"cat > {title} <<'FILE'\n{text}FILE\n" if title else text
            for _, language, title, text in FENCE.findall((HOW_TO / page).read_text())
            if title or language == "sh"
        ]
        script = f"trap 'kill $! 2>/dev/null || true' EXIT\n{''.join(steps)}wait"
        process = cli.spawn(["bash", "-ec", script], env={"DRYDOCK_DSN": ""} | env)
        assert process.wait(170) == 0, process.output
        assert "1 passed" in process.output and "1 worker of v2" in process.output

    return run


def test_django(follow, empty_dsn):
    given = conninfo_to_dict(empty_dsn)
    env = {f"PG{name.upper()}": given[name] for name in ("host", "port", "user", "password") if name in given}
    follow("django.md", env | {"PGDATABASE": given["dbname"]})
    with connect(empty_dsn) as conn:
        assert scalar(conn, "select count(*) from shop_receipt") == 1
        # The page's test ran on a database of its own.
        assert scalar(conn, "select last_value from shop_order_id_seq") == 1


def test_fastapi(follow, empty_dsn):
    given = conninfo_to_dict(empty_dsn)
    place = {"host": given["host"], "port": given["port"]}
    url = URL.create("postgresql+asyncpg", given["user"], given.get("password"), database=given["dbname"], query=place)
    follow("fastapi.md", {"DATABASE_URL": url.render_as_string(hide_password=False)})
    with connect(empty_dsn) as conn:
        assert scalar(conn, "select (select count(*) from receipts) + (select count(*) from drydock.jobs)") == 0


def test_the_example_of_testing_passes(cli):
    save_titled(HOW_TO / "test-an-app.md", cli.folder)
    process = cli.spawn(["pytest", "-W", "error", "-p", "no:django"])
    assert process.wait() == 0 and "2 passed" in process.output, process.output
