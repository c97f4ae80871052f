"""The interface between a rehearsal and a queue system's sample fleet, and what all fleets do alike."""

import itertools
import random
import shlex
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import psycopg

from drydock.checks.fleet.fork_server import ForkServer
from drydock.checks.fleet.record import Entry, JobId
from drydock.checks.fleet.site import Pace, Shape, Site
from drydock.db.connect import Connection, connect
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.polling import looks
from drydock.wording import suggest

Start = Literal["enabled", "disabled", "paused"]
Lane = tuple[str, str]
"""A function and a queue."""

LIMIT = 90.0
"""Seconds for anything that the fleet waits for. Only a broken fleet gets that far."""
_SHORTEST_TICK = 0.02


class Fleet(ABC):
    """Use as a context manager. Methods return once what they ask for has happened, so that callers need no sleeps."""

    target: ClassVar[str]
    starts: ClassVar[tuple[Start, ...]] = ("enabled", "disabled", "paused")
    """The states that a run can begin in."""

    def __init__(self, fork_server: ForkServer, dsn: str, shape: Shape | None = None, pace: Pace | None = None) -> None:
        self.fork_server = fork_server
        self.site = Site(
            dsn, Path(tempfile.mkdtemp(prefix="site-", dir=fork_server.folder)), shape or Shape(), pace or Pace()
        )
        self.dsn, self.shape, self.record = dsn, self.site.shape, self.site.record
        self.lanes: list[Lane] = list(itertools.product(self.shape.functions, self.shape.queues))
        self.cleanup = ExitStack()
        self._conn: Connection | None = None
        self._holds: dict[Lane, tuple[Path, JobId]] = {}
        self._traffic = ExitStack()
        self._is_producing = True

    @classmethod
    @abstractmethod
    def install(cls, dsn: str, migrations: Path | None) -> None:
        """Put the queue system and Drydock's journal into an empty database, which each fleet gets a copy of."""

    @abstractmethod
    def launch(self) -> None:
        """Create the functions and queues, and start whatever keeps `site.deployed(function)` running."""

    @abstractmethod
    def send(self, conn: Connection, lane: Lane, payloads: Sequence[dict[str, Any]]) -> Sequence[JobId]:
        """Enqueue jobs. A worker hands each one's id and payload to `site.work`."""

    @abstractmethod
    def start_stray(self, function: str) -> None:
        """Start an unsupervised worker of the old version, as a platform's restart does. Return once it has tried."""

    @abstractmethod
    def is_served(self, lane: Lane, version: str) -> bool:
        """Whether a running worker of that version would be given a job. Only for timing, never for a verdict."""

    @abstractmethod
    def settle(self) -> None:
        """Return once every worker that is due to start has started."""

    @abstractmethod
    def job_statuses(self) -> dict[JobId, str]:
        """Every job that the queue knows. `completed`, `cancelled` and `dead` are final; any other word is not."""

    def stop_strays(self) -> None:  # noqa: B027
        """Ask the old workers that `start_stray` started to exit."""

    def claims_before(self, moment: datetime) -> set[tuple[JobId, int]] | None:
        """The job and number of each claim made before then, or None where the queue keeps no such times."""
        return None

    def keep_restarting_old_workers(self, every: float = 0.1) -> None:
        """As a platform that nobody has told of the rollout does, until the fleet ends."""

        def restart(stopping: threading.Event) -> None:
            while not stopping.wait(every):
                for function in self.shape.functions:
                    self.start_stray(function)

        self.cleanup.callback(self.in_background(restart))

    def __enter__(self) -> Self:
        self.cleanup.callback(lambda: self._conn.close() if self._conn else None)
        self.cleanup.callback(self.fork_server.end, self.site.group)
        try:
            self.launch()
            self.settle()
            self._traffic.callback(self.in_background(self._produce))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self.cleanup:
            self.stop_traffic()

    @property
    def conn(self) -> Connection:
        if self._conn is None or self._conn.closed:
            self._conn = connect(self.dsn, purpose="sample fleet", deadline=LIMIT)
        return self._conn

    def enqueue(self, lane: Lane, *payloads: dict[str, Any], conn: Connection | None = None) -> Sequence[JobId]:
        jobs = self.send(conn or self.conn, lane, payloads)
        self.record.add(*(Entry("enqueued", job, function=lane[0]) for job in jobs))
        return jobs

    def deploy_command(self, version: str | None = None) -> str:
        """A real command, for a runbook's `deploy`, that gives every function this version, by default `shape.new`."""
        return shlex.join(["sh", str(self.site.write_ship_script()), version or self.shape.new])

    def leave_work_waiting(self) -> None:
        """Enqueue a job wherever no worker can claim, so that even a brief fence has a job that could be lost."""
        for lane in self.lanes if self._is_producing else ():
            if not (self.is_served(lane, self.shape.old) or self.is_served(lane, self.site.deployed(lane[0]))):
                self.enqueue(lane, {})

    def stop_traffic(self) -> None:
        self._is_producing = False
        self._traffic.close()

    def hold_jobs(self, functions: Collection[str]) -> None:
        """Wherever old code can claim, have it start a job that runs until `release_jobs`."""
        for number, lane in enumerate(self.lanes):
            if lane[0] in functions and lane not in self._holds and self.is_served(lane, self.shape.old):
                self._hold(lane, self.site.folder / f"hold-{number}")

    def release_jobs(self, functions: Collection[str] = (), queues: Collection[str] = ()) -> None:
        """Let the held jobs of these functions or queues finish; all of them, if neither is given."""
        lanes = [lane for lane in self._holds if lane[0] in functions or lane[1] in queues or not (functions or queues)]
        released = [self._holds.pop(lane) for lane in lanes]
        for hold, _ in released:
            hold.unlink()
        self.wait_until(lambda: not any(self.record.is_running(job) for _, job in released), "held jobs to finish")

    def offer_jobs_to_old_code(self, function: str) -> None:
        """Enqueue jobs until the function's old version has claimed one, or cannot claim."""
        since = len(self.record.entries())

        def has_claimed_or_cannot() -> bool:
            recent = self.record.entries()[since:]
            if any(e.what == "started" and (e.function, e.version) == (function, self.shape.old) for e in recent):
                return True
            lanes = [lane for lane in self.lanes if lane[0] == function and self.is_served(lane, self.shape.old)]
            for lane in lanes:
                self.enqueue(lane, {})
            return not lanes

        self.wait_until(has_claimed_or_cannot, "old code to claim a job")

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        if not any(condition() for _ in looks(LIMIT, 0.1)):
            raise self.fork_server.failure(self.site.group, f"The sample fleet waited {LIMIT:g}s in vain for {what}.")

    def in_background(self, work: Callable[[threading.Event], None]) -> Callable[[], None]:
        """Run `work` on a thread until the event that it is given is set. Returns what sets it and waits."""
        stopping = threading.Event()
        thread = threading.Thread(target=work, args=(stopping,), daemon=True)
        thread.start()

        def stop() -> None:
            stopping.set()
            thread.join()

        return stop

    def _hold(self, lane: Lane, hold: Path) -> None:
        hold.touch()
        [job] = self.enqueue(lane, {"hold": hold.name})
        self._holds[lane] = hold, job
        self.wait_until(
            lambda: self.record.has("started", job) or not self.is_served(lane, self.shape.old), "a job to start"
        )

    def _produce(self, stopping: threading.Event) -> None:
        pace, chance = self.site.pace, random.Random(0)
        if not pace.jobs_per_second:
            return
        batch = max(round(pace.jobs_per_second * _SHORTEST_TICK), 1)
        while not stopping.is_set():
            # A batch whose answer was lost is not recorded, so nothing is expected of it.
            with suppress(psycopg.Error, DrydockError), connect(self.dsn, purpose="sample producer") as conn:
                while not stopping.is_set():
                    for lane in self.lanes:
                        payloads = ({"seconds": chance.uniform(0, pace.longest_job)} for _ in range(batch))
                        self.enqueue(lane, *payloads, conn=conn)
                    stopping.wait(batch / pace.jobs_per_second)
            stopping.wait(_SHORTEST_TICK)


def find_fleet(target: str) -> type[Fleet]:
    registered = entry_points(group="drydock.fleets")
    if target not in registered.names:
        raise InvalidInputError(f"There is no sample fleet for {target}.", suggest(target, registered.names, "target"))
    fleet: type[Fleet] = registered[target].load()
    return fleet
