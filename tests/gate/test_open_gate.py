"""An open gate fails and changes nothing, whoever the worker is and whatever the table is like."""

import subprocess
import uuid

import pytest
from psycopg.conninfo import make_conninfo

from drydock.db.connect import connect
from drydock.db.errors import DrydockError
from drydock.gate.target import GatedTarget
from drydock.migrate.install import apply_sql
from tests.gate.own_queue import FILE, LEVELS, claim
from tests.support.network import pgbouncer
from tests.support.waiting import scalar


@pytest.fixture
def role(dsn, conn):
    """Makes a role with those rights on the table, and returns its connection string."""

    def made(rights):
        name = f"role_{uuid.uuid4().hex}"
        conn.execute(f"create role {name} login password 'p'; grant {rights} on jobs to {name}")
        conn.execute(f"grant create on database {conn.info.dbname} to {name}")
        return make_conninfo(dsn, user=name, password="p")

    return made


def test_neither_the_installer_nor_the_worker_needs_to_own_the_table(bare, conn, role):
    bare.install(dsn=(installer := role("select, trigger")))
    bare.install(dsn=installer)
    conn.execute("alter table jobs enable row level security; create policy mine on jobs using (kind = 'send')")
    conn.execute("create schema odd; create function odd.now() returns timestamptz return null::timestamptz")
    for level in LEVELS:
        worker = bare.session("emails@v1", level, role("select, insert, update, delete"))
        worker.execute("set search_path = odd, pg_catalog; set datestyle = german; set row_security = on")
        worker.execute("insert into public.jobs default values")
        assert claim(worker) and worker.execute("update public.jobs set state = 'done'").rowcount == 1
        assert worker.execute("delete from public.jobs").rowcount == 1
    assert [each.label for each in bare.target.versions()] == ["v1"]
    apply_sql(installer, "gate", bare.target.removal().sql)


def test_an_operator_from_whom_a_policy_hides_jobs_gets_no_drain(bare, conn, role):
    bare.install(dsn=(operator := role("select, trigger")))
    bare.add()
    claim(bare.session())
    conn.execute("alter table jobs enable row level security")
    with connect(operator) as theirs:
        target = type(bare.target)(theirs)
        with pytest.raises(DrydockError, match="BYPASSRLS"):
            target.require_installed()
        with pytest.raises(Exception, match="row-level security"):
            target.drained(["default"], [])


def test_serializable_workers_side_by_side_do_not_fail_each_other(shop, conn):
    shop.add(6)
    workers = [shop.session(level="serializable") for _ in range(3)]
    for turn in (1, 4):
        for job, worker in enumerate(workers, turn):
            worker.execute("begin; set local enable_seqscan = off; reset drydock_shop.claimants")
            assert worker.execute(f"update jobs set state = 'running', worker = 'w' where id = {job}").rowcount
        for worker in workers:
            worker.execute("commit")
    assert scalar(conn, "select count(*) from drydock_shop.seen") == 3


def test_labels_share_one_connection_through_a_pooler(shop, local_server):
    shop.add(9)
    with pgbouncer(local_server, shop.dsn, pool_size=1) as pooled:
        old, new, other = (shop.session(name, dsn=pooled) for name in ("emails@v1", "emails@v2", "reports@v1"))
        assert claim(old, "old") and claim(new, "new") and claim(other, "other")
        shop.conn.execute("select drydock_shop.set('retired', 'emails', 'v1', true)")
        assert claim(new, "new") and not claim(old, "old") and claim(other, "other")
        assert shop.drained("emails").remaining == 3


def test_a_value_that_the_description_cannot_read_fails_no_claim(bare):
    bare.install(FILE.replace("queue: queue", "queue: queue::date"))
    bare.add(2)
    assert claim(bare.session())
    bare.fence()
    assert not claim(bare.session())


def test_the_tables_own_triggers_and_migrations_go_on_working(shop, conn):
    conn.execute("""
        create function shout() returns trigger language plpgsql
            as $$ begin new.kind := new.kind || '!'; return new; end $$;
        create trigger a before update on jobs for each row execute function shout();
        create trigger z before update on jobs for each row execute function shout()""")
    shop.add(2)
    worker = shop.session()
    assert claim(worker) and scalar(conn, "select kind from jobs where id = 1") == "send!!"
    conn.execute("alter table jobs alter state type varchar(20)")
    assert claim(worker)
    conn.execute("alter table jobs rename state to status")
    assert worker.execute("update jobs set status = 'done'").rowcount == 2


def test_odd_names_and_types(bare, conn):
    table = '"My ""Shop"""."Job\'s 100%.x"'
    conn.execute(f'create schema "My ""Shop"""; create table {table} ("Id" char(4), "State" text)')
    conn.execute(f"insert into {table} values ('aaaa', 'dead'), ('aaab', 'dead'), ('aaac', 'ready')")
    keys = {"table": table, "id": '"Id"', "running": "\"State\" = 'running'", "dead": "\"State\" = 'dead'"}
    keys["claim"] = "old.\"State\" = 'ready' and new.\"State\" = 'running' -- why"
    bare.install("".join(f"{key}: |-\n  {value}\n" for key, value in keys.items()))
    bare.fence()
    assert conn.execute(f"update {table} set \"State\" = 'running' where \"State\" = 'ready'").rowcount == 0
    assert conn.execute("select id from drydock_shop.dead_jobs('default', 'aaaa')").fetchall() == [("aaab",)]


def test_a_table_that_others_inherit_from_is_refused(shop, conn):
    conn.execute("create table old_jobs () inherits (jobs)")
    with pytest.raises(DrydockError, match="old_jobs inherits"):
        shop.target.require_installed()


@pytest.mark.parametrize("part", [[], ["--schema-only"]])
def test_a_dump_restores(shop, local_server, new_database, part):
    shop.fence("emails")
    dump = subprocess.check_output([local_server.bindir / "pg_dump", *part, "-d", shop.dsn])
    psql = [local_server.bindir / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-d", copy := new_database()]
    subprocess.run(psql, input=dump, check=True, stdout=subprocess.DEVNULL)
    worker = shop.session(level="serializable", dsn=copy)
    worker.execute("insert into jobs (kind) values ('a'), ('b')")
    assert claim(worker) and not worker.execute("select from drydock_shop.faults()").fetchall()
    if not part:
        assert not claim(shop.session("emails@v1", dsn=copy))
        with connect(copy) as conn:
            GatedTarget.installed_in(conn)[0](conn).require_installed()
