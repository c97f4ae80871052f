import json
import sysconfig
from pathlib import Path

import pytest

from drydock.migrate.reading.folder import read_folder
from drydock.migrate.reading.lint import lint
from tests.migrate.conftest import Project
from tests.support.manual import save_titled
from tests.support.waiting import unavailable


@pytest.fixture
def findings(tmp_path):
    if not Path(sysconfig.get_path("scripts"), "squawk").exists():
        unavailable("squawk is not installed")

    def run(text):
        Project(tmp_path, None, None).write({"1_a.sql": text})
        return [(each.line, each.rule) for each in lint(tmp_path, [each.up for each in read_folder(tmp_path)])]

    return run


@pytest.mark.parametrize(
    "text",
    [
        "create table a (id serial primary key, n varchar(9)); create index on a (n);",
        "alter table t add c text; create index concurrently i on t (c);",
        "begin; alter table t add c text; commit;",
        "-- drydock:contract versions=v1\nalter table t drop c;",
        "-- migrate:up\nalter table t add c text;\n-- migrate:down\nalter table t drop c;",
        "-- squawk-ignore require-concurrent-index-creation\ncreate index i on t (c);",
    ],
)
def test_safe_files_pass(findings, text):
    assert findings(text) == []


def test_the_manuals_files_pass(findings, cli):
    save_titled(Path(__file__).parents[3] / "runbooks/manual/how-to/migrate.md", cli.folder)
    assert "0 findings in 4 files" in cli("migrate", "lint", "db").stdout


def test_a_contract_excuses_neither_a_lock_nor_dropping_the_database(findings):
    text = "-- drydock:contract versions=v1\ndrop view v;\ndrop index i;\ndrop database d;"
    assert findings(text) == [(3, "require-concurrent-index-deletion"), (4, "ban-drop-database")]


def test_blocking_ddl_is_reported_at_its_line(findings, cli, tmp_path):
    text = "\\restrict k\ncopy t from stdin;\nit's é\n\\.\ncreate index i on t (c);\nalter table t drop c;"
    assert findings(text) == [(5, "require-concurrent-index-creation"), (6, "ban-drop-column")]
    assert len(json.loads(cli("migrate", "lint", tmp_path, "--json", expect=1).stdout)["findings"]) == 2
    assert "0 findings in 0 files" in cli("migrate", "lint", tmp_path, "--after", "1").stdout
