"""The shipped conformance suite on every target, and what becomes of one that supplies only the least."""

import re
import sys
from pathlib import Path

import pytest

from drydock import engine
from drydock.checks.conformance.rig import Rig
from drydock.checks.conformance.suite import Conformance
from drydock.checks.rehearsal.judge import inconsistencies
from drydock.checks.verify import verify
from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.engine.journal.session import Session
from tests.support.pgflow import migration_files
from tests.support.runs import Watcher, write_runbook
from tests.targets.native_rig import NativeRig
from tests.targets.pgflow.rig import PgflowRig

MANUAL = (Path(__file__).parents[2] / "runbooks/manual/how-to/write-a-target.md").read_text()


@pytest.fixture(scope="session")
def drydock_server(server):
    return server


def example(language, words):
    return next(block for block in re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL) if words in block)


class TestNative(Conformance):
    rig_type = NativeRig


def pgflow_rig(schema):
    class OfThatRelease(PgflowRig):
        @classmethod
        def install(cls, dsn):
            cls.migrations = migration_files(schema)
            super().install(dsn)

    return OfThatRelease


class TestPgflow14(Conformance):
    rig_type = pgflow_rig("0.14")


class TestPgflow18(Conformance):
    rig_type = pgflow_rig("0.18")


class TinyRig(Rig):
    target = "tiny"

    @classmethod
    def install(cls, dsn):
        with connect(dsn) as conn:
            conn.execute(example("sql", "create schema tiny"))

    def start_worker(self, version):
        self.conn.execute("insert into tiny.workers (id, function) values (%s, 'emails')", [version])

    def heartbeat(self):
        self.conn.execute("update tiny.workers set heard_at = now()")

    def start_job(self):
        self.conn.execute("update tiny.workers set running = 1")

    def finish_job(self):
        self.conn.execute("update tiny.workers set running = 0")

    def disable_in_sql(self):
        self.conn.execute("update tiny.functions set enabled = false")


@pytest.fixture(scope="class")
def tiny_package(tmp_path_factory):
    """The manual's class, installed as a third party's package."""
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "tiny_drydock.py").write_text(example("python", "class TinyTarget").partition("\nwith connect")[0])
    (info := folder / "tiny_drydock-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tiny-drydock\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[drydock.targets]\ntiny = tiny_drydock:TinyTarget\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    sys.modules.pop("tiny_drydock", None)


@pytest.fixture(scope="class")
def developers_shell():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATABASE_URL", "postgresql:///shop?host=/nonexistent")
        patch.setenv("PGDATABASE", "shop")
        yield


@pytest.mark.usefixtures("tiny_package", "developers_shell")
class TestTiny(Conformance):
    rig_type = TinyRig

    def test_without_invariants_verify_is_unknown_and_a_rehearsal_is_not_failed(self, dsn):
        with Session(dsn, "tiny") as session:
            (finding,) = (each for each in verify(session) if each.fails)
            assert (finding.severity, "tiny supplies no invariants" in finding.message) == ("unknown", True)
            assert list(inconsistencies(session)) == []

    @pytest.mark.parametrize("action", ["await_contract", "migrate"])
    def test_without_holdouts_a_contract_is_refused(self, dsn, rig, tmp_path, action):
        (folder := tmp_path / "migrations").mkdir()
        (folder / "1_drop.sql").write_text("-- drydock:contract versions=v1\nalter table tiny.workers drop started_at")
        runbook = write_runbook(tmp_path, f"summary: Contract.\nsteps:\n  - {action}: {{dir: {folder}}}\n")
        try:
            said = engine.run(runbook, operator=Watcher(), dsn=dsn, target="tiny").failure.message
        except InvalidInputError as refusal:
            said = refusal.message
        assert "the target tiny" in said and "no telling" in said
        assert rig.conn.execute("select started_at from tiny.workers").fetchall()
