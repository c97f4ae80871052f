"""The sample fleet of pgflow: its real SQL, stand-in workers, and a flow of one step for each function."""

import math
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psycopg.types.json import Jsonb

from drydock.checks.fleet.base import Fleet, Lane
from drydock.checks.fleet.record import JobId
from drydock.checks.fleet.site import Site
from drydock.db.connect import Connection, connect
from drydock.db.errors import DrydockError
from drydock.db.schema import OPS
from drydock.migrate.install import install
from drydock.systems.pgflow import PgflowTarget
from drydock.systems.pgflow.sample.database import install_migrations, install_stand_ins, migrations_in
from drydock.systems.pgflow.sample.hosting import Hosting, add_function
from drydock.systems.pgflow.sample.worker import Code, Flow, Handling, StandInWorker

_IS_DUE = """
    select enabled and not exists (
        select from pgflow.workers
        where workers.function_name = worker_functions.function_name and deprecated_at is null
            and last_heartbeat_at > greatest(started_at, clock_timestamp() - debounce))
    from pgflow.worker_functions where function_name = %s
"""
_STATUSES = "select run_id::text, case status when 'failed' then 'dead' else status end from pgflow.runs"


class _SampleWorker(StandInWorker):
    """Its handler is the sample's, on a thread."""

    def __init__(self, site: Site, ending: threading.Event, conn: Connection, function: str, code: Code) -> None:
        super().__init__(conn, function, code)
        self._site, self._ending = site, ending

    @property
    def is_in_batch(self) -> bool:
        """It stands for a whole fleet, which goes on reporting and claiming while a rehearsal holds one job."""
        return False

    def poll(self) -> list[Handling]:
        started = super().poll()
        for handling in started:
            query = (
                "select input, attempts_count from pgflow.runs join pgflow.step_tasks using (run_id) where run_id = %s"
            )
            payload, claim = self.conn.execute(query, [handling.task[0]]).fetchall()[0]
            threading.Thread(target=self._handle, args=(handling, claim, payload), daemon=True).start()
        return started

    def _handle(self, handling: Handling, claim: int, payload: object) -> None:
        self._site.work(str(handling.task[0]), claim, self.function, self.code.version, payload, self._ending.is_set)
        handling.due = 0


class PgflowFleet(Fleet):
    target = "pgflow"
    starts = ("enabled", "disabled")

    @classmethod
    def install(cls, dsn: str, migrations: Path | None) -> None:
        files = migrations_in(migrations)
        install_stand_ins(dsn)
        install_migrations(dsn, files)
        with connect(dsn, purpose="rehearsal") as conn:
            PgflowTarget(conn).require_installed()
        install(dsn, [OPS])

    def launch(self) -> None:
        for function in self.shape.functions:
            add_function(self.conn, function, self._code(function))
        self._ending = threading.Event()
        self._strays_conn = self.cleanup.enter_context(connect(self.dsn, purpose="rehearsal"))
        self._hosting = Hosting(
            self.dsn,
            lambda: {function: self._code(function) for function in self.shape.functions},
            traffic=False,
            make_worker=lambda conn, function, code: _SampleWorker(self.site, self._ending, conn, function, code),
        )
        self.cleanup.enter_context(self._hosting)
        self.cleanup.callback(self._ending.set)

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        query = "select run.run_id::text from jsonb_array_elements(%s) as input, pgflow.start_flow(%s, input) as run"
        return [run for (run,) in conn.execute(query, [Jsonb(list(payloads)), self._flow(lane[0]).slug])]

    def start_stray(self, function: str) -> None:
        """A start that was under way at the fence. Before the handshake, only a drain can keep one out."""
        is_enabled = any(each.enabled for each in PgflowTarget(self.conn).functions() if each.name == function)
        is_old = self.site.deployed(function) == self.shape.old
        stray = _SampleWorker(
            self.site, self._ending, self._strays_conn, function, self._code(function, self.shape.old)
        )
        if is_enabled and is_old:
            self.settle()
        elif stray.has_handshake and stray.start(str(uuid.uuid4())):
            raise DrydockError("pgflow admitted a worker that it had not invoked.")
        elif not stray.has_handshake and is_old:
            stray.register()
            self._hosting.adopt(stray)

    def keep_restarting_old_workers(self, every: float = 0.1) -> None:
        """pgflow's cron job does so already."""

    def is_served(self, lane: Lane, version: str) -> bool:
        self._hosting.raise_if_broken()
        return any(w.polling and (w.function, w.code.version) == (lane[0], version) for w in self._hosting.workers)

    def settle(self) -> None:
        def is_settled() -> bool:
            self._hosting.raise_if_broken()
            return not any(self.conn.execute(_IS_DUE, [name]).fetchall()[0][0] for name in self.shape.functions)

        self.wait_until(is_settled, "its workers to start")

    def job_statuses(self) -> dict[JobId, str]:
        return dict(self.conn.execute(_STATUSES).fetchall())

    def _flow(self, function: str) -> Flow:
        return Flow(f"sample_{self.shape.functions.index(function) + 1}", {"work": []})

    def _code(self, function: str, version: str | None = None) -> Code:
        return Code(version or self.site.deployed(function), self._flow(function), heartbeat=0.15, handler=math.inf)
