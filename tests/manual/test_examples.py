"""The manual's examples work."""

from pathlib import Path

import pytest
import typer

from drydock.cli.main import build_app
from drydock.engine.planning.lint import lint
from drydock.gate.description import load_description
from tests.support.manual import (
    blocks,
    check_commands_shown,
    follow_quick_start,
    run_examples,
    runbooks_shown,
    save_titled,
)

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "runbooks" / "manual").rglob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "sql")], ids=lambda page: page.stem)
def test_python_and_sql_run_in_order(page, dsn, cli):
    run_examples(page, cli)


def test_runbooks_pass_lint(tmp_path):
    runbooks = runbooks_shown(PAGES)
    assert runbooks
    for text in runbooks:
        (tmp_path / "example.yaml").write_text(text)
        assert lint(tmp_path / "example.yaml") == []


def test_every_command_and_option_that_is_shown_exists():
    check_commands_shown(PAGES, typer.main.get_command(build_app()))


def test_the_quick_start_ends_on_the_new_version(empty_dsn, cli):
    follow_quick_start(ROOT / "runbooks" / "manual" / "quick-start.md", cli)


def test_the_worked_example_of_a_queue_of_ones_own_is_fenced(conn, cli):
    save_titled(ROOT / "runbooks" / "manual" / "own-queue.md", cli.folder)
    table, claim, _ = (cli.folder / "mail_jobs.sql").read_text().split(";")
    conn.execute(f"{table}; insert into mail_jobs default values")
    cli("install", "--target", "mail.yaml"), cli("function", "disable", "default", "--target", "mail")
    assert not conn.execute(claim).fetchall()
    cli("function", "enable", "default", "--target", "mail")
    assert conn.execute(claim).fetchall()
    assert load_description(cli.folder / "river.yaml").name == "river"
