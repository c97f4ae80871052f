"""Real worker processes and a producer, and what the handlers themselves wrote down."""

import contextlib
import itertools
import json
import shlex
import threading
from collections import Counter
from typing import NamedTuple

from drydock import engine
from drydock.db.connect import connect
from tests.support.processes import DRYDOCK
from tests.support.runs import Watcher, enqueue
from tests.support.waiting import scalar, wait_until

_APP = """
import asyncio, json, os, sys, time
from drydock import App

VERSION = sys.argv[sys.argv.index("--version") + 1]
app = App()

def note(event, job):
    with open("records", "a") as records:
        print(json.dumps([event, job.id, job.queue, VERSION, os.getpid(), time.monotonic()]), file=records)

@app.job("send")
async def send(job):
    note("started", job)
    await asyncio.sleep(600 if job.payload.get("hang") and job.claim_number == 1 else 0.02)
    if VERSION == "bad" or (job.payload.get("fragile") and os.path.exists("outage")):
        raise RuntimeError(job.payload.get("fragile", "bad code"))
    note("finished", job)
"""
_WORKER = ["worker", "plant_app:app", "--function", "emails", "--poll-interval", "200ms", "--grace", "1s"]


class Record(NamedTuple):
    event: str
    job: int
    queue: str
    version: str
    pid: int
    at: float


class Plant:
    def __init__(self, dsn, conn, cli):
        self.dsn, self.conn, self.cli, self.folder = dsn, conn, cli, cli.folder
        self.enqueued = []
        self._stopping, self._producer = threading.Event(), None
        (self.folder / "plant_app.py").write_text(_APP)
        (self.folder / "records").touch()
        (self.folder / "release").write_text("v1")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop_producing()

    def worker(self, version="v1", *options):
        process = self.cli.start(*_WORKER, "--version", version, *options)
        wait_until(lambda: scalar(self.conn, "select true from drydock.workers where pid = %s", process.pid))
        return process

    def supervise(self, workers=1):
        """Its workers run the version that `ship` last put in place."""
        command = f'exec {shlex.join([*DRYDOCK, *_WORKER])} --version "$(cat release)"'
        self.cli.start(
            *("supervise", "--function", "emails", "--workers", workers, "--debounce", "100ms"),
            "--",
            "sh",
            "-c",
            command,
        )
        wait_until(lambda: scalar(self.conn, "select count(*) from drydock.workers where alive") == workers)

    def ship(self, version):
        return f"cd {shlex.quote(str(self.folder))} && echo {version} > next && mv next release"

    def produce(self, *queues):
        def loop():
            with connect(self.dsn, purpose="test") as conn:
                for queue in itertools.cycle(queues or ["default"]):
                    if self._stopping.wait(0.025):
                        return
                    self.enqueued.append(enqueue(conn, queue=queue))

        self._producer = threading.Thread(target=loop)
        self._producer.start()
        wait_until(lambda: self.records("finished"))

    def stop_producing(self):
        self._stopping.set()
        if self._producer:
            self._producer.join()

    def run(self, runbook, operator=None, **params):
        return engine.run(runbook, params, operator=operator or Watcher(), dsn=self.dsn)

    def records(self, event=None, **having):
        found = [Record(*json.loads(line)) for line in (self.folder / "records").read_text().split("\n")[:-1]]
        return [r for r in found if event in (None, r.event) and all(getattr(r, k) == v for k, v in having.items())]

    def await_more_work(self, **having):
        """Until jobs that are enqueued from now on have been done."""
        newest = max(self.enqueued)
        wait_until(lambda: sum(r.job > newest for r in self.records("finished", **having)) >= 5)

    def assert_each_job_finished_once(self, *more):
        self.stop_producing()
        wanted = Counter([*self.enqueued, *more])
        with contextlib.suppress(AssertionError):
            wait_until(lambda: len(self.records("finished")) >= len(wanted))
        assert Counter(record.job for record in self.records("finished")) == wanted
