"""Drives runs, and workers that speak the SQL protocol, one call at a time."""

import contextlib
import sys
import textwrap
import threading
import uuid
from dataclasses import dataclass, field

from drydock.db.connect import connect
from drydock.engine import Operator
from drydock.engine.steps import events
from tests.support.waiting import scalar


class SqlWorker:
    """A worker whose every move the test makes."""

    def __init__(self, conn, function="emails", version="v1", queue="default", kinds=("send",), lease="30s"):
        self.conn, self.id, self.name = conn, uuid.uuid4(), f"{function}-{version}-worker"
        register = "select drydock.register_worker(%s, %s, %s, %s, %s, %s, %s)"
        conn.execute(register, [self.id, self.name, function, version, [queue], list(kinds), lease])

    def claim(self, most=1):
        """The claimed jobs as (id, token)."""
        token, jobs = self.conn.execute("select token, jobs from drydock.claim(%s, %s)", [self.id, most]).fetchone()
        return [(job["id"], token) for job in jobs or ()]

    def complete(self, claim):
        return scalar(self.conn, "select drydock.complete(%s, %s)", *claim)

    def heartbeat(self):
        return scalar(self.conn, "select state from drydock.heartbeat(%s)", self.id)


@contextlib.contextmanager
def replacement_when(dsn, marker, functions=("emails",), version="v2"):
    """Once the file `marker` exists, a worker of the new version is up for each function."""
    done = threading.Event()

    def platform():
        with connect(dsn, purpose="test") as conn:
            workers = []
            while not done.wait(0.02):
                if marker.exists() and not workers:
                    workers = [SqlWorker(conn, function, version) for function in functions]
                for worker in workers:
                    worker.heartbeat()

    thread = threading.Thread(target=platform)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@dataclass
class Watcher(Operator):
    """Keeps the events, and calls `before[ID]()` or `during[ID]()` once, as that step starts or is under way."""

    yes: bool = True
    before: dict = field(default_factory=dict)
    during: dict = field(default_factory=dict)
    seen: list = field(default_factory=list)

    def notify(self, event):
        self.seen.append(event)
        hooks = {events.StepStarted: self.before, events.StepUnderway: self.during}.get(type(event))
        if hooks and event.step_id in hooks:
            hooks.pop(event.step_id)()

    def output(self):
        return [event.line for event in self.seen if isinstance(event, events.CommandOutput)]


_SIGNALLED_RUN = """
import os, sys
from drydock import engine
from drydock.engine.steps import events
from drydock.engine.language import params

signal, step, runbook, *assignments = sys.argv[1:]

class Doomed(engine.Operator):
    def notify(self, event):
        if event == events.StepUnderway(step):
            os.kill(os.getpid(), int(signal))

try:
    given = params.parse_assignments(assignments)
    engine.run(runbook, given, operator=Doomed(yes=True), options=engine.Options(lease=0.3))
except Exception as error:
    sys.exit(str(error))
"""


def start_run_signalled_in(cli, step, signal, runbook, params):
    """A real executor process that sends itself `signal` in the middle of `step`."""
    assignments = [f"{name}={value}" for name, value in params.items()]
    return cli.spawn([sys.executable, "-c", _SIGNALLED_RUN, str(int(signal)), step, str(runbook), *assignments])


def enqueue(conn, kind="send", queue="default"):
    return scalar(conn, "select drydock.enqueue(kind => %s, payload => '{}', queue => %s)", kind, queue)


def is_enabled(conn, function="emails"):
    return scalar(conn, "select enabled from drydock.worker_functions where function_name = %s", function)


def set_enabled(conn, enabled, function="emails"):
    conn.execute("select drydock.set_function_enabled(%s, %s, 'on-call', 'incident')", [function, enabled])


def retired_versions(conn):
    return scalar(conn, "select array(select version from drydock.function_versions where retired order by 1)")


def write_runbook(folder, body, name="book"):
    path = folder / f"{name}.yaml"
    path.write_text(f"name: {name}\n" + textwrap.dedent(body).lstrip("\n"))
    return path
