"""The server, databases and processes that every section measures with."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from drydock.db.connect import connect
from drydock.db.server import LocalServer
from drydock.migrate.install import install
from tests.support.processes import DRYDOCK, Process
from tests.support.waiting import scalar

ROOT = Path(__file__).parents[2]
WORKER = [*DRYDOCK, "worker", "tests.benchmarks.programs.drydock:app", "--function", "bench"]
_PATIENCE = 300


class Program(Process):
    """One of programs/, or a `drydock` command."""

    def reported(self, fact, watch=lambda: None):
        """Waits for a fact, and calls `watch` meanwhile."""

        def look():
            watch()
            has_ended = self.poll() is not None
            lines = [line for line in self.output.splitlines(keepends=True) if line[0] + line[-1] == "{\n"]
            found = [facts[fact] for facts in map(json.loads, lines) if fact in facts]
            if has_ended and not found:
                raise RuntimeError(f"{self.args} ended without reporting {fact}:\n{self.output}")
            return found

        return poll(look, every=0.01)[0]

    def finish(self):
        if self.wait(_PATIENCE):
            raise RuntimeError(f"{self.args} exited {self.returncode}:\n{self.output}")
        return self

    def end(self):
        if self.poll() is None:
            root = psutil.Process(self.pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()


def poll(condition, every):
    deadline = time.monotonic() + _PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Nothing came of {condition} in {_PATIENCE} s.")
        time.sleep(every)
    return result


class Database:
    def __init__(self, rig, name):
        self.dsn = rig.server.dsn(name)
        self.conn = connect(self.dsn, deadline=None)
        self.folder = rig.folder
        self.programs = []
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("PG", "DRYDOCK_", "DATABASE_"))
        }
        self._env = inherited | {
            "PYTHONPATH": str(ROOT), "NODE_PATH": str(rig.folder / "node_modules"), "DRYDOCK_DSN": self.dsn,
            "PGHOST": str(rig.server.folder), "PGUSER": "postgres", "PGDATABASE": name,
        }  # fmt: skip

    def value(self, query, *params):
        return scalar(self.conn, query, *params)

    def start(self, command, **order):
        env = self._env | {"BENCH": json.dumps(order)}
        self.programs.append(Program(command, cwd=self.folder, env=env, stdin=subprocess.DEVNULL))
        return self.programs[-1]

    def start_worker(self, *options, do="work", **order):
        return self.start([*WORKER, "--version", "v1", *options], do=do, **order)

    def fill(self, jobs, spec=None, run_at=None):
        """Enqueues for Drydock. `spec(n)` gives what is special about a job; `run_at` is for plain ones."""
        for start in range(0, jobs, 10_000):
            numbers = range(start, min(start + 10_000, jobs))
            if spec:
                batch = [{"kind": "job", "payload": {"n": n}} | spec(n) for n in numbers]
                self.value("select count(*) from drydock.enqueue_many(%s)", json.dumps(batch))
            else:
                self.value(
                    "select cardinality(drydock.enqueue_batch('job', json_agg(to_json(p)), run_at => %s))"
                    " from (select generate_series(%s::int, %s::int) as n) p", run_at, numbers[0], numbers[-1],
                )  # fmt: skip

    def settle(self):
        """Gives every system fresh statistics, and none the bill for what was written before."""
        self.conn.execute("vacuum analyze")
        self.conn.execute("checkpoint")


@dataclass
class Rig:
    server: LocalServer
    folder: Path
    rounds: int
    scale: float
    peers: list = field(default_factory=list)
    _templates: dict = field(default_factory=dict)
    _numbers: itertools.count = field(default_factory=itertools.count)

    def sized(self, jobs):
        return max(int(jobs * self.scale), 20)

    @contextmanager
    def database(self, installer=None):
        """A fresh database with a peer's schema, or else Drydock's."""
        name = f"run_{next(self._numbers)}"
        self.server.create_database(name, self._template(installer))
        try:
            with self._opened(name) as database:
                yield database
        finally:
            self.server.drop_database(name)

    def interleave(self, cases, measure, is_close=False):
        """For each case, the median of each figure in the dict that `measure(case)` returns.

        Cases that are closer than the machine's drift get three times the rounds.
        """
        cases = list(cases)
        samples = [[] for _ in cases]
        for number in range(self.rounds * (3 if is_close else 1)):
            # Back and forth, so that a drift in the machine's speed favours nobody.
            for case, taken in list(zip(cases, samples, strict=True))[:: -1 if number % 2 else 1]:
                taken.append(measure(case))
                figures = ", ".join(f"{name} {value:,.3f}" for name, value in taken[-1].items())
                print(f"  {case}: {figures}", file=sys.stderr, flush=True)
        return {
            case: {name: statistics.median(sample[name] for sample in taken) for name in taken[0]}
            for case, taken in zip(cases, samples, strict=True)
        }

    def _template(self, installer):
        if installer not in self._templates:
            name = self._templates[installer] = f"template_{next(self._numbers)}"
            self.server.create_database(name)
            with self._opened(name) as database:
                if installer:
                    database.start(installer, do="install", settings={}).finish()
                else:
                    install(database.dsn)
        return self._templates[installer]

    @contextmanager
    def _opened(self, name):
        database = Database(self, name)
        try:
            yield database
        finally:
            for program in database.programs:
                program.end()
            database.conn.close()


def drain_rate(database, worker, jobs, is_drained):
    """From the first handler call, which leaves out start-up, until the last acknowledgement is in the database."""
    began = worker.reported("first_call")
    worker.reported("last_call")
    poll(lambda: database.value(is_drained), every=0.002)
    return jobs / (time.time() - began)
