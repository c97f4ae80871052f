"""Placeholders are filled in or refused, and a secret one is never stored or shown."""

import pytest

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.errors import MigrationError
from drydock.migrate.reading.placeholders import Values

AWKWARD = """it's a "q" \\ ; -- é ${other}"""
TABLE = "create table t (v text);\n"
GOOSE = f"-- +goose Up\n{TABLE}insert into t values ('${{v}}');\n-- +goose ENVSUB ON\ninsert into t values ('$V'),\n"


def up(project, **values):
    return [each.file for each in Migrator(project.folder, project.dsn, values=Values.of(values)).up()]


@pytest.mark.parametrize(
    "sql",
    [
        "insert into t values ('${v}')",
        "insert into t values (E'${V}') -- ${unknown}",
        "insert into t values ($$${v}$$)",
        "do $$ begin insert into ${table} values ('${v}'); end $$",
        """create table u ("${v}" int); insert into t select attname from pg_attribute
        where attrelid = 'u'::regclass and attnum = 1""",
    ],
)
def test_a_value_arrives_as_it_was_given(project, sql):
    up(project.write({"V1__a.sql": TABLE + sql}), v=AWKWARD, table="t")
    assert project.column("select v from t") == [AWKWARD]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"V1__a.sql": TABLE, "V2__b.sql": "select\n'${api_url}'"}, r"V2__b.sql:2: Flyway's placeholder \$\{api_url\}"),
        ({"V1__a.sql": TABLE + "copy t from stdin;\n${row}\n\\.\n"}, "V1__a.sql:3: Flyway's placeholder"),
        ({"1_a.sql": GOOSE + "('x')"}, r"1_a.sql:5: goose's placeholder \$V has no value"),
        (
            {"1_a.sql": TABLE + "select '{{.url}}';\n---- create above / drop below ----"},
            "1_a.sql:2: tern's placeholder",
        ),
        ({"1_a.sql": "-- +goose ENVSUB ON\nselect '${blank:-5}'"}, "1_a.sql:2: goose's placeholder .* has no value"),
        ({"1_a.sql": TABLE + "select ${n}"}, "1_a.sql:2: A brace outside quotes"),
        ({"V1__a.sql": TABLE + "select ${bad}"}, "V1__a.sql:2: the value of .* would break out"),
        ({"V1__a.sql": TABLE + "select $$ ${tag} $$"}, r"would end the \$\$ quotes"),
    ],
)
def test_a_placeholder_that_cannot_be_filled_in_stops_the_run_before_it_starts(project, files, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        up(project.write(files), bad="1; drop table t", tag="$$", blank="")
    assert project.tables() == []


def test_goose_fills_in_only_between_its_switches(project):
    up(project.write({"1_a.sql": GOOSE + "-- +goose ENVSUB OFF\n('$V')"}), v="x")
    up(project.write({"2_b.sql": "-- +goose Up\ninsert into t values ('${v}')"}), v="x")
    assert project.column("select v from t") == ["${v}", "x", "$V", "${v}"]


def test_goose_fills_in_after_a_letter_and_has_two_ways_to_write_a_dollar(project):
    sql = r"create table t_$V as select 'app_$V $V$V \${V} $$5 $${V} $1' as v"
    up(project.write({"1_a.sql": f"-- +goose Up\n-- +goose ENVSUB ON\n{sql}"}), v="x")
    assert project.column("select v from t_x") == ["app_x xx ${V} $5 ${V} $1"]


def test_flyways_own_placeholders_and_its_switch(project):
    project.write({"V1__a.sql": TABLE + "insert into t values ('${flyway:defaultSchema}')"})
    project.write({"V2__b.sql": "insert into t values ('${x}')", "V2__b.sql.conf": "placeholderReplacement = false"})
    project.up()
    assert project.column("select v from t") == ["public", "${x}"]


def test_a_new_value_repeats_a_repeatable_file_and_is_no_edit_of_a_versioned_one(project):
    project.write({"V1__a.sql": "create table t as select '${v}' as v", "R__b.sql": "insert into t values ('${v}')"})
    up(project, v="a")
    assert (up(project, v="a"), up(project, v="b")) == ([], ["R__b.sql"])
    assert project.column("select v from t") == ["a", "a", "b"]
    assert project.states()["R__b.sql"] == "applied"


def test_values_come_from_the_project_file_and_a_secret_is_kept(project, cli, tmp_path, monkeypatch, dump):
    (tmp_path / "drydock.yaml").write_text(
        "placeholders: {url: everywhere, size: 1}\n"
        f"environments:\n  ci:\n    dsn: {project.dsn}\n    placeholders: {{url: here, pin: {{secret_env: PIN}}}}\n"
    )
    routine = "do $$ begin raise notice 'got ${pin}'; commit; perform '${pin}'::int; end $$"
    project.write(
        {"V1__a.sql": "create table t as select '${url} ${size} ' || length('${pin}') as v", "V2__b.sql": routine}
    )
    done = cli(
        "migrate", "up", project.folder, "--env", "ci", "--placeholder", "size=2", env={"PIN": "hunter'zwei"}, expect=1
    )
    assert project.column("select v from t") == ["here 2 11"]
    assert "got ***" in done.stderr and project.states()["V2__b.sql"] == "applying"
    assert "hunter" not in done.stdout + done.stderr + "".join(dump(project.dsn, ledger=True))


@pytest.mark.parametrize(
    "sql",
    [
        "create table k (v text, n int not null); insert into k values ('Bearer ${token}', null)",
        "select ${token}",
        """select '{"a": "${token}" "b"}'::json""",
    ],
)
def test_a_secret_that_the_server_cuts_short_or_folds_is_not_shown(project, cli, sql):
    project.write({"V1__a.sql": sql})
    given = ["--dsn", project.dsn, "--secret-placeholder", "token=TOKEN"]
    done = cli("migrate", "up", project.folder, *given, env={"TOKEN": "Live_" + "Ab3dEf9h" * 10}, expect=1)
    assert "V1__a.sql:1: " in done.stderr and "ab3d" not in (done.stdout + done.stderr).lower()


def test_a_file_that_stopped_partway_keeps_no_digest_of_a_secret(project):
    sql = "create table t as select length('${token}') as n; vacuum t; insert into t select n from later"
    with pytest.raises(MigrationError, match="later"):
        up(project.write({"V1__a.sql": sql}), token="first-one")
    project.conn.execute("create table later as select 1 as n")
    assert up(project, token="rotated-since") == ["V1__a.sql"]


def test_drift_does_not_show_the_secret_that_was_applied_before_this_one(project, cli):
    up(project.write({"V1__a.sql": "create table t (v text default '${token}')"}), token="first-one")
    done = cli("migrate", "drift", project.folder, "--dsn", project.dsn, "--placeholder", "token=other-one", expect=1)
    assert "public.t.v was changed" in done.stdout and "first-one" not in done.stdout + done.stderr


def test_a_runbook_reads_the_same_folder_and_values_in_each_schema_also_when_resumed(project, cli, tmp_path):
    (tmp_path / "drydock.yaml").write_text(f"environments:\n  ci: {{dsn: '{project.dsn}', placeholders: {{n: 6}}}}")
    step = f"{{id: all, migrate: {{dir: '{project.folder}', schemas: 't*'}}}}"
    (tmp_path / "book.yaml").write_text(f"name: book\nsummary: Migrate.\nsteps: [{step}]")
    project.write(
        {"V1__a.sql": "create table t as select ${n} / n as n from d", "R__v.sql": "create view v as table t"}
    )
    project.conn.execute("create schema t1; create schema t2; create table t1.d as select 2 as n")
    cli("install", "--env", "ci")
    cli("run", "book.yaml", "--env", "ci", "--yes", expect=1)
    project.conn.execute("create table t2.d as select 3 as n")
    cli("resume", "1", "--dsn", project.dsn, "--yes")
    assert project.column("table t1.v union all table t2.v") == [3, 2]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flyway.conf", "\ufeffflyway.placeholderPrefix=#[\r\nflyway.placeholderSuffix=]\r\n"),
        ("../flyway.toml", '[flyway]\nplaceholderPrefix = "#["  # as in our templates'),
    ],
)
def test_placeholders_in_a_style_of_the_teams_own_are_not_stored_as_text(project, name, settings):
    project.write({"V1__a.sql": TABLE + "insert into t values ('#[url]')", name: settings})
    with pytest.raises(InvalidInputError, match=r"V1__a.sql:2: `#\[` starts a placeholder, by .*flyway\."):
        up(project, url="x")
    assert project.tables() == []
    up(project.write({"V1__a.sql": TABLE + "insert into t values ('${url}')"}), url="x")
    assert project.column("select v from t") == ["x"]


def test_flyways_usual_prefix_may_be_written_out(project):
    settings = "# flyway.placeholderPrefix=t\nflyway.placeholderPrefix=${"
    up(project.write({"V1__a.sql": TABLE + "insert into t values ('${url}')", "flyway.conf": settings}), url="x")
    assert project.column("select v from t") == ["x"]
