"""No history of a folder's files is passed over, and none is read as saying more than it does."""

import hashlib
import zlib

import pytest

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.baseline import baseline
from tests.migrate.reading.test_layouts import ADD, CREATE, DRIZZLE, MULTIPLY, cents, journal

FILES = {"001_times.sql": MULTIPLY, "002_plus.sql": ADD}
DIGEST = hashlib.sha256(MULTIPLY.encode()).hexdigest()
ATLAS = """create schema atlas_schema_revisions; create table atlas_schema_revisions.atlas_schema_revisions
    (version text, type int, applied int, total int, partial_hashes jsonb);
    insert into atlas_schema_revisions.atlas_schema_revisions values ('.atlas_cloud_identifier', 2, 0, 0), """


@pytest.mark.parametrize(
    "history",
    [
        "schema_migrations as select 'db/001_times.sql' as filename",
        "schema_migrations as select '001_times' as version",
        "migrations as select 1 as id, 'times' as name, '' as hash, now() as executed_at",
        "schemaversions as select 'App.Scripts.001_Times.sql' as scriptname",
        "refinery_schema_history as select 1 as version, 'times' as name",
        "app_migrations as select '001' as version",
        "version_schema as select 1 as version",
    ],
)
def test_what_a_table_of_no_known_tool_lists_is_not_repeated(project, history):
    project.write(FILES).conn.execute(f"{CREATE}{MULTIPLY} create table {history}")
    with pytest.raises(InvalidInputError, match=r"have run: 001_times\.sql\..*baseline DIR --to VERSION"):
        project.up()
    baseline(project.migrator(), to="1")
    assert (project.up(), cents(project)) == (["002_plus.sql"], [105])


@pytest.mark.parametrize(
    "table",
    [
        "bird_migrations as select 1 as id, 'swift' as name, 2 as flock",
        "page_versions as select 1 as version, '001_times.sql' as attachment",
        "django_migrations as select 'auth' as app, '001_times' as name",
    ],
)
def test_a_table_that_is_about_something_else_stops_nothing(project, table):
    project.write(FILES).conn.execute(f"{CREATE} create table {table}")
    assert len(project.up()) == 2


def test_files_may_keep_a_history_of_their_own(project):
    project.write({"1_a.sql": "create table schema_log as select 2 as version, '1_a.sql' as file"}).up()
    assert project.write({"2_b.sql": CREATE}).up() == ["2_b.sql"]


@pytest.mark.parametrize(
    ("files", "history"),
    [
        (FILES, f"{ATLAS} ('001', 2, 1, 1)"),
        ({"000_a.sql": CREATE} | FILES, f"{ATLAS} ('001', 1, 0, 0)"),
        (
            {"2024-01-15-093000-times/up.sql": MULTIPLY, "2024-01-16-093000_plus/up.sql": ADD},
            "create table __diesel_schema_migrations as select '20240115093000times' as version, now() as run_on",
        ),
        (
            {"0_init/migration.sql": MULTIPLY, "1_plus/migration.sql": ADD},
            f"create table _prisma_migrations as select 'init' as migration_name, '{DIGEST}' as checksum,"
            " now() as finished_at, null as rolled_back_at",
        ),
    ],
    ids=["Atlas", "Atlas's baseline", "Diesel with no underscore", "Prisma, renamed"],
)
def test_a_history_is_adopted(project, files, history):
    project.write(files).conn.execute(CREATE + MULTIPLY + history)
    with pytest.raises(InvalidInputError, match="have run"):
        project.up()
    baseline(project.migrator())
    project.up()
    assert cents(project) == [105]


def test_drizzles_files_with_one_text_are_told_apart(project):
    project.write({"0000_a.sql": MULTIPLY, "0001_b.sql": MULTIPLY} | journal("0000_a", "0001_b"))
    project.conn.execute(f"{DRIZZLE} insert into drizzle.__drizzle_migrations values (1, '{DIGEST}', 100)")
    assert baseline(project.migrator()).files == ["0000_a.sql"]


def test_only_flyways_last_run_of_a_repeatable_file_counts(project):
    text = "create or replace view prices as select 1 as cents"
    crc = int.from_bytes(zlib.crc32(text.encode()).to_bytes(4), signed=True)
    project.write({"R__v.sql": text}).conn.execute(f"""create view prices as select 2 as cents;
        create table flyway_schema_history as select *, null as version, 'SQL' as type, 'R__v.sql' as script,
        true as success from (values (1, {crc}), (2, 5)) runs (installed_rank, checksum)""")
    with pytest.raises(InvalidInputError, match="No history"):
        baseline(project.migrator())
    project.up()
    assert cents(project) == [1]
