"""Lines that may lag do so only while output is quick."""

import logging
import threading

import pytest

from drydock.queue import logs

PATIENCE = 60


class Output(logging.Handler):
    """Its clock moves only as it writes."""

    def __init__(self):
        super().__init__()
        self.now, self.line_takes, self.lines, self.is_open = 0, 0, [], threading.Event()
        self.is_open.set()

    def emit(self, record):
        self.is_open.wait()
        self.now += self.line_takes
        self.lines.append(record.getMessage())


@pytest.fixture
def output():
    return Output()


@pytest.fixture
def log(request, monkeypatch, output):
    monkeypatch.setattr(logs, "_PATIENCE", PATIENCE)
    monkeypatch.setattr(logs, "monotonic", lambda: output.now)
    log = logs.Log(request.node.name)
    log.logger.addHandler(output)
    return log


def test_slow_output_is_waited_for_line_by_line(log, output):
    output.line_takes = PATIENCE / 2
    for number in range(1, 50):
        log.warning("failed", may_lag=True)
        assert len(output.lines) == number


def test_quick_output_is_not_waited_for_and_keeps_its_order(log, output):
    log.warning("first", may_lag=True)
    output.is_open.clear()
    for number in range(50):
        log.warning("%d", number, may_lag=True)
    output.is_open.set()
    assert log.flush(PATIENCE) and output.lines == ["first", *map(str, range(50))]
