import logging

from drydock.db.connect import connect
from drydock.queue import logs
from tests.support.waiting import scalar, wait_until


def test_no_failure_is_recorded_before_its_line_is_written(app, serve, jobs, dsn, monkeypatch):
    monkeypatch.setattr(logs, "_PATIENCE", 600)
    # What another test's stuck output may have left behind.
    assert logs.log.flush(60)
    ahead, lines = [], []

    @app.job("a")
    async def handler(job):
        raise ValueError

    class Watching(logging.Handler):
        def emit(self, record):
            if " failed. " in record.getMessage():
                ahead.append(scalar(observer, "select count(*) from drydock.jobs where status = 'dead'") > len(lines))
                lines.append(record)

    with connect(dsn) as observer:
        monkeypatch.setattr(logs.log.logger, "handlers", [Watching()])
        jobs.add_all([{"kind": "a", "max_attempts": 1}] * 1000)
        worker = serve(app)
        wait_until(lambda: len(lines) == 1000)
        worker.stop()
    assert not any(ahead)
