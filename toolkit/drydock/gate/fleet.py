"""The sample fleet of a queue behind a gate: its real workers, kept running as a platform would."""

import asyncio
import importlib
import signal
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import make_conninfo

from drydock.checks.fleet.base import LIMIT, Fleet, Lane
from drydock.checks.fleet.fork_server import Forked, ForkServer
from drydock.checks.fleet.record import JobId
from drydock.checks.fleet.site import Site
from drydock.db.connect import connect
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.gate.target import UNLABELLED, GatedTarget
from drydock.migrate.install import apply_sql, install
from drydock.targets.model import SampleData
from drydock.targets.registry import find_target

_STRAYS = 2


@dataclass(frozen=True)
class SampleWorker:
    site: Site
    function: str
    version: str
    is_labelled: bool

    @property
    def dsn(self) -> str:
        return make_conninfo(self.site.dsn, application_name=self.label)

    @property
    def label(self) -> str:
        return f"{self.function}@{self.version}" if self.is_labelled else "sample-worker"

    def give_handlers_threads(self) -> None:
        """Inside an event loop, whose own pool has fewer on a small machine than the worker has slots."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * self.site.pace.concurrency))


def imported(module: str) -> Any:
    """A queue's own package, which Drydock does not require."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidInputError(
            f"The sample fleet runs the queue's real workers, and {error.name} is not installed.",
            f"Install it beside Drydock: pip install {error.name}",
        ) from None


class GatedFleet(Fleet):
    """A subclass brings the queue's own schema, its worker, and the SQL that enqueues."""

    run_worker: ClassVar[Callable[[ForkServer, SampleWorker], object]]
    """The body of a worker's process. It stops on SIGTERM, once its jobs have finished."""
    is_labelled: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def install_queue(cls, dsn: str) -> None:
        """With the queue's own package. Raise InvalidInputError, and say how to get it, if that is not installed."""

    @classmethod
    def install(cls, dsn: str, migrations: Path | None) -> None:
        if migrations:
            raise InvalidInputError(f"{cls.target} needs no folder of migrations.", "For your own SQL, use --setup.")
        cls.install_queue(dsn)
        target = find_target(cls.target)
        install(dsn, target.schemas)
        with connect(dsn, purpose="install") as conn:
            addition = target(conn).addition(None)
        assert addition
        apply_sql(dsn, addition.name, addition.sql)

    @abstractmethod
    def add_dead_jobs(self, lane: Lane, number: int) -> Sequence[JobId]:
        """Jobs that have failed for good, and that succeed when they are run again."""

    def prepare(self) -> None:
        """Whatever must exist before a job can be sent, such as the queues."""

    def launch(self) -> None:
        target = find_target(self.target)
        assert issubclass(target, GatedTarget)
        self.gate = target.description.gate
        self.workers: dict[tuple[str, str], list[Forked]] = {}
        """Those that the platform keeps running, by function and version."""
        self._strays: list[Forked] = []
        self._starting = threading.Lock()
        self.prepare()
        for lane in self.lanes if SampleData.DEAD_JOBS in self.shape.sample_data else ():
            self.add_dead_jobs(lane, 8)
        self.settle()
        self.cleanup.callback(self.in_background(self._follow_deploys))

    def start_worker(self, function: str, version: str) -> Forked:
        """Returns once it has asked for a job."""
        with connect(self.dsn, purpose="sample fleet") as conn:
            [(since,)] = conn.execute("select clock_timestamp()")
            sample = SampleWorker(self.site, function, version, self.is_labelled)
            worker = self.fork_server.start(self.site.group, type(self).run_worker, sample)
            seen = f"select from {self.gate}.seen where application_name = %s and first_at > %s"
            asked = f"select {self.gate}.wake(), exists ({seen})"
            self.wait_until(
                lambda: worker.poll() is not None or conn.execute(asked, [sample.label, since]).fetchall()[0][1],
                "a worker to start",
            )
        if worker.poll() is not None:
            raise self.fork_server.failure(self.site.group, "A sample worker could not start.")
        return worker

    def start_stray(self, function: str) -> None:
        with self._starting:
            if len(self._strays) >= _STRAYS * len(self.shape.functions):
                self._strays.pop(0).send_signal(signal.SIGTERM)
            self._strays.append(self.start_worker(function, self.shape.old))

    def stop_strays(self) -> None:
        """And the platform's own old workers, which nothing else tells to exit."""
        with self._starting:
            replaced = [key for key in self.workers if key[1] != self.site.deployed(key[0])]
            stopping, self._strays = [*self._strays, *(each for key in replaced for each in self.workers.pop(key))], []
        for worker in stopping:
            worker.send_signal(signal.SIGTERM)
        for worker in stopping:
            worker.poll(LIMIT)

    def is_served(self, lane: Lane, version: str) -> bool:
        function, label = (lane[0], version) if self.is_labelled else ("default", UNLABELLED)
        query = f"""
            select exists (select from {self.gate}.labels where (function_name, version, state) = (%s, %s, 'active'))
                and not exists (select from {self.gate}.queues where queue = %s and paused)
        """
        is_up = bool(self.workers.get((lane[0], version)) or (version == self.shape.old and self._strays))
        return is_up and bool(self.conn.execute(query, [function, label, lane[1]]).fetchall()[0][0])

    def settle(self) -> None:
        with self._starting:
            for function in self.shape.functions:
                workers = self.workers.setdefault((function, version := self.site.deployed(function)), [])
                while len(workers) < self.site.pace.workers:
                    workers.append(self.start_worker(function, version))

    def _follow_deploys(self, stopping: threading.Event) -> None:
        while not stopping.wait(0.05):
            with suppress(psycopg.Error, DrydockError):
                self.settle()
