"""Reads and runs a manual's examples. A block after the line `<!-- not run -->` is left out."""

import json
import re
import shlex
import sys
from typing import NamedTuple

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


def save_titled(page, folder):
    for block in (block for block in blocks(page, "python", "sql", "yaml") if block.title):
        (folder / block.title).parent.mkdir(parents=True, exist_ok=True)
        (folder / block.title).write_text(block.text)


def run_examples(page, processes):
    """The page's Python and SQL, in order and in one process."""
    save_titled(page, processes.folder)
    examples = [(block.language, block.text) for block in blocks(page, "python", "sql")]
    process = processes.spawn([sys.executable, "-c", RUN_IN_ORDER, json.dumps(examples)])
    assert process.wait() == 0, process.output


def follow_quick_start(page, processes):
    save_titled(page, processes.folder)
    script = "".join(block.text for block in blocks(page, "sh"))
    process = processes.spawn(["bash", "-ec", f"trap 'kill $! 2>/dev/null || true' EXIT\n{script}wait"])
    assert process.wait() == 0, process.output
    assert "emails v2 has" in process.output


def runbooks_shown(pages):
    texts = [block.text for page in pages for block in blocks(page, "yaml")]
    return [text for text in texts if re.match(r"name:.*^steps:", text, re.DOTALL | re.MULTILINE)]


def check_commands_shown(pages, command_line):
    """Every command and option on the pages exists."""
    for page in pages:
        scripts = "".join(block.text for block in blocks(page, "console", "sh", "bash")).replace("\\\n", " ")
        lines = re.findall(r"^(?:\$ )?drydock ((?:[a-z]|--).*)$", scripts, re.MULTILINE)
        for line in [*lines, *re.findall(r"`drydock ([a-z][^`]*)`", page.read_text())]:
            command, words = command_line, shlex.split(line.split(" -- ")[0], comments=True)
            while hasattr(command, "commands") and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
                assert words[0] in command.commands, f"{page}: drydock {line}"
                command = command.commands[words.pop(0)]
            known = {"--help", *(name for param in command.params for name in (*param.opts, *param.secondary_opts))}
            shown = {word.split("=")[0] for word in words if word.startswith("--")}
            assert hasattr(command, "commands") or shown <= known, f"{page}: drydock {line}"
