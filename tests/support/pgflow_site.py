"""A pgflow installation in a test: its functions, its hosting, and workers whose every move the test makes."""

import contextlib
from dataclasses import replace
from datetime import timedelta

from drydock import engine
from drydock.systems.pgflow import PgflowTarget
from drydock.systems.pgflow.sample.hosting import Hosting, add_function
from drydock.systems.pgflow.sample.worker import Code, Flow, StandInWorker
from tests.support.runs import Watcher
from tests.support.waiting import scalar, wait_until

FLOW = Flow("Greet", {"draft": [], "send": ["draft"]})
V1 = Code("v1", FLOW)

_TIMES = {
    "workers": ("started_at", "last_heartbeat_at", "deprecated_at", "stopped_at"),
    "step_tasks": ("queued_at", "started_at", "last_requeued_at", "permanently_stalled_at"),
}
# Time that passes is nobody's write, so a fence's note follows the row.
_AGE_FUNCTIONS = """
    with aged as (
        update pgflow.worker_functions
        set last_invoked_at = last_invoked_at - %(by)s, created_at = created_at - %(by)s,
            updated_at = updated_at - %(by)s
        returning function_name, xmin::text as version, updated_at
    )
    update drydock_ops.target_notes set data = jsonb_set(data, '{seen}',
        data -> 'seen' || jsonb_build_object('row_version', version, 'updated_at', aged.updated_at))
    from aged join pgflow.worker_functions as was using (function_name)
    where subject = function_name and data #>> '{seen,row_version}' = was.xmin::text
"""


class Site:
    """The deploy writes a file, and from then on every function's code is `new`."""

    def __init__(self, dsn, conn, folder):
        self.dsn, self.conn, self.marker = dsn, conn, folder / "deployed"
        self.target = PgflowTarget(conn)
        self.old, self.new = {}, {}

    def add(self, name="emails", code=V1, debounce="1s"):
        """With pgflow's default debounce of 6s, no bound runs out in a test unless it calls `age`."""
        add_function(self.conn, name, code)
        self.conn.execute("update pgflow.worker_functions set debounce = %s where function_name = %s", [debounce, name])
        self.old[name], self.new[name] = code, replace(code, version="v2", cold_start=0)

    def hosting(self, traffic=True):
        return Hosting(self.dsn, lambda: self.new if self.marker.exists() else self.old, traffic)

    def worker(self, name="emails", **changes):
        """One that has been up for a while."""
        self.conn.execute("update pgflow.worker_functions set last_invoked_at = null where function_name = %s", [name])
        worker = StandInWorker(self.conn, name, replace(self.old[name], **changes))
        with self._nobody_alive():
            assert worker.start()
        earlier = "started_at = started_at - interval '2 minutes'"
        self.conn.execute(f"update pgflow.workers set {earlier} where worker_id = %s", [worker.id])
        settled = "last_invoked_at = null, updated_at = created_at"
        self.conn.execute(f"update pgflow.worker_functions set {settled} where function_name = %s", [name])
        worker.heartbeat()
        return worker

    def busy_worker(self, name="emails", **changes):
        worker = self.worker(name, **changes)
        self.start_flow(worker.code.flow)
        assert worker.poll()
        return worker

    def start_flow(self, flow=FLOW):
        self.conn.execute("select from pgflow.start_flow(%s, '{}')", [flow.slug])

    def tick(self):
        """One run of the cron job. Returns the invocation ids of its requests, which are None before 0.18."""
        self.conn.execute("select from pgflow.ensure_workers()")
        return [row[0] for row in self.conn.execute("delete from net.requests returning body ->> 'invocation_id'")]

    def age(self, seconds):
        """As if that much time had passed in silence."""
        for table, columns in _TIMES.items():
            shifts = ", ".join(f"{column} = {column} - make_interval(secs => {seconds})" for column in columns)
            self.conn.execute(f"update pgflow.{table} set {shifts} where {columns[0]} is not null")
        self.conn.execute(_AGE_FUNCTIONS, {"by": timedelta(seconds=seconds)})

    def enabled(self, name="emails"):
        return scalar(self.conn, "select enabled from pgflow.worker_functions where function_name = %s", name)

    def stop_in_claims(self, hosting):
        """Seconds from the old code's last handler to the new code's first, by their own record."""
        wait_until(lambda: any(each.version == "v2" for each in hosting.handled))
        last = max(each.finished_at for each in hosting.handled if each.version == "v1")
        return (min(each.started_at for each in hosting.handled if each.version == "v2") - last).total_seconds()

    def set_enabled(self, enabled, name="emails"):
        self.conn.execute("update pgflow.worker_functions set enabled = %s where function_name = %s", [enabled, name])

    def params(self, **params):
        return {"function": "emails", "deploy": f"echo shipped >> {self.marker}"} | params

    def run(self, operator=None, **params):
        operator = operator or Watcher()
        return engine.run("update-workers", self.params(**params), operator=operator, dsn=self.dsn, target="pgflow")

    def run_to_drain(self, operator=None, **params):
        """A run whose drain takes one look, and that stops there."""
        outcome = self.run(operator, drain_timeout="0", confirm_timeout="0", **params)
        assert outcome.failure.step_id == "drain", outcome
        return outcome

    def resume(self, params=None, **answers):
        return engine.resume(None, params, operator=Watcher(**answers), dsn=self.dsn)

    def drains(self, **answers):
        """Resume a run that `run_to_drain` left, and say whether it got as far as the deploy."""
        self.last = self.resume(**answers)
        return self.marker.exists()

    @contextlib.contextmanager
    def _nobody_alive(self):
        """The handshake admits a worker only where none is alive."""
        shift = (
            "update pgflow.workers set last_heartbeat_at = last_heartbeat_at + %s::interval where worker_id = any(%s)"
        )
        others = scalar(self.conn, "select array(select worker_id from pgflow.workers)")
        self.conn.execute(shift, ["-1 hour", others])
        yield
        self.conn.execute(shift, ["1 hour", others])


def told(outcome):
    """All that a stopped run says."""
    return "\n".join((outcome.failure.message, *outcome.failure.details, outcome.failure.remedy))
