"""The manual's examples work. A block after the line `<!-- not run -->` is left out."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

from drydock.cli.main import build_app
from drydock.engine.lint import lint

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "runbooks" / "manual").glob("*.md"))]
FENCE = re.compile(r'^(<!-- not run -->\n+)?```(\w+)(?: title="(.*?)")?.*\n((?:.*\n)*?)```$', re.MULTILINE)

RUN_IN_ORDER = """
import json, os, sys, psycopg
with psycopg.connect(os.environ["DRYDOCK_DSN"], autocommit=True) as _examples_conn:
    for _language, _text in json.loads(sys.argv.pop()):
        _examples_conn.execute(_text) if _language == "sql" else exec(_text)
"""


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks(page, *languages):
    return [Block(*found[1:]) for found in FENCE.findall(page.read_text()) if not found[0] and found[1] in languages]


def pages_with(*languages):
    pages = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def save_titled(page, folder):
    for block in (block for block in blocks(page, "python", "sql", "yaml") if block.title):
        (folder / block.title).parent.mkdir(parents=True, exist_ok=True)
        (folder / block.title).write_text(block.text)


@pages_with("python", "sql")
def test_python_and_sql_run_in_order(page, dsn, cli, tmp_path):
    save_titled(page, tmp_path)
    examples = [(block.language, block.text) for block in blocks(page, "python", "sql")]
    process = cli.spawn([sys.executable, "-c", RUN_IN_ORDER, json.dumps(examples)])
    assert process.wait() == 0, process.output


def test_runbooks_pass_lint(tmp_path):
    texts = [block.text for page in PAGES for block in blocks(page, "yaml")]
    runbooks = [text for text in texts if re.match(r"name:.*^steps:", text, re.DOTALL | re.MULTILINE)]
    assert runbooks
    for text in runbooks:
        (tmp_path / "example.yaml").write_text(text)
        assert lint(tmp_path / "example.yaml") == []


@pytest.fixture(scope="module")
def command_line():
    return typer.main.get_command(build_app())


def test_every_command_and_option_that_is_shown_exists(command_line):
    for page in PAGES:
        scripts = "".join(block.text for block in blocks(page, "console", "sh", "bash")).replace("\\\n", " ")
        lines = re.findall(r"^(?:\$ )?drydock ((?:[a-z]|--).*)$", scripts, re.MULTILINE)
        for line in [*lines, *re.findall(r"`drydock ([a-z][^`]*)`", page.read_text())]:
            command, words = command_line, shlex.split(line.split(" -- ")[0], comments=True)
            while hasattr(command, "commands") and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
                assert words[0] in command.commands, f"{page.name}: drydock {line}"
                command = command.commands[words.pop(0)]
            known = {"--help", *(name for param in command.params for name in (*param.opts, *param.secondary_opts))}
            shown = {word.split("=")[0] for word in words if word.startswith("--")}
            assert hasattr(command, "commands") or shown <= known, f"{page.name}: drydock {line}"


def test_the_quick_start_ends_on_the_new_version(empty_dsn, cli, tmp_path):
    page = ROOT / "runbooks" / "manual" / "quick-start.md"
    save_titled(page, tmp_path)
    script = "".join(block.text for block in blocks(page, "sh"))
    process = cli.spawn(["bash", "-ec", f"trap 'kill $! 2>/dev/null || true' EXIT\n{script}wait"])
    assert process.wait() == 0, process.output
    assert "emails v2 has" in process.output
