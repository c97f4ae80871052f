"""The rest of the language in psql: values, results, conditions, includes, secrets and consent."""

import json

import pytest

from drydock import engine
from drydock.db.errors import InvalidInputError
from tests.render.conftest import script_of
from tests.support.runs import SqlWorker, Watcher, write_runbook
from tests.support.waiting import scalar

AWKWARD = "it's \"é\" \\ $m$ $$ `touch oops` $(touch oops) :name :'name' %s\n\\! touch oops\r\n'; select 1/0; --"


@pytest.fixture
def notes(conn):
    conn.execute("create table notes (id serial, note text)")
    return lambda: scalar(conn, "select array(select note from notes order by id)")


@pytest.mark.parametrize("as_variable", [True, False])
def test_values_stay_values(psql, notes, tmp_path, as_variable):
    inner = """
        params: {said: {}, then: {type: command}}
        steps:
          - {id: note, sql: "insert into notes (note) values ({{ said }})"}
          - {id: then, shell: "{{ then }}"}
    """
    write_runbook(tmp_path, inner, "inner")
    book = write_runbook(
        tmp_path,
        f"""
        summary: {json.dumps(AWKWARD)}
        params: {{text: {{help: {json.dumps(AWKWARD)}}}}}
        steps:
          - id: first
            why: {json.dumps(AWKWARD)}
            if_wrong: {json.dumps(AWKWARD)}
            sql: |
              insert into notes (note) values ({{{{ text }}}}) returning note -- a comment
          - {{id: bare, shell: "printf %s {{{{ text }}}} > bare"}}
          - {{id: quoted, shell: "printf %s \\"<{{{{ steps.first.value }}}}>\\" '<{{{{ text }}}}>' > quoted"}}
          - id: inner
            include:
              runbook: inner.yaml
              params: {{said: "<{{{{ text }}}}>", then: "printf %s {{{{ text }}}} > passed"}}
          - {{id: ask, approve: "{{{{ text }}}}"}}
        """,
    )
    psql(book, text=AWKWARD, dd_yes="yes") if as_variable else psql(book, {"text": AWKWARD}, typed="yes\n")
    assert notes() == [AWKWARD, f"<{AWKWARD}>"]
    written = [(tmp_path / name).read_bytes().decode() for name in ("bare", "quoted", "passed")]
    assert written == [AWKWARD, f"<{AWKWARD}>" * 2, AWKWARD]
    assert not (tmp_path / "oops").exists()


RESULTS = """
    params:
      names: {type: function, many: true}
      limit: {type: integer, default: 2}
      share: {type: number, default: 5%}
      loud: {type: boolean, default: no}
      extra: {optional: true}
      rounds: {many: true, default: [a, b]}
    steps:
      - {id: record, record: {function: "{{ names }}"}}
      - id: found
        sql: select n, 'row ' || n as label, (array[1, 2, 3])[1:share] from generate_series(1, 3) n, abs(n) share
      - {id: words, shell: "printf '[%s]' {{ names }} '{{ names }}' {{ steps.found.rows[1].label }}"}
      - id: each
        for_each: "{{ rounds }}"
        sql: insert into notes (note) values ({{ item }}), ({{ item | upper }})
      - id: many
        when: steps.found.count > limit and not loud and 'emails' in names
        sql: insert into notes (note) values ({{ steps.words.output }}), ({{ steps.each.b.count * limit + 1 }}::text)
      - id: never
        when: steps.found.value == 2 or extra or not steps.record.enabled.emails
        sql: insert into notes (note) values ('never')
      - id: rest
        sql: |
          insert into notes (note) values ({{ extra or 'none' }}), ({{ names | length }}::text), ({{ share }}::text);
          insert into notes (note) select count(*) from drydock.worker_functions where function_name = any({{ names }})
      - {id: warns, on_failure: warn, sql: {run: "insert into notes (note) values ('undone')", verify: select false}}
      - {id: there, wait: {until: "select count(*) > {{ limit }} from notes", timeout: "{{ limit }}s"}}
"""


@pytest.mark.parametrize("as_variable", [True, False])
def test_results_and_conditions_match_the_engine(psql, conn, dsn, notes, tmp_path, as_variable):
    SqlWorker(conn), SqlWorker(conn, "reports")
    book, given = write_runbook(tmp_path, RESULTS), {"names": "emails, reports"}
    assert engine.run(book, given, operator=Watcher(), dsn=dsn).ok
    expected = notes()
    conn.execute("truncate notes")
    output = psql(book, **given) if as_variable else psql(book, given)
    assert notes() == expected
    assert "[emails][reports][emails reports][row 2]" in expected
    assert "Skipped: its condition is false." in output
    assert "Warning: The condition is not true." in output


@pytest.mark.parametrize(
    "step",
    [
        "assert: select null::boolean",
        "assert: select true where false",
        "wait: {until: 'select true union all select false', timeout: 0}",
        "sql: {run: \"insert into notes (note) values ('x')\", verify: select false}",
        "sql: {run: select pg_sleep(60), timeout: 50ms}",
        "sql: select {{ steps.first.row.missing }}",
        "shell: {command: 'true', probe: 'false'}",
        "approve: Sure?",
    ],
)
def test_what_does_not_pass_stops_the_script(psql, notes, tmp_path, step):
    body = (
        f"steps:\n  - {{id: first, sql: select 1}}\n  - id: second\n    {step}\n  - {{id: last, shell: touch went-on}}"
    )
    assert "Step 2 of 3" in psql(write_runbook(tmp_path, body), ok=False)
    assert notes() == []
    assert not (tmp_path / "went-on").exists()


def test_pauses_end_as_each_queue_was_found(psql, conn, tmp_path):
    SqlWorker(conn, queue="open"), conn.execute("select drydock.set_queue_paused('shut', true)")
    book = write_runbook(
        tmp_path,
        """
        params: {queue: {type: queue, many: true}}
        steps:
          - {id: record, record: {queue: "{{ queue }}"}}
          - {id: pause, set_paused: {queue: "{{ queue }}", value: true}}
          - {id: drain, drain: {queue: "{{ queue }}"}}
          - {id: paused, assert: "select count(*) = 2 from drydock.queues where paused"}
          - {id: work, shell: "true"}
          - {id: restore, restore: {from: record}}
        """,
    )
    assert "There is no queue named opne." in psql(book, queue="opne", ok=False)
    psql(book, queue="open,shut")
    assert conn.execute("select queue, paused from drydock.queues order by 1").fetchall() == [
        ("open", False),
        ("shut", True),
    ]


def test_secrets_are_read_when_the_script_runs(psql, notes, tmp_path, monkeypatch):
    inner = "params: {token: {type: secret, env: API_TOKEN}}\nsteps: [{shell: 'printf %s {{ token }} > token'}]"
    write_runbook(tmp_path, inner, "inner")
    book = write_runbook(
        tmp_path,
        """
        params: {key: {type: secret}}
        steps: [{sql: "insert into notes (note) values ({{ key }})"}, {include: inner.yaml}]
        """,
    )
    monkeypatch.setenv("API_TOKEN", "at-render-time")
    assert "Export it as KEY." in psql(book, ok=False)
    output = psql(book, env={"KEY": "s3'cret", "API_TOKEN": "t0 ken$x"})
    assert (notes(), (tmp_path / "token").read_text()) == (["s3'cret"], "t0 ken$x")
    assert not any(secret in output + script_of(book) for secret in ("at-render-time", "cret'", "s3'", "t0 ken"))


def test_a_secret_that_a_command_prints_is_masked_and_its_result_is_whole(psql, notes, tmp_path):
    book = write_runbook(
        tmp_path,
        """
        params: {key: {type: secret}}
        steps:
          - {id: told, shell: 'printf "a %s b %s" {{ key }} {{ key }}'}
          - sql: "insert into notes (note) values ({{ steps.told.output }})"
          - shell: 'mkfifo held; { cat held; printf "d %s\\n" "$KEY"; } & printf "c %s" "$KEY" >&2'
          - {id: last, shell: 'echo > held; exit 7'}
        """,
    )
    secret = "s3'c*[e]t \\n\nsecond line"
    output = psql(book, env={"KEY": secret}, ok=False)
    assert notes() == [f"a {secret} b {secret}"]
    assert "a ***\n*** b ***\n***\n" in output and "c ***\n***\n" in output and "exited 7" in output
    assert "d ***\n" in output, "The process that a command left running was not waited for, and lives on."
    assert "s3" not in output and "second line" not in output


def test_a_secret_that_begins_with_another_is_masked_whole_and_in_a_question(psql, tmp_path):
    body = """
        params: {user: {type: secret, env: NAME}, key: {type: secret}}
        steps: [{approve: 'Use {{ key }}?'}, {shell: 'echo is {{ key }}.'}]"""
    output = psql(write_runbook(tmp_path, body), env={"NAME": "admin", "KEY": "admin-Zx81"}, dd_yes="yes")
    assert "Use ***?" in output and "is ***." in output and "Zx81" not in output


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("sql: 'select {{ key }}::integer'", "22P02"),
        ("{id: a, shell: 'echo {{ key }}'}\n  - sql: 'select {{ steps.a.output }}::integer'", "22P02"),
        ("assert: {that: 'select false, {{ key }}::text as key', message: 'not {{ key }}'}", "is not true"),
    ],
)
def test_a_failing_query_does_not_show_its_secret(psql, tmp_path, step, said):
    book = write_runbook(tmp_path, f"params: {{key: {{type: secret}}}}\nsteps:\n  - {step}")
    output = psql(book, env={"KEY": "hunter2"}, ok=False)
    assert said in output and "hunter2" not in output


def test_a_repeat_over_a_list_that_was_not_given_takes_one_value(psql, notes, tmp_path):
    body = (
        "params: {all: {many: true}}\nsteps: [{for_each: '{{ all }}', sql: 'insert into notes values (1, {{ item }})'}]"
    )
    book = write_runbook(tmp_path, body)
    assert "repeats, and psql cannot" in psql(book, all="a,b", ok=False)
    psql(book, all="a")
    assert notes() == ["a"]


@pytest.mark.parametrize(
    ("step", "given", "said"),
    [
        ("sql: select {{ names | sort | first }}", {}, "Give names with -p"),
        ("shell: psql postgresql://app:hunter2@db/app", {}, "holds a password"),
        ("shell: echo {{ names }}", {"names": "postgresql://app:hunter2@db/app"}, "holds a password"),
        ("shell: echo {{ names }}", {"nmaes": "a"}, "Did you mean names?"),
    ],
)
def test_refuses_what_it_cannot_write(tmp_path, step, given, said):
    book = write_runbook(tmp_path, f"params: {{names: {{many: true}}}}\nsteps:\n  - {step}")
    with pytest.raises(InvalidInputError) as refusal:
        script_of(book, given)
    assert said in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_function_can_be_fenced_and_restored_twice(psql, conn, notes, tmp_path):
    SqlWorker(conn)
    look = "sql: insert into notes (note) select enabled from drydock.worker_functions"
    fenced = f"steps: [record: emails, set_enabled: {{function: emails, value: false}}, {look}, restore: record]"
    write_runbook(tmp_path, fenced, "part")
    body = f"""
        steps:
          - {{id: turn, for_each: [a, a.b], include: part.yaml}}
          - {{id: between, {look}}}
          - record: emails
          - set_enabled: {{function: emails, value: false}}
          - {{id: nested, include: part.yaml}}
          - {{id: still, {look}}}
          - restore: record
          - {{id: after, {look}}}
    """
    psql(write_runbook(tmp_path, body))
    assert notes() == ["false", "false", "true", "false", "false", "true"]
