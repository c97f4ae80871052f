"""pgflow, for the conformance suite."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from drydock.checks.conformance.rig import FUNCTION, Rig
from drydock.db.connect import connect
from drydock.systems.pgflow.sample.database import install_migrations, install_stand_ins
from drydock.systems.pgflow.sample.hosting import add_function
from drydock.systems.pgflow.sample.worker import Code, Flow, StandInWorker

_FLOW = Flow("sample", {"work": []})


class PgflowRig(Rig):
    target = "pgflow"
    names_writers = True
    migrations: ClassVar[Sequence[Path]]
    """Set by a subclass, to those of the release to test."""

    @classmethod
    def install(cls, dsn: str) -> None:
        install_stand_ins(dsn)
        install_migrations(dsn, cls.migrations)
        with connect(dsn, purpose="conformance") as conn:
            add_function(conn, FUNCTION, Code("v1", _FLOW))
            conn.execute("update pgflow.worker_functions set debounce = '6 seconds'")

    def start_worker(self, version: str) -> None:
        self._worker = StandInWorker(self.conn, FUNCTION, Code(version, _FLOW))
        assert self._worker.start()
        if version == "v1":  # It has been up for a while, so a drain need not wait for starts that are under way.
            self.conn.execute("update pgflow.workers set started_at = started_at - interval '2 minutes'")
            self.conn.execute("update pgflow.worker_functions set last_invoked_at = null, updated_at = created_at")
            self.heartbeat()

    def heartbeat(self) -> None:
        self._worker.heartbeat()

    def start_job(self) -> None:
        self.conn.execute("select from pgflow.start_flow(%s, '{}')", [_FLOW.slug])
        self._worker.poll()

    def finish_job(self) -> None:
        self._worker.finish(self._worker.running[0])

    def disable_in_sql(self) -> None:
        self.conn.execute("update pgflow.worker_functions set enabled = false")

    def do_routine_writes(self) -> None:
        self.conn.execute("update pgflow.workers set last_heartbeat_at = last_heartbeat_at - interval '7 seconds'")
        assert self.conn.execute("select from pgflow.ensure_workers()").fetchall()
        self.conn.execute("select pgflow.track_worker_function(%s)", [FUNCTION])
