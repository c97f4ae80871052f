import pytest

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.baseline import baseline

FILES = {f"000{n}_t.sql": f"create table t{n} ()" for n in (1, 2, 3)}
FLYWAY = "create table flyway_schema_history (installed_rank serial, version text, type text, success boolean);"
HISTORIES = {
    "Flyway": FLYWAY
    + """insert into flyway_schema_history (version, type, success) values
        ('1', 'BASELINE', true), (null, 'SQL', true), ('2.0', 'SQL', true),
        ('3', 'SQL', true), ('3', 'UNDO_SQL', true)""",
    "golang-migrate": "create table schema_migrations as select 2::bigint as version, false as dirty",
    "dbmate": "create table schema_migrations as select unnest(array['0001', '0002']) as version",
    "goose": """create table goose_db_version (id serial, version_id bigint, is_applied boolean);
        insert into goose_db_version (version_id, is_applied)
        values (0, true), (1, true), (2, true), (3, true), (3, false)""",
    "Supabase": """create schema supabase_migrations; create table supabase_migrations.schema_migrations as
        select unnest(array['0001', '0002']) as version, '{}'::text[] as statements, '' as name""",
}


@pytest.mark.parametrize("tool", HISTORIES)
def test_another_tools_history_must_be_adopted_and_can_be(project, tool):
    project.write(FILES).conn.execute(HISTORIES[tool])
    with pytest.raises(InvalidInputError, match=f"{tool}'s table.*drydock migrate baseline"):
        project.up()
    assert baseline(project.migrator()).files == ["0001_t.sql", "0002_t.sql"]
    assert baseline(project.migrator()).files == []
    assert project.up() == ["0003_t.sql"]


@pytest.mark.parametrize(
    ("history", "complaint"),
    [
        ("select 1", "No history"),
        ("create table schema_migrations as select 2 as version, true as dirty", "version 2 failed partway"),
        ("create table schema_migrations as select 7 as version, false as dirty", "the folder lacks: 7"),
        (HISTORIES["dbmate"] + ";" + HISTORIES["goose"], "several histories"),
    ],
)
def test_a_history_that_cannot_be_trusted_is_refused(project, history, complaint):
    project.write(FILES).conn.execute(history)
    with pytest.raises(InvalidInputError, match=complaint):
        baseline(project.migrator())
    assert set(project.states().values()) == {"pending"}


def test_status_names_a_history_until_it_is_adopted(project, cli):
    project.write(FILES).conn.execute(HISTORIES["goose"])
    status = ("migrate", "status", project.folder, "--dsn", project.dsn)
    said = cli(*status).stdout
    assert "goose's table" in said and f"drydock migrate baseline {project.folder}" in said
    assert "goose's table" in cli(*status, "--json").stdout
    baseline(project.migrator())
    assert cli(*status).stdout.endswith("1 file pending.\n")


def test_a_history_table_under_another_name(project):
    project.write(FILES).conn.execute("create table moved as select 1 as version, false as dirty")
    assert baseline(project.migrator(), table="moved").files == ["0001_t.sql"]


def test_up_to_a_version_runs_nothing(project, cli):
    project.write(FILES)
    assert len(baseline(project.migrator(), to="3", dry_run=True).files) == 3
    assert "2 files" in cli("migrate", "baseline", project.folder, "--to", "2", "--dsn", project.dsn).stdout
    assert list(project.states().values()) == ["baselined", "baselined", "pending"]
    assert project.tables() == []


def test_an_edit_can_be_accepted(project):
    project.write(FILES).up(to="1")
    project.write({"0001_t.sql": "-- a comment\ncreate table t1 ()"})
    assert baseline(project.migrator(), accept_edits=True).files == ["0001_t.sql"]
    assert project.up() == ["0002_t.sql", "0003_t.sql"]


@pytest.mark.parametrize("tool", ["Flyway", "golang-migrate", "dbmate", "goose"])
def test_a_history_off_the_search_path_is_not_repeated(project, tool):
    project.write(FILES).conn.execute(f"create schema meta; set search_path = meta; {HISTORIES[tool]}; reset all")
    with pytest.raises(InvalidInputError, match=r"--schema meta.*--history-table meta\.") as refusal:
        project.up()
    baseline(project.migrator(), table=refusal.value.remedy.partition("--history-table ")[2].split()[0])
    assert project.up() == ["0003_t.sql"]


def test_another_services_history_is_not_held_against_a_folder(project):
    project.write({"0_first.sql": ""} | FILES).conn.execute("""create schema auth;
        create table auth.schema_migrations as select unnest('{00,20171026211738,20171026211808}'::text[]) version""")
    project.up(to="1")
    project.conn.execute(f"create schema billing; set search_path = billing; {HISTORIES['goose']}; reset all")
    assert project.up() == ["0002_t.sql", "0003_t.sql"]


def test_an_applications_own_tables_are_not_taken_for_histories(project):
    project.write(FILES).conn.execute("""create table page_versions as select 'a' as version, 'no' as dirty;
        create table password_history as select 1 as id, 'digest' as hash, now() as created_at""")
    with pytest.raises(InvalidInputError, match="No history"):
        baseline(project.migrator())
    assert len(project.up()) == 3


def test_liquibase_may_know_a_file_by_its_logical_path(project):
    project.write({"1_a.sql": "--liquibase formatted sql logicalFilePath:db/prices\n--changeset me:1\nselect 1;"})
    project.conn.execute(
        "create table databasechangelog as select '1' id, 'me' author, 'db/prices' filename, 'EXECUTED' exectype"
    )
    with pytest.raises(InvalidInputError, match=r"have run: 1_a\.sql"):
        project.up()
    assert baseline(project.migrator()).files == ["1_a.sql"]
