"""Files share a connection, and still each finds what a new psql would."""

import pytest

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.session import RUNNER_LOCK

LOOK = """
    create table public.seen as select
        current_user::text, session_user::text as login, current_setting('search_path') as path,
        current_setting('work_mem') as memory, current_setting('app.tenant', true) as tenant,
        to_regclass('pg_temp.scratch')::text as scratch, (select count(*) from pg_prepared_statements) as prepared,
        (select count(*) from pg_cursors) as cursors, (select count(*) from pg_listening_channels()) as channels,
        (select count(*) from pg_locks where locktype = 'advisory' and objid = 7 and pid = pg_backend_pid()) as locks;
    do $$ begin perform lastval(); create table public.has_lastval ();
    exception when object_not_in_prerequisite_state then null; end $$;
"""
TRIGGER = """
    create table t (n int);
    create function f() returns trigger language plpgsql {} as $f$ begin {}; return new; end $f$;
    create trigger f before insert on t for each row execute function f();
    -- next file
    insert into t values (1);
"""
LEFT_BEHIND = {
    "settings and roles": "set work_mem = '9MB'; set search_path = nowhere; set role pg_database_owner",
    "another login": "set session authorization pg_database_owner",
    "objects of the session": """
        create temp table scratch (); declare c cursor with hold for select 1; listen news;
        do $$ begin execute 'prepare p as select 1'; end $$; select pg_advisory_lock(7);
        create sequence s; select nextval('s')""",
    "a custom setting": "set app.tenant = 'acme'",
    "a custom setting in quotes": """SET SESSION "app".tenant TO 'acme'""",
    "a custom setting behind a comment": "set /* for the policies */ app.tenant = 'acme'",
    "a custom setting by a trigger": TRIGGER.format("", "perform set_config('app.tenant', 'acme', true)"),
    "a custom setting by a routine with a standard body": """
        create function f() returns text return set_config('app.tenant', 'acme', false);
        -- next file
        select f()""",
    "a custom setting that is named at run time": "do $$ begin execute format('set %s = 1', 'app.tenant'); end $$",
    "a routine's own custom setting": TRIGGER.format("set app.tenant = 'acme'", "null"),
    "the database's default": """
        do $$ begin execute 'alter ' || format('database %I set work_mem = 9000', current_database()); end $$""",
    "the role's default, by a trigger": TRIGGER.format(
        "", "execute format('alter role postgres in database %I set search_path = elsewhere', current_database())"
    ),
}
LEFT_BEHIND["step by step"] = "-- drydock:no-transaction\n" + ";".join(
    LEFT_BEHIND[case] for case in ("objects of the session", "settings and roles")
)


@pytest.mark.parametrize("case", LEFT_BEHIND)
def test_a_file_finds_what_a_new_psql_would(project, empty_dsn, psql, dump, case):
    files = [*LEFT_BEHIND[case].split("-- next file"), LOOK]
    project.write({f"{n}_file.sql": text for n, text in enumerate(files, 1)}).up()
    for path in sorted(project.folder.iterdir()):
        psql(empty_dsn, path)
    assert dump(project.dsn) == dump(empty_dsn)


def test_ordinary_files_share_one_connection(project):
    project.conn.execute("create table backends (pid int)")
    others = ["create table a ()", "set search_path = public", "create function f() returns int return 1", "vacuum a"]
    project.write(
        {f"{n}_a.sql": f"{text}; insert into backends values (pg_backend_pid())" for n, text in enumerate(others, 1)}
    ).up()
    assert project.column("select count(*) from backends group by pid") == [4]


def test_a_change_to_the_ledger_between_two_files_is_seen(project):
    project.write({f"{n}_a.sql": f"create table t{n} ()" for n in (1, 2)})
    project.heard.finished = lambda *_: project.conn.execute(
        "update drydock_ops.migrations set checksum = 'another' where series = 'app'"
    )
    with pytest.raises(InvalidInputError, match="Changed since it was applied"):
        project.up()
    assert project.tables() == ["t1"]


def test_another_runner_that_has_locked_the_ledger_is_waited_for(project):
    def begin_upgrade(*_):
        project.conn.execute("begin; lock table drydock_ops.migrations")
        project.conn.execute("select pg_advisory_xact_lock(%s, %s)", RUNNER_LOCK)

    project.heard.started = begin_upgrade
    project.heard.waiting = lambda _: project.conn.execute("commit")
    assert project.write({"1_a.sql": "create table t ()"}).up() == ["1_a.sql"]


def test_a_connection_that_is_lost_between_two_files_is_replaced(project):
    project.write({f"{n}_a.sql": f"create table t{n} ()" for n in (1, 2)})
    project.heard.finished = lambda *_: project.conn.execute(
        "select pg_terminate_backend(pid, 10000) from pg_stat_activity"
        " where datname = current_database() and application_name = 'drydock migrate'"
    )
    assert project.up() == ["1_a.sql", "2_a.sql"]
