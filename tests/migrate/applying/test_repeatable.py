"""Flyway's repeatable files, baseline files and callbacks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.baseline import baseline
from tests.migrate.conftest import Project

LOG = "create table log (n serial, what text);"
HISTORY = """create table flyway_schema_history
    (installed_rank serial, version text, type text, script text, checksum int, success boolean default true);
    insert into flyway_schema_history (version, type, script, checksum) values """


def logs(what):
    return f"insert into log (what) values ('{what}');"


def log(project):
    return project.column("select what from log order by n")


def test_repeatable_files_run_last_and_again_when_they_change(project):
    project.write({"R__b.sql": logs("b"), "sub/R__a.sql": logs("a"), "V1__t.sql": LOG, "V2__t.sql": logs("2")})
    assert project.up(to="1") == ["V1__t.sql"]
    assert project.up() == ["V2__t.sql", "sub/R__a.sql", "R__b.sql"]
    assert project.up() == []
    assert project.write({"R__b.sql": logs("B")}).states()["R__b.sql"] == "pending"
    assert project.up() == ["R__b.sql"]
    assert log(project) == ["2", "a", "b", "B"]
    assert set(project.states().values()) == {"applied"}


def test_runners_that_race_run_a_repeatable_file_once(project):
    project.write({"V1__t.sql": LOG, "R__a.sql": logs("a")})
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: project.up(), range(3)))
    assert log(project) == ["a"]


def test_an_older_checkout_does_not_bring_its_views_back(project):
    project.write({"V1__t.sql": LOG, "V2__t.sql": "", "R__a.sql": logs("new")}).up()
    (project.folder / "V2__t.sql").unlink()
    assert project.write({"R__a.sql": logs("old")}).up() == []


def test_nor_does_one_that_a_newer_checkout_overtakes(project, tmp_path):
    project.write({"V1__t.sql": LOG, "R__a.sql": logs("old")})
    newer = Project(tmp_path / "newer", project.dsn, project.conn)
    newer.write({"V1__t.sql": LOG, "V2__t.sql": "", "R__a.sql": logs("new")})
    project.heard.finished = lambda file, seconds: file == "V1__t.sql" and newer.up()
    project.up()
    assert log(project) == ["new"]


def test_repeatable_files_run_again_after_a_revert(project):
    project.write({"V1__t.sql": LOG, "U1__t.sql": "drop table log cascade", "R__v.sql": "create view v as table log"})
    project.up()
    project.down()
    assert project.up() == ["V1__t.sql", "R__v.sql"]


def test_callbacks(project):
    project.write({"V1__t.sql": LOG, "afterMigrateApplied.sql": logs("changed"), "afterClean.sql": "drop table log"})
    project.write({"afterMigrate.sql": logs("always") + "vacuum log;"}).up()
    project.up()
    assert log(project) == ["changed", "always", "always"]


def test_an_empty_database_starts_from_the_newest_baseline_file(project):
    project.write({"V1__t.sql": LOG, "V2__t.sql": logs("2"), "V3__t.sql": logs("3"), "B1__t.sql": "select 1 / 0"})
    assert project.write({"B2__t.sql": LOG + logs("B2")}).up() == ["B2__t.sql", "V3__t.sql"]
    assert (project.up(), log(project)) == ([], ["B2", "3"])


def test_a_database_with_a_history_passes_a_baseline_file_by(project):
    project.write({"V1__t.sql": LOG}).up()
    assert project.write({"V2__t.sql": logs("2"), "B2__t.sql": LOG}).up() == ["V2__t.sql"]
    for replaced in project.folder.glob("V*"):
        replaced.unlink()
    assert project.write({"V3__t.sql": logs("3")}).up() == ["V3__t.sql"]


def test_a_database_that_is_behind_the_baseline_file_needs_the_files_in_between(project):
    project.write({"V1__t.sql": LOG}).up()
    (project.folder / "V1__t.sql").unlink()
    with pytest.raises(InvalidInputError, match="not in the folder"):
        project.write({"B2__t.sql": LOG, "V3__t.sql": logs("3")}).up()


def test_flyways_history_of_baseline_and_repeatable_files_is_adopted(project):
    project.write(
        {
            "V1__t.sql": "",
            "B2__t.sql": LOG,
            "V3__t.sql": logs("3"),
            "R__a.sql": "select 1;\nselect 2;\n",
            "R__b.sql": logs("b"),
        }
    )
    rows = "('1', 'SQL', 'V1__t.sql', 0), ('2', 'SQL', 'V2__t.sql', 0), (null, 'SQL', 'R__b.sql', 7),"
    project.conn.execute(f"{LOG} {HISTORY} {rows} (null, 'SQL', 'R__a.sql', -593479011)")
    assert baseline(project.migrator()).files == ["B2__t.sql", "R__a.sql"]
    assert project.up() == ["V3__t.sql", "R__b.sql"]
