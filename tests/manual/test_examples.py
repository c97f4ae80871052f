"""The manual's examples work."""

import re
from pathlib import Path

import pytest
import typer

from drydock.cli.main import build_app
from drydock.engine.planning.lint import lint
from drydock.gate.description import load_description
from drydock.render.site.references import actions_page
from tests.manual import write_actions
from tests.support.manual import (
    blocks,
    check_commands_shown,
    follow_quick_start,
    run_examples,
    runbooks_shown,
    save_titled,
)

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "runbooks" / "manual"
PAGES = [ROOT / "README.md", *sorted(MANUAL.rglob("*.md"))]


def page_id(page):
    """Such as how-to/django, since two folders may hold the same name."""
    return page.relative_to(MANUAL if page.is_relative_to(MANUAL) else ROOT).with_suffix("").as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "sql")], ids=page_id)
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


def test_the_readme_links_to_every_page_and_to_no_missing_one():
    linked = re.findall(r"\]\((runbooks/[^)#]+\.md)", (ROOT / "README.md").read_text())
    assert set(linked) == {page.relative_to(ROOT).as_posix() for page in MANUAL.rglob("*.md")}


def test_the_actions_reference_is_current():
    is_current = write_actions.PAGE.read_text("utf-8") == actions_page(is_copy=True)
    assert is_current, f"{write_actions.PAGE.name} is stale. Rewrite it with: python -m {write_actions.__name__}"


def test_the_quick_start_ends_on_the_new_version(empty_dsn, cli):
    follow_quick_start(MANUAL / "quick-start.md", cli)


def test_the_worked_example_of_a_queue_of_ones_own_is_fenced(conn, cli):
    save_titled(MANUAL / "how-to" / "own-queue.md", cli.folder)
    table, claim, _ = (cli.folder / "mail_jobs.sql").read_text().split(";")
    conn.execute(f"{table}; insert into mail_jobs default values")
    cli("install", "--target", "mail.yaml"), cli("function", "disable", "default", "--target", "mail")
    assert not conn.execute(claim).fetchall()
    cli("function", "enable", "default", "--target", "mail")
    assert conn.execute(claim).fetchall()
    assert load_description(cli.folder / "river.yaml").name == "river"
