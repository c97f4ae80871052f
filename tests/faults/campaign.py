"""Traffic, rollouts and faults side by side, then calm, then the verdict."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from drydock import Client
from drydock.queue.link import Link
from tests.faults import operators
from tests.faults.chaos import Chaos
from tests.faults.environment import CalledOffError, Environment, StuckError
from tests.faults.judge import LEDGER_ROWS, RESULTS, Judge
from tests.faults.traffic import Producer
from tests.support.processes import DRYDOCK

_BACKLOG = "select count(*) from drydock.jobs where not finished"
_HEAD_START = 30


@dataclass(frozen=True)
class Form:
    """The least that a campaign does. It also has every kind of fault, and rollouts from enabled and from disabled."""

    faults: int
    jobs: int
    rate: int
    """Jobs a second."""
    gap: float
    """Seconds between the faults that strike the fleet and the database."""


SHORT = Form(faults=12, jobs=3000, rate=300, gap=1)
LONG = Form(faults=1000, jobs=500_000, rate=1400, gap=0.45)


@dataclass(frozen=True)
class Report:
    faults: dict[str, int]
    figures: dict[str, int]
    violations: dict[str, list[str]]

    @property
    def broken(self):
        return {promise: cases[:10] for promise, cases in self.violations.items() if cases}


def run_campaign(folder, form, seed, prepare=None):
    """`prepare` is given the database's connection string before anything runs."""
    began = time.monotonic()
    with (
        Environment(folder) as environment,
        Client(environment.dsn) as client,
        contextlib.closing(Link(environment.dsn, "producer", 10)) as link,
    ):
        if prepare:
            prepare(environment.dsn)
        campaign = _Campaign(environment, form, seed, Producer(client, link, environment.record, seed))
        stuck = campaign.play()
        judge = Judge(environment.record.entries(), environment.ask(RESULTS), environment.ask(LEDGER_ROWS))
        tracebacks = [str(log) for log in environment.logs() if b"Traceback" in log.read_bytes()]
        violations = judge.violations() | {
            "stalls": stuck,
            "tracebacks": tracebacks,
            "findings of verify": campaign.findings,
        }
    figures = judge.figures() | {"seconds": round(time.monotonic() - began)}
    return Report({kind: environment.faults[kind] for kind in campaign.kinds}, figures, violations)


class _Campaign:
    def __init__(self, environment, form, seed, producer):
        self._environment, self._form, self._producer = environment, form, producer
        self._chaos, self._operators = Chaos(environment, seed), operators.Operators(environment, seed)
        self.kinds = [*self._chaos.kinds, *operators.KINDS]
        self.findings = []
        self._rolling, self._rollouts_are_over = threading.Event(), threading.Event()

    def play(self):
        """Returns what got stuck, if anything did."""
        try:
            self._side_by_side(self._send, self._strike, self._roll_out)
            self._side_by_side(self._settle)
        except StuckError as error:
            self._environment.called_off.clear()
            return [str(error)]
        return []

    def _side_by_side(self, *activities):
        with ThreadPoolExecutor() as threads:
            futures = [threads.submit(activity) for activity in activities]
            try:
                while not all(each.done() for each in futures):
                    if any(each.done() and each.exception() for each in futures):
                        raise CalledOffError
                    self._environment.tend()
                    time.sleep(0.05)
            except CalledOffError:
                self._environment.called_off.set()
            except BaseException:
                self._environment.called_off.set()
                raise
        for future in futures:
            with contextlib.suppress(CalledOffError):
                future.result()

    def _has_struck_enough(self):
        faults = self._environment.faults.copy()
        is_complete = all(faults[kind] for kind in self._chaos.kinds)
        return is_complete and faults.total() >= self._form.faults and self._producer.acknowledged >= self._form.jobs

    def _send(self):
        self._producer.keep_sending(self._form.rate, self._environment.pause, self._rollouts_are_over.is_set)

    def _strike(self):
        self._environment.wait_until(self._rolling.is_set, "the first rollout")
        for _ in self._chaos.strikes():
            self._environment.pause(self._form.gap)
            if self._has_struck_enough():
                return
            while self._is_ahead_of_the_work():
                self._environment.pause(0.3)

    def _is_ahead_of_the_work(self):
        """On a slow machine, faults would otherwise keep the fleet down, and the jobs would run only after the last."""
        finished = self._producer.acknowledged - self._environment.ask(_BACKLOG)[0][0]
        is_ahead = (
            self._environment.faults.copy().total() > finished * self._form.faults / self._form.jobs + _HEAD_START
        )
        return is_ahead and not self._rollouts_are_over.is_set()

    def _roll_out(self):
        environment = self._environment
        environment.wait_until(
            lambda: environment.ask("select from drydock.jobs where finished limit 1"), "the first job"
        )
        self._rolling.set()
        for number, _ in enumerate(self._operators.rollouts(), start=1):
            if number >= 2 and self._has_struck_enough():
                break
            self._let_workers_catch_up()
        self._rollouts_are_over.set()

    def _let_workers_catch_up(self):
        """Otherwise the fence would nearly always be up, and most jobs would run only after the last fault."""
        deadline = time.monotonic() + 8
        while time.monotonic() < deadline and self._environment.ask(_BACKLOG)[0][0] > 10 * self._form.rate:
            self._environment.pause(0.5)

    def _settle(self):
        environment = self._environment
        environment.wait_until(lambda: environment.is_calm, "the faults to be lifted")
        environment.wait_until(lambda: all(e.poll() is not None for e in self._operators.executors), "executors to end")
        while left := environment.ask(_BACKLOG)[0][0]:
            environment.wait_until(lambda: environment.ask(_BACKLOG)[0][0] < left, f"any of {left} jobs to finish")
            environment.pause(0.2)
        verify = environment.start([*DRYDOCK, "verify"], environment.fleet_dsn)
        if verify.wait():
            self.findings.append(verify.output)
