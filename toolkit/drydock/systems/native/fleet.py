"""The sample fleet of Drydock's own queue: real workers and a real supervisor for each function."""

import itertools
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import psycopg

from drydock.checks.fleet.base import LIMIT, Fleet, Lane
from drydock.checks.fleet.fork_server import Forked, ForkServer
from drydock.checks.fleet.record import JobId
from drydock.checks.fleet.site import Site
from drydock.db.connect import Connection
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.migrate.install import install
from drydock.queue.supervisor import Supervisor
from drydock.systems.native.sample_app import POLL_INTERVAL, kind_of, run_worker
from drydock.systems.native.sample_data import seed

_SLOW_START = 0.7
_STRAYS = 3

_SERVED = """
    select exists (
        select from drydock.workers join drydock.function_versions using (function_name, version)
        where (function_name, version, state) = (%(function)s, %(version)s, 'active') and share is distinct from 0
            and pid is not null
    ) and not exists (select from drydock.queues where queue = %(queue)s and paused)
"""
_DUE_AND_ALIVE = """
    select enabled and not exists (
            select from drydock.function_versions
            where (function_name, version) = (%(function)s, %(version)s) and retired),
        array(select version from drydock.workers where function_name = %(function)s and alive and pid is not null)
    from drydock.worker_functions where function_name = %(function)s
"""


class NativeFleet(Fleet):
    target = "native"

    @classmethod
    def install(cls, dsn: str, migrations: Path | None) -> None:
        if migrations:
            raise InvalidInputError(
                "Drydock's own queue needs no folder of migrations.", "For your own SQL, use --setup."
            )
        install(dsn)

    def launch(self) -> None:
        self._strays: list[Forked] = []
        self.supervisors: dict[str, Forked] = {}
        for function in self.shape.functions:
            self.conn.execute("select drydock.create_function(%s)", [function])
        seed(self)
        for function in self.shape.functions if self.site.pace.workers else ():
            self.start_supervisor(function)

    def start_supervisor(self, function: str) -> Forked:
        self.supervisors[function] = self.fork_server.start(self.site.group, _supervise, self.site, function)
        return self.supervisors[function]

    def start_worker(self, function: str, version: str, delay: float = 0) -> Forked:
        """One that no supervisor knows of. It does not wait for it."""
        return self.fork_server.start(self.site.group, run_worker, self.site, function, version, {}, delay)

    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        arguments = [kind_of(lane[0]), msgspec.json.encode(payloads).decode(), lane[1]]
        jobs: list[int] = conn.execute("select drydock.enqueue_batch(%s, %s::json, %s)", arguments).fetchall()[0][0]
        return jobs

    def start_stray(self, function: str) -> None:
        alive = "select from drydock.workers where function_name = %s and pid = any(%s) and alive"
        if self.conn.execute(alive, [function, [stray.pid for stray in self._strays]]).fetchone() is None:
            self._strays.append(self.start_worker_and_wait(function, self.shape.old))

    def stop_strays(self) -> None:
        while self._strays:
            stray = self._strays.pop()
            stray.send_signal(signal.SIGTERM)
            stray.poll(LIMIT)

    def keep_restarting_old_workers(self, every: float = 0.1) -> None:
        """Several at once, and every third starts slowly."""

        def restart(stopping: threading.Event) -> None:
            strays: dict[str, list[Forked]] = {function: [] for function in self.shape.functions}
            for turn in itertools.count(1):
                for function, running in strays.items():
                    running[:] = [stray for stray in running if stray.poll() is None]
                    if len(running) >= _STRAYS:
                        self._stop_all_but_the_newest(running)
                    if len(running) < 2 * _STRAYS:
                        running.append(self.start_worker(function, self.shape.old, 0 if turn % 3 else _SLOW_START))
                if stopping.wait(every):
                    return

        self.cleanup.callback(self.in_background(restart))

    def is_served(self, lane: Lane, version: str) -> bool:
        arguments = {"function": lane[0], "queue": lane[1], "version": version}
        return bool(self.conn.execute(_SERVED, arguments).fetchall()[0][0])

    def settle(self) -> None:
        self.wait_until(lambda: all(map(self._is_up, self.shape.functions)), "its workers to start")

    def job_statuses(self) -> dict[JobId, str]:
        return dict(self.conn.execute("select id, status from drydock.jobs").fetchall())

    def claims_before(self, moment: datetime) -> set[tuple[JobId, int]]:
        query = "select job_id, claim_number from drydock.attempts where claimed_at < %s"
        return set(self.conn.execute(query, [moment]))

    def _is_up(self, function: str) -> bool:
        version = self.site.deployed(function)
        row = self.conn.execute(_DUE_AND_ALIVE, {"function": function, "version": version}).fetchone()
        if not row or not row[0] or row[1].count(version) >= self.site.pace.workers:
            return True
        if len(row[1]) >= self.site.pace.workers:
            # The supervisor counts the other version's workers, and starts none. A platform starts what was deployed.
            self.start_worker_and_wait(function, version)
        return False

    def start_worker_and_wait(self, function: str, version: str) -> Forked:
        worker = self.start_worker(function, version)
        self.wait_until(lambda: worker.poll() is not None or self._has_registered(worker), "a worker to start")
        if worker.poll():
            raise self.fork_server.failure(self.site.group, "A sample worker could not start.")
        return worker

    def _has_registered(self, worker: Forked) -> bool:
        return self.conn.execute("select from drydock.worker where pid = %s", [worker.pid]).fetchone() is not None

    def _stop_all_but_the_newest(self, strays: Sequence[Forked]) -> None:
        """Only those that have registered: on a busy machine, each could otherwise be stopped before it has tried."""
        with suppress(psycopg.Error, DrydockError):
            for stray in list(filter(self._has_registered, strays))[:-1]:
                stray.send_signal(signal.SIGTERM)


def _supervise(fork_server: ForkServer, site: Site, function: str) -> None:
    def start(variables: Mapping[str, str]) -> Forked:
        return fork_server.start(site.group, run_worker, site, function, site.deployed(function), variables, 0)

    Supervisor(
        start, function=function, workers=site.pace.workers, dsn=site.dsn, debounce=0.1, poll_interval=POLL_INTERVAL
    ).run()
