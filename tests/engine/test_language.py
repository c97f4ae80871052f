import json
import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drydock import engine
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.engine.journal.reading import History
from drydock.engine.language.templates import parse_template
from drydock.engine.planning.loader import load_runbook
from drydock.engine.planning.run_inputs import plan_for
from drydock.targets.registry import find_target
from tests.support.runs import SqlWorker, Watcher, is_enabled, write_runbook
from tests.support.waiting import scalar

AWKWARD = 'it\'s "$(touch owned)" `id` ; -- %s $1 \\ {{ x }} *\nsecond line'


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.text(alphabet="a '\"\\$`(){};*\n#|&é-") | st.just(AWKWARD))
@pytest.mark.parametrize(
    "script",
    ["printf %s {{ v }}", 'printf %s "{{ v }}"', "printf %s '{{ v }}'", "# it's\nprintf %s {{ v }}",
     "printf %s \"$(printf %s. {{ v }})\" | head -c -1"],
)  # fmt: skip
def test_a_value_reaches_a_command_as_one_word_wherever_it_is_quoted(script, value):
    command = engine.Command(parse_template(script), {"v": value})
    bound, variables = command.bind()
    assert subprocess.check_output(["sh", "-c", bound], env=os.environ | variables, text=True) == value
    assert subprocess.check_output(["sh", "-c", command.spell(shlex.quote)], text=True) == value


def test_a_value_reaches_sql_as_a_value(run, conn):
    body = """
        params: {note: {}, n: {type: integer}, pause: {type: duration}, names: {many: true}}
        steps:
          - sql: |
              create table notes (note text, n int, pause interval, names text[]);
              insert into notes select {{ note }}, {{ n }} % 5, {{ pause }}, {{ names }} where 'a' like 'a%';
    """
    assert run(body, note=AWKWARD, n="7", pause="90s", names="a,b").ok
    assert conn.execute("select note, n, pause::text, names from notes").fetchall() == [
        (AWKWARD, 2, "00:01:30", ["a", "b"])
    ]


def test_results_conditions_and_repeats(run):
    watcher = Watcher()
    body = """
        params: {name: {many: true}, loud: {type: boolean, default: no}}
        steps:
          - {id: count, sql: "select 3 as jobs"}
          - {id: greet, for_each: "{{ name }}", shell: "echo {{ item }} {{ steps.count.row.jobs + 1 }}"}
          - {id: never, when: "loud or steps.count.value > 5", shell: echo never}
          - {id: last, when: "{{ steps.count.value == 3 }}", shell: "echo {{ steps.greet['b.c'].output }}!"}
    """
    assert run(body, watcher, name=["a", "b.c"]).ok
    assert watcher.output() == ["a 4", "b.c 4", "b.c 4!"]


def test_an_included_runbook_has_its_own_names_and_is_restored_on_its_own(run, conn, tmp_path):
    SqlWorker(conn)
    part = """
        params: {function: {type: function}, work: {type: command}}
        steps:
          - record: "{{ function }}"
          - set_enabled: {function: "{{ function }}", value: false}
          - {id: work, shell: "{{ work }} {{ steps.record.enabled[function] }}"}
          - restore: record
    """
    write_runbook(tmp_path, part, name="part")
    watcher = Watcher()
    body = """
        params: {word: {}}
        steps:
          - {id: held, include: {runbook: part.yaml, params: {function: emails, work: "echo {{ word }}"}}}
          - shell: echo {{ steps.held.work.output }}
    """
    assert run(body, watcher, word="$(id)").ok
    assert (watcher.output(), is_enabled(conn)) == (["$(id) true"] * 2, True)


def test_a_sql_step_that_fails_its_verification_is_rolled_back(run, conn):
    outcome = run("steps: [sql: {run: create table made (), verify: select count(*) = 1 from made}]")
    assert "rolled back" in outcome.failure.message
    assert scalar(conn, "select to_regclass('made')") is None


def test_a_runbooks_own_sql_is_not_someone_elses_change(run, conn):
    SqlWorker(conn)
    assert run("steps: [record: emails, sql: update drydock.worker_functions set enabled = false, restore: record]").ok
    assert is_enabled(conn)


@pytest.mark.parametrize(
    "query", ["select null::boolean", "select true where false", "select 1", "values (true), (false)"]
)
def test_only_true_passes(run, query):
    assert not run(f"steps:\n- wait: {{until: '{query}', timeout: 20ms}}").ok


def test_a_long_expression_in_sql_is_run(run):
    assert run(f"steps: [assert: select {'1 + ' * 200}0 = 200]").ok


def test_a_check_cannot_write(run, conn):
    conn.execute("create table kept as select 1")
    assert "read-only" in run("steps: [assert: delete from kept returning true]").failure.message


def test_a_failed_preflight_check_opens_no_run(run, conn):
    with pytest.raises(DrydockError, match="backlog: 9"):
        run("preflight:\n- assert: select false, 9 as backlog\nsteps: [shell: 'true']")
    assert History(conn).runs() == []


def test_a_step_can_warn_or_roll_the_run_back(run, conn):
    SqlWorker(conn)
    body = """
        steps:
          - record: emails
          - set_enabled: {function: emails, value: false}
          - {id: soft, assert: select false, on_failure: warn}
          - {id: hard, assert: select false, on_failure: abort}
          - restore: record
    """
    outcome = run(body)
    assert (outcome.status, outcome.ok, outcome.failure.step_id, is_enabled(conn)) == ("aborted", False, "hard", True)


def test_an_approval_is_journalled_and_a_refusal_stops_the_run(run, dsn, conn, monkeypatch):
    class Refusing(Watcher):
        def approve(self, question):
            return False

    assert not run("steps:\n- approve: Is the backup done?", Refusing()).ok
    monkeypatch.setenv("DRYDOCK_ACTOR", "second-operator")
    assert engine.resume(operator=Watcher(), dsn=dsn).ok
    assert History(conn).steps(1)[0].output == {"by": "second-operator"}


def test_a_command_that_outlasts_its_timeout_is_stopped_and_in_doubt(run):
    outcome = run("steps: [shell: {command: sleep 600, timeout: 50ms}]")
    assert "in doubt" in outcome.failure.message


def test_a_command_may_leave_a_process_in_the_background(run, tmp_path):
    assert run("steps:\n- shell: mkfifo gate; (cat gate; echo still here) &").ok
    (tmp_path / "gate").write_text("go")


def journal_text(conn):
    tables = ("runs", "steps", "events")
    return " ".join(str(scalar(conn, f"select json_agg(t) from drydock_ops.{table} t")) for table in tables)


def test_a_secret_reaches_the_command_but_no_output_and_no_journal(cli, conn, tmp_path):
    body = """
        params: {token: {type: secret, env: API_TOKEN}}
        steps:
          - {id: one, sql: "select {{ token }}::text"}
          - {id: two, shell: "printf %s {{ token }} > got; echo is {{ token }}; env"}
          - {id: three, sql: "select {{ token }}::text::int"}
    """
    runbook = write_runbook(tmp_path, body)
    assert "Export it as API_TOKEN" in cli("run", runbook, "--yes", expect=2).output
    shown = cli("run", runbook, "--yes", env={"API_TOKEN": "tok'en-s3cr3t"}, expect=1).output
    assert (tmp_path / "got").read_text() == "tok'en-s3cr3t"
    assert "is ***" in shown
    assert "s3cr3t" not in shown + journal_text(conn)
    cli("abort", "--yes")


def test_a_password_in_a_parameter_is_not_stored_and_is_asked_for_again(run, dsn, conn, tmp_path):
    command = "test -e fixed && echo postgresql://app:hunter2@db/app > got"
    assert not run("params: {c: {type: command}}\nsteps: [shell: '{{ c }}']", c=command).ok
    assert "hunter2" not in journal_text(conn)
    (tmp_path / "fixed").touch()
    assert "was not stored" in engine.resume(operator=Watcher(), dsn=dsn).failure.message
    assert engine.resume(None, {"c": command}, operator=Watcher(), dsn=dsn).ok
    assert "hunter2" not in journal_text(conn)


@pytest.mark.parametrize(
    "expression",
    ["v.__class__", "v['upper']", "v * 1000000000", "9 ** 9 ** 9", "v.upper()", "v | center(9)", "'%9s' % v", "[nope]"],
)
def test_expressions_are_sandboxed_and_strict(expression):
    with pytest.raises(InvalidInputError):
        parse_template(f"{{{{ {expression} }}}}").evaluate({"v": "text"})


PLUGIN = '''
from dataclasses import dataclass
from typing import Annotated
from drydock.engine import Check, DatabaseAction, Result

@dataclass(frozen=True, kw_only=True)
class Double(DatabaseAction):
    """Doubles a number."""
    number: Annotated[int, "What to double."]
    def describe(self): return f"Double {self.number}"
    def apply(self, ctx): return Result(f"It is {self.number * 2}.")
    def verify(self, ctx, result): return Check.that(True, "", "")
'''


def test_another_package_adds_an_action_through_an_entry_point(dsn, cli, tmp_path):
    (tmp_path / "extra.py").write_text(PLUGIN)
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info" / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (tmp_path / "extra-1.dist-info" / "entry_points.txt").write_text("[drydock.actions]\ndouble = extra:Double\n")
    env = {"PYTHONPATH": str(tmp_path)}
    assert "It is 42." in cli("run", write_runbook(tmp_path, "steps: [double: 21]"), "--yes", env=env).output
    assert "double" in json.loads(cli("schema", env=env).stdout)["definitions"]["step"]["properties"]


def test_importing_the_package_loads_no_terminal_or_template_library():
    program = "import sys; from drydock import *; print({'typer', 'rich', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_status_loads_nothing_that_only_a_run_needs():
    heavy = {"jinja2", "ruamel.yaml", "drydock.migrate"}
    program = f"import sys, drydock.cli.runbooks.status; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_step_that_needs_a_label_names_what_the_target_lacks():
    with pytest.raises(InvalidInputError, match="cannot be done on pgflow, which has no version labels"):
        plan_for(load_runbook("canary"), {"function": "emails", "deploy": "true"}, find_target("pgflow"))
