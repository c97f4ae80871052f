"""Blockers, racing runners, autovacuum and poolers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from psycopg.conninfo import make_conninfo

from drydock.db.connect import connect
from drydock.db.errors import ConfigurationError
from drydock.db.server import LocalServer
from drydock.migrate.applying.blockers import Watcher
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.applying.session import RUNNER_LOCK
from drydock.migrate.errors import LockDeadlineError, MigrationError
from tests.migrate.conftest import Project
from tests.support.network import pgbouncer
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by

COUNTED = "create table runs (file int); create table t (n int); insert into runs values (1);"
INDEXED = "insert into runs values (2); create index concurrently t_n on t (n);"
ADVISORY_LOCKS = (
    "select count(*) from pg_locks l join pg_database d on d.oid = l.database"
    " where locktype = 'advisory' and datname = current_database()"
)


@pytest.fixture
def background():
    with ThreadPoolExecutor(5) as pool:
        yield pool


@pytest.fixture
def holder(project, background):
    project.conn.execute("create table t (n int)")
    with connect(project.dsn, purpose="holder") as conn:
        yield conn


@pytest.mark.parametrize("preamble", ["", "SET lock_timeout = 0;", "reset all;", "-- drydock:no-transaction\n"])
def test_queries_get_past_a_waiting_migration_which_names_its_blocker(project, holder, background, preamble):
    project.write({"1_a.sql": f"{preamble} create table once (); alter table t add c int"})
    with holder.transaction():
        holder.execute("select 'long report' from t")
        migrating = background.submit(project.up)
        wait_until_blocked_by(project.conn, holder)
        assert project.column("select count(*) from t") == [0]
        wait_until(lambda: project.heard.waits)
    assert migrating.result() == ["1_a.sql"]
    assert f"waiting for a lock on public.t held by pid {holder.info.backend_pid} (" in project.heard.waits[0]
    assert "long report" in project.heard.waits[0]


def test_a_files_own_lock_timeout_is_respected(project):
    project.write({"1_a.sql": "set lock_timeout = '3s'; create table a as select current_setting('lock_timeout')"}).up()
    assert project.column("table a") == ["3s"]


def test_the_deadline_ends_the_retries(project, holder):
    project.write({"1_a.sql": "create table once ();\nalter table t add c int"})
    with holder.transaction(), pytest.raises(LockDeadlineError, match=r"1_a\.sql:2: gave up after 300ms"):
        holder.execute("table t")
        project.migrator(deadline=0.3).up()
    assert project.tables() == ["t"]


def test_a_catch_all_handler_does_not_swallow_the_lock_timeout(project, holder):
    body = "begin perform 'é'; exception when others then null; end"
    block = f"create function f() returns void language plpgsql as $f$ {body} $f$; alter table t add c int;"
    project.write({"1_a.sql": f"DO $do$ BEGIN {block} EXCEPTION WHEN OTHERS THEN NULL; END $do$"})
    with holder.transaction(), pytest.raises(LockDeadlineError):
        holder.execute("table t")
        project.migrator(deadline=0).up()
    project.up()
    assert project.column("select c from t") == []
    assert project.column("select trim(prosrc) from pg_proc where proname = 'f'") == [body]


@pytest.mark.parametrize("call", ["select mark()", "insert into marked values (1)"])
def test_a_stored_routine_that_swallows_the_lock_timeout_is_run_again(project, holder, call):
    project.conn.execute("""
        create function mark() returns void language plpgsql as
            'begin insert into t values (1); exception when others or query_canceled then null; end';
        create function on_insert() returns trigger language plpgsql as 'begin perform mark(); return new; end';
        create table marked (n int);
        create trigger marks before insert on marked for each row execute function on_insert()""")
    project.write({"1_a.sql": call})
    with holder.transaction(), pytest.raises(LockDeadlineError, match=r"a lock on public\.t held by"):
        holder.execute("lock table t")
        project.migrator(lock_timeout=2, deadline=0).up()
    project.up()
    assert project.column("select n from t") == [1]


@pytest.mark.parametrize("shortage", ["the role's limit", "the pool's size"])
def test_what_cannot_be_watched_is_not_recorded(project, holder, local_server, shortage):
    role = project.conn.info.dbname
    project.conn.execute(f"""
        create role {role} login in role postgres connection limit 1;
        create function mark() returns void language plpgsql as
            'begin insert into t values (1); exception when others then null; end'""")
    project.write({"1_a.sql": "select mark()"})
    with ExitStack() as stack:
        dsn = make_conninfo(project.dsn, user=role)
        if shortage == "the pool's size":
            dsn = stack.enter_context(pgbouncer(local_server, project.dsn, pool_size=1))
        with holder.transaction(), pytest.raises(MigrationError, match=r"(?s)no second connection.*--lock-timeout"):
            holder.execute("lock table t")
            project.migrator(dsn).up()
        assert project.states() == {"1_a.sql": "pending"}
        project.migrator(dsn, lock_timeout=60).up()
    assert project.column("select n from t") == [1]


def test_a_slow_statement_that_is_watched_is_recorded(project):
    project.conn.execute(
        "create function f() returns void language plpgsql as 'begin null; exception when others then null; end'"
    )
    assert project.write({"1_a.sql": "select f(), pg_sleep(0.05)"}).migrator(lock_timeout=0.001).up()


def test_a_watcher_does_not_name_itself(project, holder):
    """A concurrent index build waits for its snapshot. That lasts an instant, so here the snapshot is held open."""
    watcher = Watcher(project.dsn, project.heard, 1)
    watcher.close()
    with ThreadPoolExecutor() as pool, connect(project.dsn) as conn:
        conn.execute("begin isolation level repeatable read; select")
        pool.submit(holder.execute, "create index concurrently on t (n)")
        wait_until_blocked_by(project.conn, conn)
        watcher._sample(conn, holder.info.backend_pid)
    assert (watcher.blockers, project.heard.waits) == ([], [])


def test_an_inherited_statement_timeout_is_named(project):
    project.conn.execute(f"alter database {project.conn.info.dbname} set statement_timeout = '1s'")
    with pytest.raises(MigrationError, match=r"is 1s here, by the database's default.*set statement_timeout = 0;"):
        project.write({"1_a.sql": "select pg_sleep(60)"}).up()
    with pytest.raises(MigrationError, match=r"took effect\.$"):
        project.write({"1_a.sql": "select pg_cancel_backend(pg_backend_pid()), pg_sleep(60)"}).up()


def test_a_watcher_that_loses_its_connection_comes_back(project, holder, background):
    watcher = (
        "from pg_stat_activity where application_name = 'drydock migrate watcher' and datname = current_database()"
    )
    paused = "set lock_timeout = '1min'; select pg_advisory_xact_lock(7); set lock_timeout = '2s';"
    project.write({"1_a.sql": f"{paused} alter table t add m int"})
    with holder.transaction():
        holder.execute("select pg_advisory_lock(7); lock table t")
        migrating = background.submit(project.migrator(deadline=0).up)
        wait_until_blocked_by(project.conn, holder)
        lost = project.column(f"select pid, pg_terminate_backend(pid) {watcher}")
        wait_until(lambda: set(project.column(f"select pid {watcher}")) - set(lost))
        holder.execute("select pg_advisory_unlock(7)")
        with pytest.raises(LockDeadlineError, match=r"a lock on public\.t held by"):
            migrating.result()


def test_a_concurrent_build_is_not_cut_off(project, holder, background):
    project.write({"1_a.sql": "create index concurrently t_n on t (n)"})
    waited = (
        "select count(*) from pg_locks where waitstart < clock_timestamp() - interval '100ms'"
        " and %s = any(pg_blocking_pids(pid))"
    )
    with holder.transaction():
        holder.execute("insert into t values (1)")
        migrating = background.submit(project.migrator(lock_timeout=0.01).up)
        wait_until(lambda: scalar(project.conn, waited, holder.info.backend_pid))
        begun = project.column("select 't_n'::regclass::oid")
    migrating.result()
    assert project.column("select 't_n'::regclass::oid") == begun
    assert project.indexes() == {"t_n": True}


def test_racing_runners_on_an_empty_database(empty_dsn, tmp_path, background):
    with connect(empty_dsn) as conn:
        project = Project(tmp_path, empty_dsn, conn)
        project.write({"1_a.sql": COUNTED, "2_b.sql": INDEXED, "3_c.sql": "insert into runs values (3)"})
        start = threading.Barrier(5)

        def race():
            start.wait()
            applied = project.up()
            return applied, set(project.states().values())

        results = [future.result() for future in [background.submit(race) for _ in range(5)]]
        assert sorted(file for applied, _ in results for file in applied) == ["1_a.sql", "2_b.sql", "3_c.sql"]
        assert all(seen == {"applied"} for _, seen in results)
        assert (project.column("table runs"), project.indexes()) == ([1, 2, 3], {"t_n": True})


def test_a_runner_that_waits_for_another_names_it_and_does_not_claim_success(project, holder):
    holder.execute("select pg_advisory_lock(%s, %s)", RUNNER_LOCK)
    with pytest.raises(LockDeadlineError, match=f"another runner, pid {holder.info.backend_pid}"):
        project.write({"1_a.sql": "select 1"}).migrator(deadline=0.1).up()


def test_two_runners_going_down_revert_one_file(project, holder, background):
    project.write({f"{n}_a.sql": "-- migrate:up\nselect 1;\n-- migrate:down\nselect 1;" for n in (1, 2)}).up()
    with holder.transaction():
        holder.execute("select pg_advisory_xact_lock(%s, %s)", RUNNER_LOCK)
        racing = [background.submit(project.down) for _ in range(2)]
        wait_until(lambda: len(project.heard.waits) >= 2)
    assert sorted(future.result() for future in racing) == [[], ["2_a.sql"]]


def test_behind_a_transaction_pooler(project, local_server, background):
    leaky = "set search_path = nowhere; create temp table leak (); prepare p as select 1;"
    project.write({"1_a.sql": COUNTED + leaky, "2_b.sql": INDEXED})
    with pgbouncer(local_server, project.dsn, pool_size=2) as pooled:
        for future in [background.submit(Migrator(project.folder, pooled).up) for _ in range(2)]:
            with pytest.raises(ConfigurationError, match=r"2_b\.sql has to run step by step.*through a pooler"):
                future.result()
        assert project.column("table runs") == [1]
        assert project.column(ADVISORY_LOCKS) == [0]
        with connect(pooled) as first, connect(pooled) as second, first.transaction(), second.transaction():
            for conn in (first, second):
                left = conn.execute(
                    "select current_setting('search_path'), current_setting('lock_timeout'), to_regclass('leak'),"
                    " (select count(*) from pg_prepared_statements)"
                )
                assert left.fetchone() == ('"$user", public', "0", None, 0)


def test_a_pooler_that_keeps_its_backend_can_be_vouched_for(project, local_server):
    project.write({"1_a.sql": COUNTED + INDEXED})
    with pgbouncer(local_server, project.dsn, pool_size=1) as pooled:
        project.migrator(pooled, assume_session=True).up()
        assert (project.indexes(), project.column(ADVISORY_LOCKS)) == ({"t_n": True}, [0])


def test_a_file_that_drops_the_runners_lock_does_not_go_on_beside_another_runner(project, holder, background):
    project.write(
        {"1_a.sql": "-- drydock:no-transaction\nselect pg_advisory_unlock_all(), pg_advisory_xact_lock(7); table t"}
    )
    holder.execute("select pg_advisory_lock(7)")
    migrating = background.submit(project.migrator(lock_timeout=60).up)
    wait_until_blocked_by(project.conn, holder)
    holder.execute("select pg_advisory_lock(%s, %s), pg_advisory_unlock(7)", RUNNER_LOCK)
    with pytest.raises(MigrationError, match="keeps runners apart was lost"):
        migrating.result()


@pytest.mark.usefixtures("local_server")
def test_an_ordinary_role_gets_past_autovacuum(tmp_path):
    settings = {"autovacuum_naptime": "1s", "deadlock_timeout": "400ms"}
    with LocalServer(settings=settings) as server, connect(server.dsn()) as conn:
        conn.execute("create role team login; grant create on database postgres to team; set role team")
        conn.execute(
            """
            create schema s;
            create table s.t
            with (fillfactor = 10, autovacuum_vacuum_cost_limit = 1, autovacuum_vacuum_cost_delay = 100)
            as select generate_series(1, 50000) n;
            reset role
            """
        )
        dsn = make_conninfo(server.dsn(), user="team")
        with connect(dsn) as short_lived:
            short_lived.execute("delete from s.t where n % 2 = 0")
        wait_until(lambda: scalar(conn, "select count(*) from pg_stat_progress_vacuum where relid = 's.t'::regclass"))
        project = Project(tmp_path, dsn, conn).write({"1_a.sql": "alter table s.t add c int"})
        assert len(project.migrator(deadline=30).up()) == 1
        assert "(autovacuum" in project.heard.waits[0]
