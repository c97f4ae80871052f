"""Another package's actions and Python targets bring templates, written as the manual shows."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from drydock.db.errors import InvalidInputError
from drydock.engine.actions.registry import known_actions
from drydock.engine.planning.loader import load_runbook
from drydock.render.procedure import as_markdown_page
from drydock.render.psql.script import write_script
from drydock.targets.registry import find_target
from tests.render.conftest import script_of
from tests.support.manual import blocks
from tests.support.runs import SqlWorker, write_runbook
from tests.support.waiting import scalar

MANUAL = Path(__file__).parents[2] / "runbooks/manual"
PLUGIN = """
from dataclasses import dataclass
from datetime import timedelta
from drydock.engine import Checking, Command, Names

@dataclass(frozen=True, kw_only=True)
class AwaitOutbox(Checking):
    topic: Names
    timeout: timedelta = timedelta(0)
    def describe(self): return "Wait for the outbox"
    def check(self, ctx): ...

@dataclass(frozen=True, kw_only=True)
class Mute(Checking):
    function: str
    then: Command
    def describe(self): return "Mute"
    def check(self, ctx): ...

class Bare(AwaitOutbox): ...
"""
MUTE = """
{% macro preflight() %}select 'Before anything.';{% endmacro %}
{% call record() %}select 'enabled', {{ function }}::text, ''{% endcall %}
{% call change() %}select from drydock.set_function_enabled({{ function }}, false);{% endcall %}
{% call check() %}select true as ok, 'Muted ' || {{ function }} as summary{% endcall %}
{{ run(then) }}
{% call result() %}select 7 as seven{% endcall %}
"""
DRAIN = """
{% call wait(timeout) %}
select sum(running) = 0 as ok, 'Jobs are running.' as summary from tiny.workers where function = any({{ function }})
{% endcall %}
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    outbox, macros = (block.text for block in blocks(MANUAL / "reference/engine-api.md", "jinja"))
    tiny = blocks(MANUAL / "how-to/write-a-target.md", "python")[0].text.partition("\nwith connect")[0]
    files = {
        "plugin.py": PLUGIN + tiny,
        "by_hand/await_outbox.sql.j2": outbox,
        "by_hand/native/mute.sql.j2": MUTE,
        "by_hand/tiny/_target.sql.j2": macros,
        "by_hand/tiny/drain.sql.j2": DRAIN,
        "plugin-1.dist-info/METADATA": "Name: plugin\nVersion: 1\n",
        "plugin-1.dist-info/entry_points.txt": "[drydock.targets]\ntiny = plugin:TinyTarget\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    plugin = importlib.import_module("plugin")
    for name, action in {"await_outbox": plugin.AwaitOutbox, "mute": plugin.Mute, "bare": plugin.Bare}.items():
        monkeypatch.setitem(known_actions(), name, action)
    yield
    del sys.modules["plugin"]


def test_an_actions_template_waits_in_a_script_and_is_plain_on_a_page(package, psql, conn, tmp_path):
    conn.execute("create table outbox as select 'O''Brien' as topic")
    book = write_runbook(
        tmp_path, "params: {topic: {}}\nsteps: [{await_outbox: {topic: '{{ topic }}', timeout: 300ms}}]"
    )
    assert "Timed out. 1 rows are left." in psql(book, topic="O'Brien", ok=False)
    assert "0 rows are left." in psql(book, topic="other")
    page = as_markdown_page(write_script(load_runbook(book), {"topic": "O'Brien"}, find_target("native")), "book")
    [shown] = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    assert conn.execute(shown).fetchall() == [(False, "1 rows are left.")]


def test_every_macro_of_the_manual(package, psql, conn, tmp_path):
    SqlWorker(conn)
    book = write_runbook(
        tmp_path,
        """
        steps:
          - mute: {function: emails, then: touch ran}
          - shell: exit {{ steps.mute.seven }}
        """,
    )
    output = psql(book, ok=False)
    assert output.startswith("Before anything.") and "Muted emails" in output and "exited 7" in output
    assert (tmp_path / "ran").exists() and not scalar(conn, "select enabled from drydock.worker_functions")
    conn.execute(output.splitlines()[-1])
    assert scalar(conn, "select enabled from drydock.worker_functions")


@pytest.mark.parametrize("enabled", [True, False])
def test_a_python_target_is_fenced_drained_and_restored(package, psql, conn, tmp_path, enabled):
    conn.execute(blocks(MANUAL / "how-to/write-a-target.md", "sql")[0].text)
    conn.execute("insert into tiny.workers (id, function, running) values ('a', 'emails', 1)")
    conn.execute("update tiny.functions set enabled = %s", [enabled])
    book = write_runbook(
        tmp_path,
        """
        steps:
          - record: emails
          - set_enabled: {function: emails, value: false}
          - drain: {function: emails, timeout: 0}
          - {id: look, assert: select not enabled from tiny.functions}
          - restore: record
        """,
    )
    assert "Jobs are running." in psql(book, target="tiny", ok=False)
    conn.execute("update tiny.workers set running = 0")
    conn.execute("update tiny.functions set enabled = %s", [enabled])
    psql(book, target="tiny")
    assert scalar(conn, "select enabled from tiny.functions") is enabled


@pytest.mark.parametrize(("step", "target"), [("bare: x", "native"), ("confirm: emails", "tiny")])
def test_a_step_without_a_template_is_refused(package, tmp_path, step, target):
    with pytest.raises(InvalidInputError, match=f"no template by_hand/{target}/{step.partition(':')[0]}.sql.j2"):
        script_of(write_runbook(tmp_path, f"steps: [{{{step}}}]"), target=target)
