"""`drydock migrate test` and `drydock migrate drift`, as commands."""

import json
from xml.etree import ElementTree

import pytest
from psycopg.conninfo import make_conninfo

from drydock.checks.migrations.round_trip import RoundTrip
from drydock.checks.migrations.scratch import Build, Scratch
from drydock.db.connect import connect
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.ledger.plan import Allowed
from tests.support.waiting import scalar

USERS = {"1_users.up.sql": "create table users (id int, name text)", "1_users.down.sql": "drop table users"}


@pytest.fixture
def write(tmp_path):
    def run(files):
        (tmp_path / "db").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / "db" / name).write_text(text)
        return tmp_path / "db"

    return run


def test_the_first_bad_down_file_is_named_and_no_configured_database_is_touched(cli, empty_dsn, write, tmp_path):
    write(USERS | {
        "2_seed.up.sql": "insert into users values (1, 'a'); grant select on users to reporting",
        "3_mood.up.sql": """create type "<mood>" as enum (); alter table users alter name set not null, add m int""",
        "3_mood.down.sql": "alter table users drop m",
        "4_later.up.sql": "select 1",
        "4_later.down.sql": "nonsense",
    })  # fmt: skip
    output = cli("migrate", "test", "db", "--junit", "out/junit.xml", expect=1).output
    assert "3_mood.down.sql does not put the schema back" in output
    assert "column public.users.name is not as it was\n    - text\n    + text not null" in output
    assert "expects the role reporting" in output
    cases = ElementTree.parse(tmp_path / "out/junit.xml").findall(".//testcase")
    assert [[child.tag for child in case] for case in cases] == [[], ["skipped"], ["failure"], ["skipped"]]
    assert 'type public."<mood>" is left behind' in cases[2][0].text
    with connect(empty_dsn) as conn:
        assert scalar(conn, "select count(*) from pg_class where oid >= 16384") == 0


@pytest.mark.parametrize(
    ("up", "down", "message"),
    [
        ("create table t ()", "drop table tt", '2_a.down.sql fails.\n2_a.down.sql:1: table "tt" does not exist'),
        ("create table users ()", "select", "2_a.up.sql cannot be applied.\n2_a.up.sql:1: relation"),
        ("create table users ()", None, "2_a.up.sql cannot be applied.\n2_a.up.sql:1: relation"),
        ("create table t ()", "-- Nothing to do.", "2_a.down.sql does not put the schema back"),
        ("insert into keys values (1)", "select", "2_a.down.sql ran, but then 2_a.up.sql cannot be applied again."),
    ],
)
def test_each_way_to_fail(server, write, request, up, down, message):
    files = {"0_keys.up.sql": "create table keys (id int primary key)", "2_a.up.sql": up, "3_b.up.sql": "select"}
    folder = write(USERS | files | ({"2_a.down.sql": down} if down else {}))
    request.addfinalizer(lambda: server.drop_database("scratch"))
    trials = list(RoundTrip(Scratch(server, Build(folder), "scratch"), None, None).run())
    assert [trial.result for trial in trials] == ["applied", "passed", "failed", "not reached"]
    assert trials[2].message.startswith(message)


def test_a_failure_of_the_last_file_counts_no_files_after_it(cli, write):
    folder = write({"1_a.up.sql": "create table t ()", "1_a.down.sql": "select"})
    said = cli("migrate", "test", folder, expect=1).stdout
    assert said.endswith("\nCorrect the file, then give the same command again.\n")


def test_a_tenants_flyway_folder_with_all_that_it_expects(cli, write, tmp_path):
    write({
        "V1__old.sql": "create table old ()",
        "U1__old.sql": "select",
        "V2__users.sql": """
            create table users (id int references auth.accounts, pin text default '${pin}', url text default '${url}');
            create index concurrently on users (id);
            -- drydock:verify select current_schema() = 't_1' and current_user = 'owner'""",
        "U2__users.sql": "drop table users",
        "R__names.sql": "create or replace view names as select id from users",
    })  # fmt: skip
    (tmp_path / "setup.sql").write_text(
        "create schema auth authorization admin; create table auth.accounts (id int primary key);"
    )
    (tmp_path / "drydock.yaml").write_text("environments: {live: {dsn_env: NOT_SET, placeholders: {url: x}}}")
    options = "--schema t_* --role owner --setup setup.sql --after 1 --env live --secret-placeholder pin=PIN"
    report = json.loads(cli("migrate", "test", "db", "--json", *options.split(), env={"PIN": "s3cret"}).stdout)
    assert [each["result"] for each in report["files"]] == ["applied", "passed", "applied"]


def test_drift_is_from_the_applied_files_and_needs_only_to_read(cli, empty_dsn, write):
    with connect(empty_dsn) as conn:
        name = conn.info.dbname
        conn.execute(f"""
            create schema app; alter database {name} set search_path = app, public;
            create table gorp_migrations (id serial); create table app.events_1 ();
            create role {name} login in role pg_read_all_data;
            alter role {name} set default_transaction_read_only = on""")
        later = {"3_known.up.sql": "alter table users add kind varchar(9) constraint known check (kind in ('a', 'b'))"}
        later["0_check.up.sql"] = "-- drydock:require select to_regclass('events_1') is not null"
        Migrator(write(USERS | later), empty_dsn).up(allowed=Allowed(repeats=True))
        write({"2_late.up.sql": "create table late ()", "4_pending.up.sql": "create table pending ()"})
        known = scalar(conn, "select pg_get_constraintdef(oid) from pg_constraint where conname = 'known'")
        conn.execute(f"alter table app.users drop constraint known, add constraint known {known}")
        command = [
            "migrate",
            "drift",
            "db",
            "--dsn",
            make_conninfo(empty_dsn, user=name),
            "--ignore",
            "table *.events_*",
        ]
        assert cli(*command).stdout == "No difference from 3 applied files. 2 files pending.\n"
        conn.execute("alter table app.users drop name, alter id type bigint; create index hotfix on app.users (id)")
    assert json.loads(cli(*command, "--json", expect=1).stdout)["differences"] == [
        {"object": "column app.users.id", "change": "changed", "expected": "integer", "found": "bigint"},
        {"object": "column app.users.name", "change": "missing", "expected": "text", "found": None},
        {"object": "index app.hotfix", "change": "added", "expected": None,
         "found": "CREATE INDEX hotfix ON app.users USING btree (id)"},
    ]  # fmt: skip


def test_each_tenant_is_compared_with_its_own_history_and_no_secret_shows(cli, empty_dsn, write):
    folder = write({"V1__a.sql": "create table users (pin text default '${pin}')"})
    secret = ["--secret-placeholder", "pin=PIN"]
    with connect(empty_dsn) as conn:
        conn.execute('create schema t1; create schema "t Two"; create table public.shared ()')
        cli("migrate", "up", folder, "--schema", "t*", *secret, env={"PIN": "s3cret"})
        write({"V2__b.sql": "create table orders ()"})
        cli("migrate", "up", folder, "--schema", "t1", *secret, env={"PIN": "s3cret"})
        conn.execute('alter table "t Two".users alter pin set not null')
    output = cli("migrate", "drift", folder, "--schema", "t*", *secret, env={"PIN": "s3cret"}, expect=1).output
    assert "t1: No difference from 2 applied files." in output
    assert "t Two: 1 difference from 1 applied file. 1 file pending." in output
    assert "+ text not null default '***'" in output


def test_drift_refuses_a_folder_that_cannot_say_what_was_applied(cli, empty_dsn, write):
    folder = write(USERS | {"2_a.up.sql": "select"})
    assert "drydock migrate baseline db" in cli("migrate", "drift", "db", expect=2).output
    Migrator(folder, empty_dsn).up()
    (folder / "2_a.up.sql").unlink()
    assert "Applied but not in the folder: 2_a.up.sql" in cli("migrate", "drift", "db", expect=2).output
