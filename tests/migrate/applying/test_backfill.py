import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from drydock.db.connect import connect
from drydock.db.errors import DrydockError
from drydock.migrate.errors import InDoubtError, MigrationError
from tests.support.waiting import wait_until

QUICK = "-- drydock:backfill batch=10 pause=0\n"


@pytest.fixture(autouse=True)
def _rows(project):
    project.conn.execute("create table t (id int primary key, n int); insert into t select generate_series(1, 35), 0")


@pytest.mark.parametrize(
    ("statement", "total"),
    [
        ("update t set n = n + 1", 35),
        pytest.param("update t set n = n" + " + 1" * 200, 7000, id="a long expression"),
        ("update only public.t as x set n = n + 1 where id = 1 or id > 30 -- why\n returning id", 6),
        ("update t set n = (select 2 where true) from (values (3), (33)) v (id) where t.id = v.id", 4),
        ("update t set n = 1;\n" + QUICK + "delete from t where id % 2 = 0", 18),
    ],
)
def test_batches_add_up_to_the_statement(project, statement, total):
    project.write({"1_a.sql": QUICK + statement}).up()
    assert project.column("select sum(n) from t") == [total]
    assert project.heard.rows[-1] == (35, 35)


def test_each_batch_commits_alone_and_a_rerun_goes_on_after_the_last(project):
    project.conn.execute("alter table t add constraint snag check (id <> 25 or n = 0)")
    project.write({"1_a.sql": QUICK + "update t set n = n + 1"})
    with pytest.raises(MigrationError, match="snag"):
        project.up()
    assert "rows backfilled: 20" in project.migrator().status()[0].detail
    project.conn.execute("alter table t drop constraint snag")
    project.write({"1_a.sql": QUICK + "update t set n = n + 1"}).up()
    assert project.column("select distinct n from t") == [1]
    assert project.column("select count(*) from t group by xmin::text order by min(id)") == [10, 10, 10, 5]


@pytest.mark.parametrize(("answer", "values"), [("retry", [5, 6]), ("done", [1, 5])])
def test_a_backfill_that_is_corrected_midway_asks_where_to_go_on(project, answer, values):
    with pytest.raises(MigrationError, match="division by zero"):
        project.write({"1_a.sql": QUICK + "update t set n = 1 + 0 / (id - 25)"}).up()
    with pytest.raises(InDoubtError, match="changed after it had covered 20 rows"):
        project.write({"1_a.sql": QUICK + "update t set n = n + 5"}).up()
    project.migrator(in_doubt=answer).up()
    assert project.column("select distinct n from t order by n") == values


def test_a_key_of_several_awkward_columns(project):
    project.conn.execute(
        """
        create table "K 100%" ("a'" text, at timestamptz, u uuid, b bytea, n int, primary key ("a'", at, u, b));
        insert into "K 100%" select E'\\\\''é%s' || i % 3, now() + i % 4 * interval '1 us', gen_random_uuid(),
            '\\x00', 0 from generate_series(1, 30) i
        """
    )
    project.write({"1_a.sql": "set datestyle = 'SQL, DMY';\n" + QUICK + 'update "K 100%" set n = n + 1'}).up()
    assert project.column('select distinct n from "K 100%"') == [1]


def test_a_locked_row_holds_up_the_backfill_but_not_its_neighbours(project):
    project.write({"1_a.sql": QUICK + "update t set n = n + 1"})
    with ThreadPoolExecutor() as pool, connect(project.dsn) as holder, holder.transaction():
        holder.execute("select from t where id = 15 for update")
        migrating = pool.submit(project.up)
        wait_until(lambda: project.heard.waits)
        project.conn.execute("update t set n = n + 100 where id = 14; insert into t values (99, 0)")
    migrating.result()
    assert project.column("select n from t where id in (14, 15, 99) order by id") == [101, 1, 0]


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("update t set id = id + 100", "changes the primary key"),
        ("update t set (n, id) = (1, -id)", "changes the primary key"),
        ("update keyless set n = 1", "no primary key"),
        ("update t\nset nope = 1", '1_a.sql:3: column "nope"'),
    ],
)
def test_what_cannot_be_batched_is_refused(project, statement, complaint):
    project.conn.execute("create table keyless (n int)")
    with pytest.raises(DrydockError, match=re.escape(complaint)):
        project.write({"1_a.sql": QUICK + statement}).up()
    assert project.states() == {"1_a.sql": "pending"}


def test_phases_stop_before_a_later_one(project):
    files = {"1_a.sql": "select 1", "2_b.sql": QUICK + "delete from t", "3_c.sql": "-- drydock:contract kinds=old"}
    project.write(files | {"4_d.sql": "select 1"})
    assert project.up(through="expand") == ["1_a.sql"]
    assert project.up(through="backfill") == ["2_b.sql"]
    assert project.up() == ["3_c.sql", "4_d.sql"]
