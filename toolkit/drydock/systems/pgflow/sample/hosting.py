"""A stand-in for Supabase: it runs pgflow's cron jobs, answers their requests by starting workers, and starts flows."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from drydock.db.connect import Connection, connect
from drydock.systems.pgflow.sample.worker import Code, Handling, StandInWorker

_PAUSE = 0.04
_DEBOUNCE = 1.0
_TICK = _DEBOUNCE / 6
"""With a debounce of one second, as pgflow's second is to its six."""

_ACTIVE_JOBS = """
    select command from cron.job where active and jobname in ('pgflow_ensure_workers', 'pgflow_requeue_stalled_tasks')
"""


def add_function(conn: Connection, name: str, code: Code) -> None:
    """Make a function and its flow or queue known, with the shortest debounce that pgflow allows."""
    if code.flow:
        code.flow.compile(conn)
    else:
        conn.execute("select pgmq.create(%s)", [code.queue])
    conn.execute("insert into pgflow.worker_functions (function_name, debounce) values (%s, '1 second')", [name])
    if code.is_process:
        conn.execute("select pgflow.track_worker_function(%s, 'process')", [name])


class Hosting:
    """Runs in a thread while it is entered. `deployed` gives each function's code at the moment of a request."""

    def __init__(
        self,
        dsn: str,
        deployed: Callable[[], Mapping[str, Code]],
        traffic: bool = True,
        make_worker: Callable[[Connection, str, Code], StandInWorker] = StandInWorker,
    ) -> None:
        self.traffic = traffic
        self.workers: list[StandInWorker] = []
        """Every one that came up."""
        self.requests = 0
        self.cold_starts: list[float] = []
        """How long the next starts take, in place of their code's time. A quick one overtakes a slow one."""
        self.keeps_instances = False
        """Whether an instance goes on taking requests after its worker has left. Supabase's does, for minutes."""
        self._dsn = dsn
        self._deployed = deployed
        self._make_worker = make_worker
        self._booting: list[tuple[float, StandInWorker, str | None]] = []
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="pgflow hosting", daemon=True)
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._ending.set()
        self._thread.join()
        self.raise_if_broken()

    @property
    def handled(self) -> list[Handling]:
        return [handling for worker in self.workers for handling in worker.handled]

    def adopt(self, worker: StandInWorker) -> None:
        """Keep a worker going that came up by other means."""
        self.workers.append(worker)

    def raise_if_broken(self) -> None:
        if self._error:
            raise self._error

    def _serve(self) -> None:
        try:
            with connect(self._dsn, purpose="rehearsal") as conn, connect(self._dsn, purpose="rehearsal") as cron:
                next_tick = 0.0
                while not self._ending.wait(_PAUSE):
                    if time.monotonic() >= next_tick:
                        next_tick = time.monotonic() + _TICK
                        self._run_cron(cron)
                        self._tick(conn)
                    self._boot()
                    for worker in self.workers:
                        worker.move()
        except Exception as error:
            self._error = error

    def _run_cron(self, cron: Connection) -> None:
        """Workers report after the tick's clock has been read, so a busy machine never makes one look dead to it."""
        with cron.transaction():
            for worker in self.workers:
                if worker.polling and not worker.is_in_batch and worker.code.heartbeat < _DEBOUNCE:
                    worker.heartbeat()
            for (command,) in cron.execute(_ACTIVE_JOBS).fetchall():
                cron.execute(command)

    def _tick(self, conn: Connection) -> None:
        deployed = self._deployed()
        for url, invocation in conn.execute("delete from net.requests returning url, body ->> 'invocation_id'"):
            if code := deployed.get(name := url.rpartition("/")[2]):
                self._request(conn, name, code, invocation)
        if self.traffic:
            for slug in {code.flow.slug for code in deployed.values() if code.flow}:
                conn.execute("select from pgflow.start_flow(%s, '{}')", [slug])
            for queue in {code.queue for code in deployed.values() if not code.flow}:
                conn.execute("select pgmq.send(%s::text, '{}'::jsonb)", [queue])

    def _request(self, conn: Connection, name: str, code: Code, invocation: str | None) -> None:
        """It goes to a running instance of the deployed code, if there is one."""
        instances = [
            worker
            for worker in self.workers
            if (worker.function, worker.code) == (name, code)
            and not worker.stopped
            and (worker.polling or self.keeps_instances)
        ]
        if not (instances and instances[-1].absorbs(invocation)):
            delay = self.cold_starts.pop(0) if self.cold_starts else code.cold_start
            self._booting.append((time.monotonic() + delay, self._make_worker(conn, name, code), invocation))
        self.requests += 1

    def _boot(self) -> None:
        for start in [start for start in self._booting if start[0] <= time.monotonic()]:
            self._booting.remove(start)
            _, worker, invocation = start
            if worker.start(invocation):
                self.workers.append(worker)
