"""The ledger, planning, and what commits together."""

import json

import pytest

from drydock.db.connect import connect
from drydock.db.errors import IncompatibleSchemaError, InvalidInputError
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.errors import MigrationError
from drydock.migrate.ledger.plan import Allowed
from drydock.migrate.observer import Observer
from tests.support.waiting import scalar


def table_files(*numbers):
    ups = {f"{n}_t.up.sql": f"create table t{n} ();" for n in numbers}
    return ups | {f"{n}_t.down.sql": f"drop table t{n};" for n in numbers}


def test_the_commands_on_a_database_without_drydock(empty_dsn, cli, tmp_path):
    folder = tmp_path / "my db"
    (tmp_path / cli("migrate", "new", "my db", "first").stdout.strip()).write_text(
        "-- migrate:up\ncreate table a ();\n-- migrate:down\ndrop table a;"
    )
    assert "1 file pending." in cli("migrate", "status", folder).stdout
    assert "would apply 0001_first.sql in one transaction" in cli("migrate", "up", folder, "--dry-run").stdout
    with connect(empty_dsn) as conn:
        assert scalar(conn, "select to_regnamespace('drydock_ops')") is None

    (folder / "0002_[bold].sql").write_text("select 1;\n\nselect 'é',\n  nope;")
    failed = cli("migrate", "up", folder, "--json", expect=1)
    assert [each["file"] for each in json.loads(failed.stdout)["files"]] == ["0001_first.sql"]
    assert '0002_[bold].sql:4: column "nope" does not exist' in failed.stderr
    assert "Nothing in 0002_[bold].sql took effect." in failed.stderr
    status = json.loads(cli("migrate", "status", folder, "--json").stdout)
    assert [each["state"] for each in status["files"]] == ["applied", "pending"]
    assert "reverted with 0001_first.sql" in cli("migrate", "down", folder).stdout


def test_up_and_down_to_a_version(project):
    project.write(table_files(1, 2, 10))
    assert project.up(to="02") == ["1_t.up.sql", "2_t.up.sql"]
    assert project.up() == ["10_t.up.sql"]
    assert project.up() == []
    assert project.down(to="0", dry_run=True) == ["10_t.down.sql", "2_t.down.sql", "1_t.down.sql"]
    assert project.down() == ["10_t.down.sql"]
    assert project.down(to="1") == ["2_t.down.sql"]
    assert project.tables() == ["t1"]
    with pytest.raises(InvalidInputError, match="no version 11"):
        project.up(to="11")


def test_down_starts_only_if_every_file_has_a_way_down(project):
    project.write({"1_a.sql": "create table a ()"} | table_files(2)).up()
    with pytest.raises(InvalidInputError, match=r"no way down for 1_a\.sql"):
        project.down(to="0")
    assert project.tables() == ["a", "t2"]


@pytest.mark.parametrize(
    "text",
    [
        "create table a (); select 1 / 0",
        "create table a (); vacuum a; selcet 1",
        "create table a (); vacuum a; lock a; insert into a default values",
        "begin\ncreate table a ();\ncommit;",
        "begin; create table a (); commit; begin; create table b (); commit; select 1 / 0",
        "-- drydock:verify select count(*) = 1 from a\nbegin; create table a (); commit;",
        "create table a ();\n-- drydock:verify\nselect true\nfrom a;",
        "create table a ();\n-- drydock:verify select null::boolean",
        "create table a ();\n-- drydock:verify select 1",
        "create table a ();\n-- drydock:verify with w as (insert into a default values) select true",
        "-- drydock:require select to_regclass('a') is not null\ncreate table a ();",
        "create table a (n int unique deferrable initially deferred); insert into a values (1), (1)",
        "-- drydock:verify select false\nbegin isolation level serializable; create table a (); commit;",
    ],
)
def test_a_file_that_fails_leaves_nothing(project, text):
    project.write({"1_a.sql": text})
    with pytest.raises(MigrationError, match=r"(?s)1_a\.sql:\d: .*Nothing in 1_a\.sql took effect"):
        project.up()
    assert (project.tables(), project.states()) == ([], {"1_a.sql": "pending"})


def test_a_file_its_checks_and_its_ledger_row_share_a_transaction(project):
    checks = "-- drydock:require select to_regclass('a') is null\n-- drydock:verify select count(*) = 1 from a\n"
    project.write({"1_a.sql": checks + "begin; create table a as select 1; commit;"}).up()
    assert project.column("select xmin from a") == project.column(
        "select xmin from drydock_ops.migrations where series = 'app'"
    )


def test_a_later_file_that_cannot_be_read_stops_the_run_before_it_starts(project):
    with pytest.raises(InvalidInputError, match=r"2_b\.sql:1"):
        project.write({"1_a.sql": "create table a ()", "2_b.sql": "\\connect other"}).up()
    assert project.tables() == []


def test_an_edited_file_is_refused_with_a_diff(project):
    project.write({"1_a.sql": "create table a (n int default 1);\nselect 2;\n"}).up()
    assert project.write({"1_a.sql": "\ufeffcreate table a (n int default 1);\r\nselect 2;\r\n"}).up() == []
    project.write({"1_a.sql": "create table a (n int default 2);\nselect 2;\n"} | table_files(2))
    with pytest.raises(
        InvalidInputError, match=r"-create table a \(n int default 1\);\n\+create table a \(n int default 2"
    ):
        project.up()
    assert project.states() == {"1_a.sql": "edited", "2_t.up.sql": "pending"}


def test_a_renamed_file_is_the_same_and_another_under_its_number_is_not(project):
    project.write({"1_a.sql": "select 1"}).up()
    (project.folder / "1_a.sql").rename(project.folder / "0001_b.sql")
    assert project.up() == []
    with pytest.raises(InvalidInputError, match=r"applied as 1_a\.sql, and 0001_b\.sql is a different file"):
        project.write({"0001_b.sql": "select 2"}).up()


def test_a_late_file_needs_permission_and_is_the_first_to_go_down(project):
    project.write(table_files(1, 3)).up()
    project.write(table_files(2, 4))
    with pytest.raises(InvalidInputError, match=r"2_t\.up\.sql arrived late: 3_t\.up\.sql"):
        project.up()
    assert project.up(to="2", allowed=Allowed(late=True)) == ["2_t.up.sql"]
    assert project.down() == ["2_t.down.sql"]


def test_a_gap_is_refused_but_an_older_checkout_is_not(project):
    project.write({f"{n}_a.sql": "select 1" for n in (1, 2, 3)}).up()
    (project.folder / "3_a.sql").unlink()
    assert project.up() == []
    (project.folder / "1_a.sql").unlink()
    assert project.states() == {"1_a.sql": "missing", "2_a.sql": "applied", "3_a.sql": "ahead"}
    project.write({"4_a.sql": "select 1"})
    with pytest.raises(InvalidInputError, match=r"not in the folder: 1_a\.sql, 3_a\.sql"):
        project.up()
    assert project.up(allowed=Allowed(missing=True)) == ["4_a.sql"]


def test_each_series_has_its_own_history(project):
    project.write({"1_a.sql": "create table if not exists a (); insert into a default values"}).up()
    assert len(project.migrator(series="other").up()) == 1
    with pytest.raises(InvalidInputError):
        Migrator(project.folder, project.dsn, "drydock")


def test_a_ledger_from_an_incompatible_future_is_left_alone(project):
    project.conn.execute("update drydock_ops.schema_version set version = 999, oldest_client = 999")
    with pytest.raises(IncompatibleSchemaError, match="too new"):
        project.write(table_files(1)).up()
    assert project.tables() == []


def test_passwords_reach_neither_the_ledger_nor_a_message(project):
    text = r"""
        begin; create role never password 'hunter2'; alter role never password E'a\'hunter2';
        do $$ begin execute 'alter role never password ''a''''hunter2'''; end $$; rollback;
    """
    project.write({"1_a.sql": text}).up()
    assert "hunter2" not in str(project.column("select m::text from drydock_ops.migrations m"))
    for typed in ("\n  'hunter2'", '"hunter2"', "hunter2", "= 'hunter2'", "$p$hunter2$p$"):
        with pytest.raises(MigrationError) as failure:
            project.write({"2_a.sql": f"alter role nobody_here password {typed}"}).up()
        assert "nobody_here" in str(failure.value) and "hunter2" not in str(failure.value)


def test_a_routine_that_fails_after_a_commit_is_said_to_be_partly_done(project):
    project.write(
        {"1_a.sql": "do $a$ begin raise notice 'password '; commit; perform 1 / 0; end $a$ language 'plpgsql'"}
    )
    with pytest.raises(MigrationError, match="perhaps some or all of line 1"):
        project.up()
    assert len(project.migrator(in_doubt="done").up()) == 1


def test_notices_are_passed_on(project):
    project.write({"1_a.sql": "\ndo $$ begin raise warning 'look'; end $$"}).up()
    assert project.heard.notes == ["1_a.sql:2: WARNING: look"]


@pytest.mark.parametrize("last", ["V3__add.sql", "R__add.sql"])
def test_no_file_runs_after_another_runner_has_reverted_the_one_before(project, last):
    project.write(
        {
            "V1__price.sql": "create table prices as select 1 as cents",
            "V2__scale.sql": "update prices set cents = cents * 100",
            "U2__scale.sql": "update prices set cents = cents / 100",
            last: "update prices set cents = cents + 5",
        }
    )
    first = project.migrator()
    first.observer = Observer()
    first.observer.finished = lambda file, seconds: file == "V2__scale.sql" and project.down()
    with pytest.raises(MigrationError, match=r"Another runner has reverted V2__scale\.sql"):
        first.up()
    project.up()
    assert project.column("table prices") == [105]
