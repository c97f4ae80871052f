import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.migrate.errors import ContractError
from tests.migrate.conftest import Project
from tests.support.waiting import scalar, wait_until_blocked_by


@pytest.fixture
def project(tmp_path, dsn, conn):
    return Project(tmp_path / "migrations", dsn, conn).write({"1_expand.sql": "create table t (old int, new int)"})


def contract(project, names, preamble=""):
    return project.write({"2_contract.sql": f"-- drydock:contract {names}\n{preamble}alter table t drop old"})


def register(conn, function, version):
    worker = uuid.uuid4()
    conn.execute(
        "select drydock.register_worker(%s, 'w', %s, %s, '{default}', '{mail}', '1h')", [worker, function, version]
    )
    return worker


def columns(project):
    return [column.name for column in project.conn.execute("table t").description]


@pytest.mark.parametrize("preamble", ["", "vacuum t;"])
def test_it_is_refused_while_a_named_version_runs(project, conn, preamble):
    old = register(conn, "emails", "v1")
    register(conn, "emails", "v2")
    register(conn, "reports", "v1")
    contract(project, "functions=emails versions=v0,V1", preamble)
    assert "of emails v1" in project.migrator().up(dry_run=True)[1].refusal
    with pytest.raises(
        ContractError, match=r"still need what it removes:\n  worker w of emails v1, running 0 jobs Noth"
    ):
        project.up()
    assert columns(project) == ["old", "new"]
    assert "names v0, which no worker here has ever reported" in project.heard.notes[0]
    conn.execute("select drydock.stop_worker(%s)", [old])
    assert project.up() == ["2_contract.sql"]


def test_a_silent_worker_counts_until_it_can_never_claim_again(project, conn):
    register(conn, "emails", "v1")
    conn.execute("update drydock.worker set heartbeat_at = now() - interval '2h'")
    with pytest.raises(ContractError, match="silent for 2h") as refusal:
        contract(project, "versions=v1").up()
    conn.execute(refusal.value.message.rpartition("back: ")[2])
    assert project.up() == ["2_contract.sql"]


def test_it_is_refused_while_jobs_of_a_named_kind_are_unfinished(project, conn):
    job = scalar(conn, "select drydock.enqueue(kind => 'old', payload => '{}', run_at => now() + interval '7 days')")
    conn.execute("select drydock.enqueue(kind => 'new', payload => '{}')")
    with pytest.raises(ContractError, match=f"removes:\n  1 scheduled job of kind old: {job} Nothing"):
        contract(project, "kinds=old").up()
    conn.execute("select drydock.cancel_jobs(%s::bigint[])", [[job]])
    assert project.up() == ["2_contract.sql"]


def test_a_worker_that_starts_while_the_file_runs_rolls_it_back(project, conn):
    contract(project, "versions=v1", "select pg_advisory_xact_lock(7);")
    with ThreadPoolExecutor() as pool, connect(project.dsn) as holder, holder.transaction():
        holder.execute("select pg_advisory_xact_lock(7)")
        migrating = pool.submit(project.migrator(lock_timeout=60).up)
        wait_until_blocked_by(conn, holder)
        register(conn, "emails", "v1")
    with pytest.raises(ContractError):
        migrating.result()
    assert columns(project) == ["old", "new"]


def test_on_pgflow_nobody_can_tell_so_it_is_refused(project, conn):
    conn.execute("drop schema drydock cascade; create schema pgflow; create table pgflow.workers (worker_id uuid)")
    with pytest.raises(ContractError, match="no telling"):
        contract(project, "versions=v1").up()


@pytest.mark.parametrize(
    "removal",
    ['drop table if exists s, public."t"', "alter table t add a int, drop old", "alter table t rename old to o"],
)
def test_an_unmarked_removal_does_not_pass_as_an_expansion(project, removal):
    harmless = (
        "create temp table s as select 1 a; alter table s drop a; drop table s; alter table t alter old drop default;"
    )
    project.write({"2_b.sql": f"{harmless}\n{removal}"})
    with pytest.raises(InvalidInputError, match=r"2_b\.sql:2 takes away"):
        project.up(through="expand")
    assert project.up() == ["1_expand.sql", "2_b.sql"]
