import uuid

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from drydock.bundled import SQL
from drydock.db.connect import connect
from drydock.migrate.install import install
from tests.sql.protocol import Queue, refused


@pytest.fixture
def role(session):
    """Makes a role with some access, and returns a session that has become it."""

    def become(access):
        name, user = f"{access} {uuid.uuid4().hex}", session()
        user.conn.execute(f'create role "{name}"')
        user.call("grant_access", name, access)
        user.conn.execute(f'set role "{name}"')
        return user

    return become


def assert_denied(user, *statements):
    for statement in statements:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            user.conn.execute(statement)


def test_a_producer_can_only_enqueue(role):
    producer = role("producer")
    assert len([producer.enqueue(), *producer.ids({"dedup_key": "a"}), *producer.fill(1)]) == 3
    assert_denied(producer, "table drydock.jobs", "select drydock.claim(null, 1)", "select drydock.cancel_jobs('{1}')")


def test_a_worker_runs_jobs_but_cannot_touch_fences_or_the_journal(role):
    user = role("worker")
    job_id = user.enqueue()
    user.call("declare_fairness", "default", "a", 1)
    user.complete(user.claim(user.worker()))
    assert (user.job(job_id).status, user.value("select alive from drydock.workers")) == ("completed", True)
    assert_denied(
        user,
        "select drydock.set_function_enabled('f', true)",
        "select drydock.create_function('g')",
        "select drydock.override_limit('concurrency', 'c', 1)",
        "update drydock.worker_functions set enabled = true",
        "update drydock.worker set deprecated_at = null",
        "delete from drydock.live_job",
        "update drydock_ops.schema_version set version = version",
    )


def test_an_operator_can_fence_by_hand_but_not_hand_out_access(q, role):
    worker, operator = q.worker(), role("operator")
    operator.conn.execute("update drydock.function_versions set retired = true")
    operator.conn.execute("update drydock_ops.schema_version set version = version")
    operator.call("set_queue_paused", "default", True)
    assert q.call("heartbeat", worker).state == "retired"
    assert_denied(operator, "select drydock.grant_access('x', 'operator')")
    with refused("no role"):
        q.call("grant_access", "nobody", "worker")


def test_an_upgrade_keeps_grants_and_extends_them(q, role):
    producer, operator = role("producer"), role("operator")
    q.conn.execute("create function drydock.novelty() returns int language sql as 'select 1'")
    q.conn.execute("create table drydock_ops.novelty ()")
    for path in sorted((SQL / "queue" / "functions").glob("*.sql")):
        q.conn.execute(path.read_bytes())
    assert (producer.enqueue(), operator.call("novelty"), operator.rows("table drydock_ops.novelty")) == (1, 1, [])
    assert_denied(producer, "select drydock.novelty()")


def test_the_owner_need_not_be_a_superuser(empty_dsn):
    owner = f"owner_{uuid.uuid4().hex}"
    with connect(empty_dsn) as conn:
        conn.execute(f"create role {owner}; grant create on database {conn.info.dbname} to {owner}")
    as_owner = make_conninfo(empty_dsn, options=f"-c role={owner}")
    install(as_owner)
    with connect(as_owner) as conn:
        q = Queue(conn)
        assert q.value("select nspowner::regrole::text from pg_namespace where nspname = 'drydock'") == owner
        q.enqueue(group_key="g")
        assert q.complete(q.claim(q.worker())) == ["applied"]


def test_every_function_is_closed_to_the_public_and_pinned_and_everything_is_described(q):
    exposed = """
        select proname from pg_proc where pronamespace = 'drydock'::regnamespace and (
            has_function_privilege('public', oid, 'execute') or obj_description(oid, 'pg_proc') is null
            or prosecdef and prokind = 'p' or proname !~ '^_' and prokind = 'f'
                and not (prosecdef and 'search_path=pg_catalog, pg_temp' = any(proconfig)))
        union all
        select relname from pg_class
        where relnamespace = 'drydock'::regnamespace and relkind in ('r', 'v')
            and obj_description(oid, 'pg_class') is null
    """
    assert q.rows(exposed) == []
