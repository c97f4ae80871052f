"""What the faults strike: a durable server, three routes to it, a supervisor and its workers."""

import contextlib
import heapq
import itertools
import shlex
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import psycopg
from psycopg.conninfo import make_conninfo

from drydock.checks.fleet.record import Entry, Record
from drydock.db.errors import DrydockError
from drydock.db.server import LocalServer
from drydock.migrate.install import install
from drydock.queue.link import Link, is_transient
from tests.faults.app import FUNCTION, LEDGER
from tests.support.network import Proxy, pgbouncer
from tests.support.processes import DRYDOCK, Process, Processes

LEASE = 2
WORKERS = 3
ROLE = "fleet"
"""Of every process under test. A superuser would not be held to a limit on connections."""
PATIENCE = 120
"""Seconds without progress after which the system counts as stuck. It orders nothing."""

_WORKER = f"""
echo $$ >> workers
case $(( $(wc -l < workers) % 3 )) in 0) DRYDOCK_DSN=$DIRECT;; 1) DRYDOCK_DSN=$PROXY;; 2) DRYDOCK_DSN=$PGBOUNCER;; esac
export DRYDOCK_DSN VERSION=${{1:-$(cat version)}}
exec {shlex.join(DRYDOCK)} worker tests.faults.app:app --function {FUNCTION} --version $VERSION --concurrency 50 \\
    --lease {LEASE}s --call-timeout {LEASE}s --poll-interval 250ms --sweep-interval 250ms > worker-$$.log 2>&1
"""
_DEPLOY = """
mark() { echo "{\\"what\\":\\"mark\\",\\"name\\":\\"$1\\",\\"job\\":$DRYDOCK_RUN,\\"pid\\":$$}" >> record; }
mark "deploy began"
echo $1 > version.$$ && mv version.$$ version
sleep 0.5
mark "deploy ended"
touch deployed-$DRYDOCK_RUN
"""


class StuckError(Exception):
    """Something that must come about by itself has not."""


class CalledOffError(Exception):
    """Another thread has failed."""


class Environment:
    def __init__(self, folder):
        self.folder, self.record = folder, Record(folder / "record")
        self.called_off = threading.Event()
        self.faults = Counter()
        self.supervisor = None
        self.one_history = threading.Lock()
        """Held by a failover, and by whoever must not have their commits lost to one."""
        self._cleanup = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._later, self._order = [], itertools.count()
        self._workers, self._workers_seen = [], 0
        self._started = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # Frequent checkpoints keep crash recovery short.
            settings = {"max_connections": "200", "max_wal_size": "128MB"}
            self.server = stack.enter_context(LocalServer(durable=True, settings=settings))
            self.dsn = self.server.create_database("faults")
            with psycopg.connect(self.dsn) as conn:
                conn.execute(f"create role {ROLE} login; grant create on database faults to {ROLE}")
                conn.execute(f"{LEDGER}; grant insert on public.ledger to {ROLE}")
            self.fleet_dsn = make_conninfo(self.dsn, user=ROLE)
            install(self.fleet_dsn)
            self.link = stack.enter_context(contextlib.closing(Link(self.dsn, "fault test", PATIENCE)))
            self.proxy = stack.enter_context(Proxy(self.fleet_dsn))
            pooled = stack.enter_context(pgbouncer(self.server, self.fleet_dsn, pool_size=20))
            self.routes = {"DIRECT": self.fleet_dsn, "PROXY": self.proxy.dsn, "PGBOUNCER": pooled}
            self._prepare()
            stack.callback(self._kill_everything)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def ask(self, query, *params):
        """Ask over a connection that no fault is aimed at, again until the server is back."""

        def attempt():
            try:
                return [self.link.call(query, params or None)]
            except DrydockError as error:
                if not is_transient(error):
                    raise
                return None

        return self.wait_until(attempt, "the server to answer")[0]

    def wait_until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise StuckError(f"Waited {PATIENCE}s for {what}.")
            self.pause(0.03)
        return result

    def pause(self, seconds):
        if self.called_off.wait(seconds):
            raise CalledOffError

    def mark(self, name, **fields):
        self.record.add(Entry("mark", name=name, at=time.time(), **fields))

    def count_fault(self, kind):
        self.mark("fault", function=kind)
        with self._lock:
            self.faults[kind] += 1

    def start(self, command, dsn):
        process = Process(command, cwd=self.folder, env=self._env | {"DRYDOCK_DSN": dsn}, stdin=subprocess.DEVNULL)
        self._started.append(process)
        return process

    def start_stray(self, version):
        """A worker of old code, as from a platform that knows nothing of the rollout."""
        self.start(["sh", "worker.sh", version], self.fleet_dsn)

    def workers(self):
        """The running workers, with those that a killed supervisor left behind."""
        pids = (self.folder / "workers").read_text().split()
        for pid in pids[self._workers_seen :]:
            with contextlib.suppress(psutil.Error):
                # The number may be another program's by now.
                if Path((process := psutil.Process(int(pid))).cwd()).samefile(self.folder):
                    self._workers.append(process)
        self._workers_seen = len(pids)
        self._workers = [process for process in self._workers if status_of(process) != psutil.STATUS_ZOMBIE]
        return self._workers

    def after(self, seconds, action):
        with self._lock:
            heapq.heappush(self._later, (time.monotonic() + seconds, next(self._order), action))

    @property
    def is_calm(self):
        """Every fault has been lifted."""
        return not self._later

    def tend(self):
        """Lift the faults whose time is up, and restart the supervisor as an init system would."""
        with self._lock:
            while self._later and self._later[0][0] <= time.monotonic():
                with contextlib.suppress(psutil.NoSuchProcess):
                    heapq.heappop(self._later)[2]()
        if not self.supervisor or self.supervisor.poll() is not None:
            options = [f"--function={FUNCTION}", f"--workers={WORKERS}", "--debounce=50ms", "--poll-interval=250ms"]
            command = [*DRYDOCK, "supervise", *options, "--", "sh", "worker.sh"]
            self.supervisor = self.start(command, next(self._supervisor_routes))

    def logs(self):
        return sorted([*self.folder.glob(".output-*"), *self.folder.glob("worker-*.log")])

    def _prepare(self):
        for name, text in {"worker.sh": _WORKER, "deploy.sh": _DEPLOY, "version": "v0", "workers": ""}.items():
            (self.folder / name).write_text(text)
        # Without cached bytecode, starting processes would be most of the work.
        python = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONDONTWRITEBYTECODE": ""}
        self._env = Processes(self.folder, self.routes | python).env
        self._supervisor_routes = itertools.cycle(self.routes.values())
        with psycopg.connect(self.dsn) as conn:
            conn.execute("select drydock.create_function(%s)", [FUNCTION])
            # At this rate of kills, an innocent job could be taken for one that crashes its worker.
            conn.execute("update drydock.settings set max_crashes = 1000")

    def _kill_everything(self):
        for process in self._started:
            process.kill()
            process.wait()
        for worker in self.workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


def status_of(process):
    """A process that has gone counts as a zombie."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status()
    return psutil.STATUS_ZOMBIE
