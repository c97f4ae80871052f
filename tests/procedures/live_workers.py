"""The package's sample fleet, with a handler that can fail or hang, and questions to ask of its record."""

import contextlib
import time
from collections import Counter

from drydock import engine
from drydock.checks.fleet.site import Site
from drydock.systems.native.fleet import NativeFleet
from drydock.systems.native.sample_app import kind_of
from tests.support.runs import Watcher
from tests.support.waiting import wait_until

KIND = kind_of("emails")


class _FallibleSite(Site):
    def work(self, job, claim, function, version, payload, stop):
        with self.record.handling(job, claim, function, version):
            time.sleep(0.02)
            while payload.get("hang") and claim == 1:
                if stop():
                    raise InterruptedError
                time.sleep(0.01)
            if version == "bad" or (payload.get("fragile") and (self.folder / "outage").exists()):
                raise RuntimeError(payload.get("fragile", "bad code"))


class LiveWorkers(NativeFleet):
    def launch(self):
        self.site = _FallibleSite(self.dsn, self.site.folder, self.shape, self.site.pace)
        self.lanes = [lane for lane in self.lanes if lane[1] != "held"]
        super().launch()

    def worker(self, version="v1"):
        return self.start_worker_and_wait("emails", version)

    def run(self, runbook, operator=None, **params):
        return engine.run(runbook, params, operator=operator or Watcher(), dsn=self.dsn)

    @property
    def enqueued(self):
        return [entry.job for entry in self.record.entries() if entry.what == "enqueued"]

    def records(self, what=None, queue=None, **having):
        """Of handlers that started or finished."""
        found = [each for each in self.record.entries() if each.what in ([what] if what else ["started", "finished"])]
        if queue:
            jobs = {job for (job,) in self.conn.execute("select id from drydock.jobs where queue = %s", [queue])}
            found = [each for each in found if each.job in jobs]
        return [each for each in found if all(getattr(each, name) == value for name, value in having.items())]

    def await_more_work(self, **having):
        """Until jobs that are enqueued from now on have been done."""
        newest = max(self.enqueued, default=0)
        wait_until(lambda: sum(each.job > newest for each in self.records("finished", **having)) >= 5)

    def assert_each_job_finished_once(self, *more):
        self.stop_traffic()
        wanted = Counter([*self.enqueued, *more])
        with contextlib.suppress(AssertionError):
            wait_until(lambda: len(self.records("finished")) >= len(wanted))
        assert Counter(each.job for each in self.records("finished")) == wanted
