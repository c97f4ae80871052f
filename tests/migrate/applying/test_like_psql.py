"""Whatever psql would apply gives the same database here."""

import pytest

from drydock.db.connect import connect
from drydock.migrate.applying.runner import Migrator
from tests.support import pgflow

AWKWARD = r"""
/* a comment; /* nested; */ with 'a quote */
create table "we;ird" ("é;" text default 'a;b''c', e text default E'\';',
    u text default U&'d\0061t;', p text default '100%');
comment on table "we;ird" is '日本語; -- not a comment
\echo not a command
';
create function dollars() returns text language plpgsql as $é$ begin return $$;$$; end; $é$;
create function atomic(x int) returns int language sql
begin atomic
    select 1;
    select case when x > 0 then case x when 1 then 2 end else 3 end;
end;
create procedure nothing() language sql begin atomic end;
create table log (n int, "end" int);;
create rule twice as on insert to "we;ird" do also (insert into log values (1); insert into log values (2));
insert into "we;ird" default values;
create table rows (id int primary key, note text);
copy rows from stdin; -- the rows are not SQL
1	it's "unbalanced; /* $$ 12abc e'\\xff'
2	\N
3	tab\there é
\.
COPY rows (id, note) FROM STDIN WITH (
    format csv, delimiter ';'
);
4;"x;y"
\.
copy rows to stdout;
prepare add(int) as insert into log values ($1);
execute add(7);
select '{"a": 1}'::jsonb ? 'a', '%s', 5 % 2;
copy rows from stdin
"""

OWN_TRANSACTIONS = """
begin; create table kept (n int); commit;
start transaction; create table discarded (n int); rollback;
begin work; insert into kept values (1); savepoint s; insert into kept values (2); rollback to s; commit and chain;
insert into kept values (3); rollback and chain; insert into kept values (4); end;
commit;
"""

NEEDS_COMMITS = {
    "a new enum value is used": """
        create type mood as enum ('ok'); create table people (m mood);
        -- next file
        alter type mood add value 'fine'; alter table people alter m set default 'fine';
    """,
    "deferred checks are pending": """
        create table a (id int primary key); create table b (a int references a deferrable initially deferred);
        insert into a values (1); insert into b values (1); alter table b add c int;
    """,
    "a routine commits": """
        create table a (n int);
        do $$ begin insert into a values (1); commit; insert into a values (2); rollback; end $$;
    """,
    "local settings end with their transaction": """
        create schema s; begin; set local search_path = s; create table inside (); commit; create table outside ();
        begin; create temp table t () on commit drop; commit; begin; create temp table t () on commit drop; commit;
    """,
    "cursors end with their transaction": "begin; declare c cursor for select 1; commit;" * 2,
    "an isolation level is chosen": """
        begin isolation level serializable; create table a as select current_setting('transaction_isolation') i; commit;
        begin; set transaction isolation level repeatable read;
        insert into a select current_setting('transaction_isolation'); commit;
    """,
    "a long expression": f"create table a (n int); create index concurrently on a ((n{' + 1' * 200}))",
    "maintenance": """
        create schema s; set search_path = s; set role pg_database_owner; reset role; create table a (n int);
        create index concurrently on a (n); create unique index concurrently b on a (n); reindex index concurrently b;
        drop index concurrently a_n_idx; vacuum analyze a; vacuum full a; reindex schema s; discard all;
        create table p (n int) partition by list (n); create table p1 partition of p for values in (1);
        alter table p detach partition p1 concurrently;
    """,
}

SETTINGS = """
create schema s; grant all on schema s to pg_database_owner; set search_path = s; set role pg_database_owner;
set datestyle = 'German'; set client_encoding = 'latin1'; set statement_timeout = '1h';
create table first (); create temp table shadow (); select set_config('app.flag', 'on', false);
-- next file
create table shadow as select current_user::text, current_setting('app.flag', true) flag, 'é' e, date '01/02/2024' d;
"""


@pytest.fixture
def same_as_psql(project, empty_dsn, psql, dump):
    def compare(text):
        project.write({f"{n}_file.sql": part for n, part in enumerate(text.split("-- next file"), 1)})
        for path in sorted(project.folder.iterdir()):
            psql(empty_dsn, path)
        outcomes = project.migrator().up()
        assert dump(project.dsn) == dump(empty_dsn)
        assert set(project.states().values()) == {"applied"}
        return outcomes

    return compare


@pytest.mark.parametrize("text", [AWKWARD, OWN_TRANSACTIONS, SETTINGS], ids=["lexing", "transactions", "settings"])
def test_in_one_transaction(same_as_psql, text):
    assert not any(each.stepwise for each in same_as_psql(text))


@pytest.mark.parametrize("case", NEEDS_COMMITS)
def test_step_by_step_where_one_transaction_would_differ(same_as_psql, case):
    assert same_as_psql(NEEDS_COMMITS[case])[-1].stepwise


def test_settings_of_a_stepwise_file_reach_neither_the_ledger_nor_the_next_file(same_as_psql):
    assert same_as_psql("-- drydock:no-transaction é\n" + SETTINGS)[0].stepwise


def test_pg_dump_output_with_data(project, empty_dsn, client_program, dump):
    with connect(empty_dsn) as conn:
        conn.execute(AWKWARD.partition("copy rows from")[0].encode())
        conn.execute("insert into rows select n, repeat(E'\\\\.;''\\r\\n', 5) from generate_series(1, 2000) n")
        conn.execute(b"create function crlf() returns int language sql as 'select\r\n1'")
    project.write({"1_dump.sql": "\\restrict 9aB\n" + client_program("pg_dump", "-d", empty_dsn) + "\\unrestrict 9aB"})
    project.write({"2_after.sql": "create table lands_in_public (); drop table lands_in_public"})
    assert project.up() == ["1_dump.sql", "2_after.sql"]
    assert dump(project.dsn) == dump(empty_dsn)


def test_pgflows_own_migrations(new_database, psql, dump):
    ours, theirs = new_database(), new_database()
    for dsn in (ours, theirs):
        pgflow.install_stand_ins(dsn)
    for path in pgflow.migration_files():
        psql(theirs, path)
    assert len(Migrator(pgflow.migrations_folder(), ours).up()) == 29
    schema = dump(ours, "--schema-only")
    assert "CREATE TABLE pgflow.worker_functions (" in schema
    assert schema == dump(theirs, "--schema-only")
