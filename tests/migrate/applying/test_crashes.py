"""Files that run step by step: failures, invalid indexes, and SIGKILL at every statement."""

import itertools
import os
import signal
import subprocess
import sys

import pytest

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.migrate.errors import InDoubtError, MigrationError
from tests.support.waiting import scalar, wait_until, wait_until_blocked_by

# Forks a runner for each line of input, which kills itself after its Nth commit or statement marked /*!*/.
# Forking a process that has everything imported makes a kill cost milliseconds.
KILLER = """
import os, pathlib, signal, sys, threading
import postgast, psycopg
from drydock.migrate.applying.runner import Migrator

execute = psycopg.Cursor.execute

def dying(cursor, *arguments, **options):
    global calls_left
    if threading.current_thread() is threading.main_thread():
        if calls_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        calls_left -= "commit" in str(arguments[0])[-7:] or "/*!*/" in str(arguments[0])
    return execute(cursor, *arguments, **options)

psycopg.Cursor.execute = dying
for line in sys.stdin:
    calls_left = int(line)
    if not os.fork():
        Migrator(pathlib.Path(sys.argv[1]), sys.argv[2]).up()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""

EVERY_KIND = {
    "1_atomic.sql": """
        create /*!*/ schema s; create /*!*/ table s.t (id int primary key, n int);
        begin; insert /*!*/ into s.t select generate_series(1, 3), 0; commit;
    """,
    "2_steps.sql": """
        set /*!*/ search_path = s;
        update /*!*/ t set n = n + 1;
        create /*!*/ index concurrently on t (n);
        create /*!*/ unique index concurrently doomed on t (id, n);
        reindex /*!*/ index concurrently doomed;
        drop /*!*/ index concurrently doomed;
        vacuum /*!*/ t;
        -- drydock:backfill batch=2 pause=0
        update /*!*/ t set n = n + 10;
        begin; create /*!*/ table p (n int) partition by list (n);
        create table p1 partition of p for values in (1); commit;
        alter /*!*/ table p detach partition p1 concurrently;
        -- drydock:verify select bool_and(n = 11) from t
    """,
}


def test_sigkill_after_every_statement_and_every_commit(project):
    project.write(EVERY_KIND)
    command = [sys.executable, "-c", KILLER, project.folder, project.dsn]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for calls in itertools.count(1):
            print(calls, file=killer.stdin, flush=True)
            exit_code = int(killer.stdout.readline())
            project.up()
            assert project.column("select n from s.t") == [11, 11, 11]
            indexes = "select indexrelid::regclass || ' ' || indisvalid from pg_index where indrelid = 's.t'::regclass"
            assert sorted(project.column(indexes)) == ["s.t_n_idx true", "s.t_pkey true"]
            assert project.column("select relispartition from pg_class where relname = 'p1'") == [False]
            assert set(project.states().values()) == {"applied"}
            if exit_code == 0:
                break
            assert exit_code == -signal.SIGKILL
            project.conn.execute("drop schema s cascade; delete from drydock_ops.migrations where series = 'app'")
    assert calls > 30


@pytest.fixture
def interrupt(project, cli):
    """Kills a real runner while its statement waits behind `blocking`, and with `server_too` its backend."""

    def run(blocking, server_too):
        with connect(project.dsn) as holder, holder.transaction():
            holder.execute(blocking)
            runner = cli.start("migrate", "up", project.folder, "--dsn", project.dsn, "--lock-timeout", "1m")
            wait_until_blocked_by(project.conn, holder)
            os.kill(runner.pid, signal.SIGKILL)
            runner.wait()
            waiting = "from pg_stat_activity where %s = any(pg_blocking_pids(pid))"
            if server_too:
                scalar(project.conn, f"select pg_terminate_backend(pid, 30000) {waiting}", holder.info.backend_pid)

    project.conn.execute(
        "create table t (n int); create index old on t (n);"
        " create table p (n int) partition by list (n); create table p1 partition of p for values in (1)"
    )
    return run


@pytest.mark.parametrize(
    ("statement", "server_too", "indexes"),
    [
        ("create index concurrently on t (n)", False, {"old", "t_n_idx"}),
        ("create index concurrently on t (n)", True, {"old", "t_n_idx"}),
        ("reindex table concurrently t", True, {"old"}),
        ("drop index concurrently old", True, set()),
        ("alter table p detach partition p1 concurrently", True, {"old"}),
    ],
)
def test_sigkill_during_a_concurrent_statement(project, interrupt, statement, server_too, indexes):
    project.write({"1_a.sql": statement})
    interrupt("insert into t values (1); table p", server_too)
    assert project.states() == {"1_a.sql": "applying"}
    assert project.up() == ["1_a.sql"]
    assert "1_a.sql:1 was cut off last time" in str(project.heard.notes)
    assert project.indexes() == dict.fromkeys(indexes, True)
    assert project.column("select count(*) from pg_inherits where inhdetachpending") == [0]


def test_a_killed_runners_table_locks_end_with_it(project, cli):
    project.conn.execute("create table t (n int)")
    project.write({"1_a.sql": "alter table t add c int; select pg_sleep(600)"})
    runner = cli.start("migrate", "up", project.folder, "--dsn", project.dsn)
    asleep = "select 1 from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    wait_until(lambda: project.column(asleep))
    runner.kill()
    assert len(project.conn.execute("table t").description) == 1
    assert project.states() == {"1_a.sql": "pending"}


def test_a_statement_that_leaves_no_trace_is_never_repeated_unasked(project, interrupt):
    routine = "do $$ begin insert into p values (1); commit; lock table t; end $$"
    project.write({"1_a.sql": f"\n{routine}; create table after ()"})
    interrupt("table t", server_too=True)
    with pytest.raises(InDoubtError, match=r"(?s)1_a\.sql:2 was cut off.*insert into p.*--in-doubt retry"):
        project.up()
    project.migrator(in_doubt="done").up()
    assert project.column("table p") == [1]
    assert "after" in project.tables()


def test_a_failed_build_is_removed_and_the_rest_of_the_file_can_be_corrected(project):
    start = "create table t as select 1 n from generate_series(1, 2);\n"
    project.write({"1_a.sql": start + "create unique index concurrently i on t (n);"})
    with pytest.raises(MigrationError, match=r"(?s)1_a\.sql:2: could not create unique.*has done 1 of 2 steps"):
        project.up()
    assert (project.indexes(), project.states()) == ({}, {"1_a.sql": "applying"})
    with pytest.raises(InvalidInputError, match="stopped partway"):
        project.down()
    with pytest.raises(InvalidInputError, match="the part that has run was changed"):
        project.write({"1_a.sql": "create table u (n int); create index concurrently i on u (n);"}).up()
    project.write({"1_a.sql": start + "create index concurrently i on t (n);"}).up()
    assert (project.indexes(), project.states()) == ({"i": True}, {"1_a.sql": "applied"})


def test_if_not_exists_does_not_pass_off_an_invalid_index(project):
    project.conn.execute("create table t as select 1 n from generate_series(1, 2)")
    with pytest.raises(Exception, match="could not create unique"):
        project.conn.execute("create unique index concurrently i on t (n)")
    with pytest.raises(MigrationError, match=r"public\.i exists but is invalid"):
        project.write({"1_a.sql": "create index if not exists i on t (n)"}).up()
    project.write({"1_a.sql": "create index concurrently if not exists i on t (n)"}).up()
    assert project.indexes() == {"i": True}


def test_a_stepwise_file_is_not_applied_until_it_verifies(project):
    project.write({"1_a.sql": "create table t (); vacuum t;\n-- drydock:verify select count(*) = 1 from t"})
    with pytest.raises(MigrationError, match="the verify query returned false"):
        project.up()
    project.conn.execute("insert into t default values")
    assert project.up() == ["1_a.sql"]


def test_going_down_step_by_step_resumes_too(project):
    down = "drop index concurrently i; drop table t;"
    project.write({"1_a.up.sql": "create table t (n int); create index i on t (n)", "1_a.down.sql": down}).up()
    project.conn.execute("create view v as table t")
    with pytest.raises(MigrationError, match="cannot drop table t"):
        project.down()
    with pytest.raises(InvalidInputError, match="stopped partway while reverting"):
        project.up()
    project.conn.execute("drop view v")
    assert project.down() == ["1_a.down.sql"]
    assert project.states() == {"1_a.up.sql": "pending"}
