"""One folder over many schemas, and working as another role."""

import json
import uuid

import pytest
from psycopg.conninfo import make_conninfo

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.baseline import baseline
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.errors import MigrationError
from tests.migrate.conftest import Project
from tests.support.network import pgbouncer

FILES = {
    "1_a.sql": "drop table if exists t;\ncreate table t as select shared() as n",
    "2_b.sql": "reset all; update t set n = n * 10; create index concurrently on t (n)",
    "2_b.down.sql": "update t set n = n / 10",
}


@pytest.fixture
def tenants(project):
    project.conn.execute("""create schema t1; create schema t2; create schema "t3 Ö,'x"; create schema other;
        create function shared() returns int return 1""")
    return project.write(FILES)


def under(project, path):
    return project.migrator(make_conninfo(project.dsn, options=f"-c search_path={path},public"))


def test_each_schema_has_its_own_history(tenants, cli):
    def migrate(command, *options, **expected):
        return cli("migrate", command, tenants.folder, "--dsn", tenants.dsn, *options, **expected)

    migrate("up", "--schema", "t2", "--to", "1")
    migrate("up", "--schema", "t*", "--schema", "t1")
    migrate("down", "--schema", "t1")
    assert tenants.column("""table t1.t union all table t2.t union all table "t3 Ö,'x".t""") == [1, 10, 10]
    schemas = json.loads(migrate("status", "--schema", "t?", "--schema", "other", "--json").stdout)["schemas"]
    assert {name: each["pending"] for name, each in schemas.items()} == {"t1": 1, "t2": 0, "other": 2}
    assert "Did you mean other?" in migrate("up", "--schema", "t1", "--schema", "otter", expect=2).stderr
    tenants.conn.execute("create table other.schema_version as select 1 as version")
    assert "Schema other: tern's" in migrate("up", "--schema", "t1", "--schema", "other", expect=2).stderr
    assert tenants.column("table t1.t") == [1]


@pytest.mark.parametrize("schema", ["t1", None])
def test_a_schema_that_was_dropped_and_made_again_is_not_shown_as_applied(project, schema):
    project.conn.execute("create schema t1")
    project.write({"V1__a.sql": "create table t as select 1 as n", "R__v.sql": "create view v as table t"})
    migrator, name = Migrator(project.folder, project.dsn, schema=schema), schema or "public"
    migrator.up()
    project.conn.execute(f"drop schema {name} cascade; create schema {name}")
    for command in (migrator.status, migrator.up):
        with pytest.raises(InvalidInputError, match=rf"schema {name} has no tables.*V1__a\.sql") as refusal:
            command()
    project.conn.execute(refusal.value.remedy.partition("run: ")[2])
    migrator.up()
    assert project.column(f"table {name}.v") == [1]


def test_files_may_leave_their_schema_without_tables(project):
    routine = "create function f() returns void language sql as '\ncreate table later ()';"
    project.write({"1_a.sql": f'create table a ();\ncreate table "B" ();\n{routine}', "2_b.sql": 'drop table A, "B"'})
    assert (len(project.up()), project.up()) == (2, [])


def test_a_tenant_cannot_reach_the_tables_of_public(tenants):
    tenants.conn.execute("create table t as select 7 as n; alter function shared set schema t1")
    Migrator(tenants.folder, tenants.dsn, schema="t1").up()
    assert tenants.column("table public.t union all table t1.t") == [7, 10]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_another_search_path_is_not_shown_as_applied(tenants, is_recorded):
    under(tenants, "t1").up()
    if not is_recorded:
        tenants.conn.execute("delete from drydock_ops.migration_schemas")
    for command in (under(tenants, "t2").status, under(tenants, "t2").up):
        with pytest.raises(InvalidInputError, match=r"about the schema t1.*--schema t2"):
            command()
    assert [len(Migrator(tenants.folder, tenants.dsn, schema=name).up()) for name in ("t1", "t2")] == [0, 2]
    assert under(tenants, "t1").up() == under(tenants, "t2").up() == []
    assert tenants.column("table t1.t union all table t2.t") == [10, 10]


def test_a_search_path_may_change_by_a_migration_or_on_the_operators_word(tenants):
    tenants.write({"3_c.sql": f"alter database {tenants.conn.info.dbname} set search_path = t1, public"}).up()
    assert tenants.up() == []
    baseline(under(tenants, "t2"), accept_schema=True)
    assert under(tenants, "t2").up() == []


@pytest.fixture
def team(empty_dsn, tmp_path):
    """An owner role with two logins, on a database that Drydock has not seen."""
    owner, ann, bob = (f"{name}_{uuid.uuid4().hex[:8]}" for name in ("owner", "ann", "bob"))
    with connect(empty_dsn, purpose="test") as conn:
        conn.execute(f"create role {owner}; grant all on schema public to {owner}")
        for login in (ann, bob):
            conn.execute(f"create role {login} login password 'pw' in role {owner}")
        project = Project(tmp_path / "db", empty_dsn, conn).write({"1_a.sql": "reset role; create table a ()"})
        project.owner = owner
        project.ann, project.bob = (make_conninfo(empty_dsn, user=login, password="pw") for login in (ann, bob))
        yield project


def test_logins_share_the_ledger_and_the_tables_through_their_role(team):
    team.conn.execute(f"grant create on database {team.conn.info.dbname} to {team.owner}")
    Migrator(team.folder, team.ann, role=team.owner).up()
    Migrator(team.write({"2_b.sql": "create table b (); vacuum b"}).folder, team.bob, role=team.owner).up()
    query = "select distinct tableowner from pg_tables where schemaname in ('public', 'drydock_ops')"
    assert (team.tables(), team.column(query)) == (["a", "b"], [team.owner])


def test_a_login_that_is_denied_the_ledger_is_told_what_works(team):
    team.conn.execute(f"grant create on database {team.conn.info.dbname} to {team.owner}")
    team.migrator(team.ann).up()
    with pytest.raises(InvalidInputError, match=f"--role {team.owner}") as denied:
        team.write({"2_b.sql": "create table b ()"}).migrator(team.bob).up()
    with connect(team.ann, purpose="test") as conn:
        conn.execute(denied.value.remedy.rpartition("run: ")[2])
    assert len(Migrator(team.folder, team.bob, role=team.owner).up()) == 1


@pytest.mark.parametrize("made", ["authorization {}", "; grant usage, create on schema drydock_ops to {}"])
def test_a_schema_made_by_the_dba_serves_a_role_without_create(team, made):
    team.conn.execute(f"create schema drydock_ops {made.format(team.owner)}")
    Migrator(team.folder, team.ann, role=team.owner).up()
    assert team.tables() == ["a"]


def test_a_role_without_create_is_told_what_the_dba_should_run(team):
    with pytest.raises(MigrationError) as denied:
        Migrator(team.folder, team.ann, role=team.owner).up()
    team.conn.execute(denied.value.remedy.rpartition("run: ")[2])
    assert len(Migrator(team.folder, team.ann, role=team.owner).up()) == 1


def test_a_pooler_does_not_get_to_drop_the_schema(tenants, local_server):
    with pgbouncer(local_server, tenants.dsn, pool_size=2) as pooled, pytest.raises(InvalidInputError, match="pooler"):
        Migrator(tenants.folder, pooled, schema="t1").up()
    assert tenants.tables() == []
