import pytest

from drydock import engine
from tests.support.runs import SqlWorker, Watcher, replacement_when, write_runbook


class Rollout:
    """update-workers from v1 to v2. The deploy appends a line to a file, and a v2 worker appears once it has."""

    def __init__(self, dsn, conn, folder):
        self.dsn = dsn
        self.old_worker = SqlWorker(conn)
        self.marker = folder / "deploys"
        self.params = {"function": "emails", "version": "v2", "deploy": f"echo shipped >> {self.marker}"}

    @property
    def deploys(self):
        return len(self.marker.read_text().splitlines()) if self.marker.exists() else 0

    def run(self, operator=None, **params):
        return engine.run("update-workers", self.params | params, operator=operator or Watcher(), dsn=self.dsn)

    def resume(self, params=None, **answers):
        return engine.resume(None, params, operator=Watcher(**answers), dsn=self.dsn)

    def abort(self, **answers):
        return engine.abort(operator=Watcher(**answers), dsn=self.dsn)


@pytest.fixture
def rollout(dsn, conn, tmp_path):
    made = Rollout(dsn, conn, tmp_path)
    with replacement_when(dsn, made.marker):
        yield made


@pytest.fixture
def run(dsn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_body(body, operator=None, **params):
        return engine.run(write_runbook(tmp_path, body), params, operator=operator or Watcher(), dsn=dsn)

    return run_body
