"""Other tools' folders: what each one does to the data, and what is refused before anything changes."""

import hashlib
import json
import re

import pytest

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.baseline import baseline
from drydock.migrate.ledger.plan import Allowed
from drydock.migrate.reading.folder import open_folder, read_folder
from drydock.migrate.reading.new import create_migration
from tests.migrate.conftest import Project

CREATE = "create table prices as select 1 as cents;\n"
MULTIPLY, DIVIDE = "update prices set cents = cents * 100;\n", "update prices set cents = cents / 100;\n"
ADD, SUBTRACT = "update prices set cents = cents + 5;\n", "update prices set cents = cents - 5;\n"
UPS, DOWNS = (CREATE, MULTIPLY, ADD), ("drop table prices;\n", DIVIDE, SUBTRACT)


def marked(up, down, names=("1_a.sql", "2_b.sql", "3_c.sql")):
    return {name: f"{up}\n{one}{down}\n{other}" for name, one, other in zip(names, UPS, DOWNS, strict=True)}


def paired(up, down, names=("1_a", "2_b", "3_c")):
    return {
        pattern.format(name): text
        for pattern, texts in ((up, UPS), (down, DOWNS))
        for name, text in zip(names, texts, strict=True)
        if pattern
    }


def journal(*tags):
    return {"meta/_journal.json": json.dumps({"entries": [{"tag": t, "when": 100 + n} for n, t in enumerate(tags)]})}


DIESEL = ("00000000000000_setup", "2024-01-15-093000_b", "2024-01-15-093000-0000_c")
DRIZZLE = "create schema drizzle; create table drizzle.__drizzle_migrations (id serial, hash text, created_at bigint);"
# Each tool's folder, and its history once it has applied the first two files.
TOOLS = {
    "node-pg-migrate": (
        marked("-- Up Migration", "-- Down Migration"),
        "create table pgmigrations as select 1 as id, unnest('{1_a,2_b}'::text[]) as name, now() as run_on",
    ),
    "tern": (marked("", "---- create above / drop below ----"), "create table schema_version as select 2 as version"),
    "sql-migrate": (
        marked("-- +migrate Up", "-- +migrate Down", ("1-a.sql", "20240115-b.sql", "20240115-c.sql")),
        "create table gorp_migrations as select unnest('{1-a.sql,20240115-b.sql}'::text[]) as id, now() as applied_at",
    ),
    "Prisma": (
        paired("{}/migration.sql", "{}/down.sql", ("0_init", "20240115_b", "20240115_c")) | {"migration_lock.toml": ""},
        """create table _prisma_migrations (migration_name text, finished_at date, rolled_back_at date);
        insert into _prisma_migrations values ('0_init', now(), null), ('20240115_b', null, now()),
            ('20240115_b', now(), null), ('20240115_c', null, now())""",
    ),
    "Diesel": (
        paired("{}/up.sql", "{}/down.sql", DIESEL) | {"data.sql": "drop table prices", ".keep": ""},
        "create table __diesel_schema_migrations as"
        " select unnest('{00000000000000,20240115093000}'::text[]) as version, now() as run_on",
    ),
    "Drizzle": (
        paired("{}.sql", None, ("0000_a", "0001_z", "0001_c")) | journal("0000_a", "0001_z", "0001_c"),
        DRIZZLE + "insert into drizzle.__drizzle_migrations (hash, created_at) values ('edited since', 100),"
        f" ('{hashlib.sha256(MULTIPLY.encode()).hexdigest()}', 7)",
    ),
    "numbered files": (
        paired("{}.up.sql", "{}.down.sql") | {"._1_a.up.sql": b"\x00\x05\x16\x07"},
        "create table _sqlx_migrations as select generate_series(1, 2) as version, '' as description,"
        " now() as installed_on, true as success, 0 as execution_time",
    ),
    "yoyo": (
        paired("{}.sql", "{}.rollback.sql", ("0001.a", "20240115_01_x7b-b", "20240115_02_c9d-c")),
        "create table _yoyo_migration as"
        " select unnest('{0001.a,20240115_01_x7b-b}'::text[]) as migration_id, now() as applied_at_utc",
    ),
    "postgrator": (
        {f"00{n + 1}.{way}.x.sql": texts[n] for way, texts in (("do", UPS), ("undo", DOWNS)) for n in range(3)},
        "create table schemaversion as select generate_series(0, 2) as version, '' as name, '' as md5",
    ),
    "numbered -up and -down files": (
        paired("{}-up.sql", "{}-down.sql", ("2023-12-31-a", "2024-01-15-b", "2024-02-01-c")),
        None,
    ),
    "Liquibase": (
        paired("{}.sql", None)
        | {"2_b.sql": f"--liquibase formatted sql\n--changeset me:1 dbms:postgresql\n{MULTIPLY}"},
        "create table databasechangelog as select '1' as id, 'me' as author, 'EXECUTED' as exectype,"
        " unnest('{db/1_a.sql,db/2_b.sql}'::text[]) as filename",
    ),
}


def cents(project):
    return project.column("select cents from prices")


@pytest.mark.parametrize("tool", TOOLS)
def test_only_the_up_halves_run_and_in_order(project, tool):
    assert len(project.write(TOOLS[tool][0]).up()) == 3
    assert cents(project) == [105]
    assert open_folder(project.folder).layout.tool == tool
    if read_folder(project.folder)[-1].down:
        project.down()
        assert cents(project) == [100]
        project.down(to="0")
        assert project.tables() == []


@pytest.mark.parametrize("tool", [tool for tool in TOOLS if TOOLS[tool][1]])
def test_what_a_tools_history_lists_is_adopted_and_never_repeated(project, tool):
    files, history = TOOLS[tool]
    project.write(files).conn.execute(CREATE + MULTIPLY + history)
    with pytest.raises(InvalidInputError, match=r"says that these files have run.*migrate baseline"):
        project.up()
    assert len(baseline(project.migrator()).files) == 2
    project.up()
    assert cents(project) == [105]


def test_a_history_under_another_name_and_series_is_found(project):
    files, history = TOOLS["sql-migrate"]
    project.write(files).conn.execute(
        history.replace("gorp_migrations", "app_migrations").replace("1-a.sql,20240115-b", "001_A")
    )
    with pytest.raises(InvalidInputError, match=r"sql-migrate's table public\.app_migrations"):
        project.migrator(series="billing").up()
    project.up(allowed=Allowed(repeats=True))
    assert cents(project) == [105]


def test_the_other_tool_may_go_on_after_it_was_adopted(project):
    files, history = TOOLS["tern"]
    project.write(files).conn.execute(CREATE + MULTIPLY + history)
    baseline(project.migrator())
    assert project.down() == project.up(to="2") == ["2_b.sql"]
    project.conn.execute(ADD + "update schema_version set version = 3")
    with pytest.raises(InvalidInputError, match=r"have run: 3_c\.sql"):
        project.up()
    assert baseline(project.migrator()).files == ["3_c.sql"]
    assert (project.up(), cents(project)) == ([], [105])


def test_an_adopted_history_is_not_held_against_a_second_folder(project, tmp_path):
    files, history = TOOLS["tern"]
    project.write(files).conn.execute(history)
    baseline(project.migrator())
    second = Project(tmp_path / "second", project.dsn, project.conn).write({"1_x.sql": "create table x ()"})
    assert len(second.migrator(series="second").up()) == 1


STRAY_MARKERS = [
    "-- Down", "--DOWN", "-- ===== down =====", "/* Down */", "-- rollback", "-- Rollback script:", "-- //@UNDO",
    "# --- !Downs", "-- +micrate Down", "-- migrate down", "-- migrate:rollback", "-- @down", "-- Down Migration",
    "-- DOWN (by hand)", "-- Down: undoes the above", "-- create above / drop below", "-- goose Down", "-- Revert",
    "-- Rollback: divide again", "-- ROLLBACK BELOW THIS LINE", "-- Down for 0002", "-- direction: down",
    "---- create above / drop below ----".replace(" ", "\xa0"), "-- MigrateDown", "-- +gooseDown", "-- teardown",
    "-- rambler down", "-- v2 down", "-- Rollback plan", "-- To revert, run:", "-- If you need to roll back, run this:",
    "-- SQL in this section is executed when the migration is rolled back.", "-- SQL to undo the change goes here.",
    "-- This file should undo anything in `up.sql`", "-- Add down migration script here", "-- DOWN 002_prices",
    "-- Rollback: see below", "-- Down: scale down again", "-- Backout", "-- 002_prices.down.sql", "-- Rollback logic",
    "-- Migration 002: prices (down)", "-- def downgrade():", "-- END UP / BEGIN DOWN", "-- Undo the above",
    "-- Revert everything above", "-- Emergency rollback procedure", "-- Running downgrade 27c6 -> ae10",
]  # fmt: skip
LIQUIBASE = "--liquibase formatted sql\n--changeset me:1 "
REFUSED = [
    *(({"2_b.sql": f"{MULTIPLY}{line}\n{DIVIDE}"}, "2_b.sql:2: .* looks like the start") for line in STRAY_MARKERS),
    ({"2_b.sql": f"-- acme up\n{MULTIPLY}-- acme down\n{DIVIDE}"}, "2_b.sql:3: .* looks like"),
    ({"2_b.sql": "create table t ();\n-- Run this to undo it all\ndrop table if exists t"}, "2_b.sql:2: .* looks like"),
    ({"2_b.sql": f"-- Down\n{DIVIDE}-- Up\n{MULTIPLY}"}, "2_b.sql:1: .* looks like"),
    ({"2_b.sql": f"{ADD}-- Up Migration\n{ADD}-- Down Migration\n"}, "2_b.sql:2: node-pg-migrate leaves out"),
    ({"2_copy.py": "", "3_drop.sql": ""}, r"2_copy\.py is numbered like a migration for yoyo"),
    ({"2_copy.sql.txt": ""}, r"2_copy\.sql\.txt is numbered"),
    ({"2_copy/run.go": ""}, r"2_copy/run\.go is numbered"),
    ({"old/v2.sql": MULTIPLY}, r"old/v2\.sql has no place.*numbered files.*Flyway"),
    ({"2_b.mysql.up.sql": MULTIPLY}, "is meant for mysql"),
    ({"2_b.sql": f"{LIQUIBASE}context:test\n{MULTIPLY}"}, r"2_b\.sql:2: .*context:test.*Liquibase"),
    ({"2_b.sql": f"{LIQUIBASE}(context:test)\n{MULTIPLY}"}, r"2_b\.sql:2: .*context:test.*Liquibase"),
    ({"2_b.sql": f"--changeset me: 1 labels:demo\n{MULTIPLY}"}, r"2_b\.sql:1: .*labels:demo.*Liquibase"),
    ({"2_b.sql": f"{LIQUIBASE}dbms:all,!postgresql\n{MULTIPLY}"}, r"2_b\.sql:2: .*dbms:all.*Liquibase"),
    ({"2_b.sql": f"{DIVIDE}-- +migrate Up\n{MULTIPLY}"}, r"2_b\.sql:2: sql-migrate leaves out"),
    ({"2_up_b.sql": f"-- depends: 1_a\n{MULTIPLY}", "2_down_b.sql": DIVIDE}, "both have version 2. If one undoes"),
    ({"2b_copy.py": ""}, r"2b_copy\.py is numbered"),
    ({"2_b.sql": f"{LIQUIBASE}dbms:h2,!postgresql\n{MULTIPLY}"}, r"2_b\.sql:2: .*dbms:h2.*Liquibase"),
    ({"2_b.sql": f"{LIQUIBASE}\n--precondition-sql-check expectedResult:0 select 1\n{ADD}"}, r"2_b\.sql:3: "),
    ({"2_b.sql": '\n{{ template "shared/x.sql" }}'}, r"2_b\.sql:2: .*tern's template"),
    ({"2_b.sql": f"-- depends: 3_c\n{ADD}", "3_c.sql": ""}, r"2_b\.sql:1: yoyo would run 3_c first"),
    ({"2_b-up.sql": MULTIPLY, "3_b-down.sql": DIVIDE}, "looks like the down file of 2_b-up"),
    ({"2_b.sql": MULTIPLY} | journal("1_a"), r"2_b\.sql is not listed in Drizzle's"),
    ({"2_b.sql": MULTIPLY} | journal("2_b", "1_a"), r"Drizzle runs 2_b\.sql before 1_a\.sql"),
    ({"15-01-2024-b.sql": "", "15-12-2023-c.sql": ""}, "both have version 15"),
    ({"V2__b.sql": MULTIPLY, "V2__b.sql.conf": "\nshouldExecute=false"}, r"V2__b\.sql\.conf:2: .*Flyway"),
    ({"2_b.sql": f"-- +goose Up\n{MULTIPLY}-- +goose Dwon\n{DIVIDE}"}, r"2_b\.sql:3: .*Dwon.*goose"),
    ({"2_b.sql": f"-- +migrate Up\n{MULTIPLY}-- +migrate Dn\n{DIVIDE}"}, r"2_b\.sql:3: .*Dn.*sql-migrate"),
    ({"2_b.sql": f"-- migrate:up\n{MULTIPLY}-- migrate:donw\n{DIVIDE}"}, r"2_b\.sql:3: .*donw.*dbmate"),
    ({"2_b.sql": f"-- depends: 1_a\n{MULTIPLY}", "2_revert_b.sql": DIVIDE}, "both have version 2. If one undoes"),
    ({"2_up.sql": MULTIPLY, "3_down.sql": DIVIDE}, "looks like the down file of 2_up"),
    ({"V2__b.sql": MULTIPLY, "V2__b.sql.CONF": "shouldExecute=false"}, r"V2__b\.sql\.CONF:1: .*Flyway"),
    ({"V2__b.sql": "", "afterMigrate.sh": ""}, r"afterMigrate\.sh is a callback"),
    ({"V2__b.java": ""}, r"V2__b\.java is numbered like a migration for Flyway"),
    ({"V2__b.sql": "", "beforeMigrate.sql": ""}, r"beforeMigrate\.sql is a callback"),
]  # fmt: skip


@pytest.mark.parametrize(("files", "complaint"), REFUSED)
def test_what_does_not_fit_is_refused_before_the_first_file_runs(project, files, complaint):
    first = "V1__a.sql" if min(files).startswith("V") else "1_a.sql"
    with pytest.raises(InvalidInputError, match=complaint):
        project.write({first: CREATE, **files}).up()
    assert project.tables() == []


@pytest.mark.parametrize(
    "text",
    [
        f"{CREATE}-- Round down to whole cents\n{MULTIPLY}",
        f"{CREATE}-- Down payments are in cents\n{MULTIPLY}",
        f"{CREATE}-- Rollback: not possible\n{MULTIPLY}",
        f"{CREATE}-- To revert, run:\n--   update prices set cents = cents / 100;\n{MULTIPLY}",
        f"{CREATE}create table votes (\n  ayes int, -- up\n  noes int -- down\n);\n{MULTIPLY}",
        f"{CREATE}create table parts ();\n-- Break down by region\n{MULTIPLY}drop table parts;",
        f"{CREATE}select $$\n-- migrate:up\n-- migrate:down\n$$;\n{MULTIPLY}",
        f"{CREATE}/*\n-- +goose Down\ndrop table prices;\n*/\n{MULTIPLY}",
        f"{CREATE}-- Rollback: drop table prices;\n{MULTIPLY}",
        f"{CREATE}-- Revert the change that 0007 made\n{MULTIPLY}",
        f"-- Rollback:\n--   drop table prices;\n{CREATE}{MULTIPLY}",
        f"{CREATE}{MULTIPLY}-- Down\n-- drop table prices;",
        f"-- Up Migration\n{CREATE}{MULTIPLY}-- Down Migration\n-- drop table prices;",
        f"-- Up Migration\n{CREATE}/*\n-- Down Migration\ndrop table prices;\n*/\n{MULTIPLY}",
        f"{CREATE}select '\n-- Down\n${{x}} {{{{ .y }}}}';\n{MULTIPLY}",
    ],
)
def test_a_file_that_only_speaks_of_going_down_runs_whole_and_has_the_checksum_of_the_whole(project, text):
    project.write({"1_scale_down.sql": text, "1_notes.md": "", "1_data.csv": ""}).up()
    assert cents(project) == [100]
    checksums = project.column("select checksum from drydock_ops.migrations where series = 'app'")
    assert checksums == ["sha256-lf:" + hashlib.sha256(text.strip().encode()).hexdigest()]


def test_a_down_half_may_be_written_later(project):
    project.write({"1_a.sql": f"-- Up Migration\n{CREATE}-- Down Migration\n"}).up()
    project.write({"1_a.sql": f"-- Up Migration\n{CREATE}-- Down Migration\ndrop table prices"}).down()
    assert project.tables() == []


def test_a_file_stays_applied_when_another_comes_to_share_its_first_number(project):
    project.write({"20240114_01_a.sql": CREATE, "20240115_01_b.sql": MULTIPLY, "20240115_01_b.down.sql": DIVIDE}).up()
    assert [each.version for each in project.migrator().status()] == ["20240114", "20240115"]
    project.write({"20240115_02_c.sql": ADD, "20240115_02_c.down.sql": SUBTRACT})
    assert (project.up(), cents(project)) == (["20240115_02_c.sql"], [105])
    project.down(to="20240114_01")
    assert cents(project) == [1]
    assert list(project.states().values()) == ["applied", "pending", "pending"]


def test_an_empty_down_half_does_not_block_the_way_down(project):
    project.write(
        marked("-- migrate:up", "-- migrate:down") | {"3_c.sql": f"-- migrate:up\n{ADD}-- migrate:down\n-- no"}
    )
    project.up()
    assert project.down(to="0") == ["3_c.sql", "2_b.sql", "1_a.sql"]
    assert project.tables() == []


def test_a_file_that_was_applied_while_empty_runs_once_it_is_filled_in(project):
    project.write({"1_a.sql": CREATE, "2_b.sql": "-- to do"}).up()
    assert project.write({"2_b.sql": MULTIPLY}).up() == ["2_b.sql"]
    assert (project.up(), cents(project)) == ([], [100])


@pytest.mark.parametrize(
    "files",
    [
        {"1_a.sql": "-- no-transaction\nselect 1"},
        {"1_a.sql": "-- transactional: false\nselect 1"},
        {"1_a.sql": "---- tern: disable-tx ----\nselect 1"},
        {"1_a.sql": "-- +goose Up\nselect 1;\n-- +goose Down\n-- +goose NO TRANSACTION"},
        {"1_a/up.sql": "select 1", "1_a/metadata.toml": "run_in_transaction = false"},
        {"V1__a.sql": "select 1", "V1__a.sql.conf": "executeInTransaction=false\r\nshouldExecute=true\r\n"},
    ],
)
def test_each_tools_way_to_decline_a_transaction(tmp_path, files):
    (migration,) = read_folder(Project(tmp_path, None, None).write(files).folder)
    assert migration.up.script.why_stepwise()


def test_drizzles_breakpoint_ends_a_statement(project):
    project.write({"0000_a.sql": f"{CREATE[:-2]}\n--> statement-breakpoint\n{MULTIPLY}"} | journal("0000_a")).up()
    assert cents(project) == [100]


@pytest.mark.parametrize("tool", [tool for tool in TOOLS if tool != "Drizzle"])
def test_a_new_file_comes_last_in_the_same_layout(tmp_path, tool):
    created = create_migration(Project(tmp_path, None, None).write(TOOLS[tool][0]).folder, "more")
    folder = open_folder(tmp_path)
    assert (folder.layout.tool, len(folder.migrations), tmp_path / folder.migrations[-1].file) == (tool, 4, created[0])


@pytest.mark.parametrize(
    ("newest", "expected"),
    [
        ("1600000000000_a.sql", r"(1[7-9]|2\d)\d{11}"),
        ("20200115_07_a.sql", r"20[2-9]\d{5}_01"),
        ("2020-01-15-a.sql", r"20(2[5-9]|[3-9]\d)-\d\d-\d\d"),
        ("0007_2_factors.sql", "0008"),
    ],
)
def test_a_new_version_is_written_as_the_newest_is(tmp_path, newest, expected):
    (created,) = create_migration(Project(tmp_path, None, None).write({newest: ""}).folder, "b")
    assert re.fullmatch(f"({expected})_b.sql", created.name)


def test_the_layout_is_said(project, cli):
    project.write(TOOLS["Diesel"][0])
    said = cli("migrate", "up", project.folder, "--dsn", project.dsn).stderr
    assert re.search(r"Layout: Diesel\. Not run.*data\.sql", said)
    assert (
        json.loads(cli("migrate", "status", project.folder, "--json", "--dsn", project.dsn).stdout)["layout"]
        == "Diesel"
    )


def test_a_misnamed_file_in_a_migrations_own_folder_is_not_passed_over(project):
    with pytest.raises(InvalidInputError, match=r"2_b/migraton\.sql has no place.*Prisma"):
        project.write({"1_a/migration.sql": CREATE, "2_b/migraton.sql": MULTIPLY}).up()
    assert project.tables() == []


@pytest.mark.parametrize(
    "files",
    [
        {"1_a.sql": f"-- depends: nothing\n{CREATE}", "2_b-up.sql": MULTIPLY, "2_b-down.sql": DIVIDE},
        {"1_a.sql": CREATE, "1_a.rollback.sql": "", "2_b.sql": MULTIPLY, "2_b_down.sql": DIVIDE},
        {"V1__a.sql": CREATE, "V2__multiply.sql": MULTIPLY, "U2__divide.sql": DIVIDE},
    ],
)
def test_a_down_file_is_paired_with_its_up_file(project, files):
    project.write(files).up()
    assert cents(project) == [100]
    project.down()
    assert cents(project) == [1]


def test_a_changeset_ends_a_statement_and_may_rule_out_other_databases(project):
    first, second = CREATE.rstrip(";\n"), "--changeset me:2 dbms:!oracle,!h2"
    project.write({"1_a.sql": f"{LIQUIBASE}\n{first}\n--rollback drop table prices\n{second}\n{MULTIPLY}"}).up()
    assert cents(project) == [100]


@pytest.mark.parametrize(
    ("files", "way_out"),
    [
        ({"1_a.sql": f"-- +goose Up\n{CREATE}-- Down\n{DIVIDE}"}, "with `-- +goose Up` and `-- +goose Down`"),
        ({"1_a.sql": f"{CREATE}-- Down\n{DIVIDE}", "tern.conf": ""}, "with `---- create above / drop below ----`"),
        ({"1_a.sql": f"{CREATE}-- Down\n{DIVIDE}"}, "down file, named like 0001_name.down.sql"),
        ({"V1__a.sql": f"{CREATE}-- Down\n{DIVIDE}"}, "down file, named like U1__name.sql"),
        ({"1_a/migration.sql": f"{CREATE}-- Down\n{DIVIDE}"}, "down file, named like 0001_name/down.sql"),
        ({"0_a.sql": f"{CREATE}-- Down\n{DIVIDE}"} | journal("0_a"), "move what follows out of the folder"),
        ({"db/1_a.sql": CREATE, "seed.sql": ""}, "give their folder, which ends in /db."),
        ({"db/.keep": "", "db/1_a/up.sql": CREATE}, "give their folder, which ends in /db."),
        ({"1_a.up.sql": CREATE, "1_a.postgres.up.sql": CREATE}, "pop runs only the one for postgres"),
    ],
)
def test_the_way_out_fits_the_folder(project, files, way_out):
    with pytest.raises(InvalidInputError) as refusal:
        project.write(files).up()
    assert way_out in refusal.value.remedy
