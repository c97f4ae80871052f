"""Operators who run `update-workers` over and over, lose their executors, and race each other."""

import itertools
import json
import random
import signal
import time
from dataclasses import dataclass
from typing import NamedTuple

from tests.faults.app import FUNCTION
from tests.faults.environment import PATIENCE, StuckError
from tests.support.processes import DRYDOCK

_STRIKES = {signal.SIGKILL: "SIGKILL of the executor", signal.SIGSTOP: "SIGSTOP of the executor"}
_RACES = {
    "run": "operators racing to start",
    "resume": "operators racing to resume",
    "abort": "operators racing to abort",
}
KINDS = [*_STRIKES.values(), *_RACES.values()]

_LAST_RUN = """
    select id, status, finished_at is null, coalesce(executor, ''),
        (select count(*) from drydock_ops.steps where run_id = runs.id and status = 'done')
    from drydock_ops.runs where id > %s order by id desc limit 1
"""
_VALUES = """
    select enabled, array(select version from drydock.function_versions where retired order by 1)
    from drydock.worker_functions
"""


class Run(NamedTuple):
    id: int
    status: str
    is_open: bool
    executor: str
    steps_done: int


@dataclass(frozen=True)
class Plan:
    enabled: bool
    starters: int
    strike: signal.Signals | None
    after_steps: int
    rescuers: tuple[str, ...]
    """What is typed, all at once, when the run has first stopped."""


class Operators:
    def __init__(self, environment, seed):
        self._environment, self._dice = environment, random.Random(f"{seed} operators")
        self._lengths = random.Random(f"{seed} freezes")
        self._routes = itertools.cycle(environment.routes.values())
        self._labels = (f"v{number}" for number in itertools.count(1))
        self._last_run = 0
        self._stray = self._strike = None
        """What is still to be done to the present rollout."""
        self.executors = []

    def rollouts(self):
        """One at each step, for ever. The first two have every kind of fault between them."""
        dice = self._dice
        for plan in (
            Plan(True, 2, signal.SIGKILL, dice.randrange(5), ("resume", "resume")),
            Plan(False, 1, signal.SIGSTOP, dice.randrange(5), ("resume", "abort")),
        ):
            while not self._roll_out(plan):
                pass
            yield
        rescuers = [("resume",), ("resume",), ("abort",), ("resume", "resume"), ("resume", "abort"), ("abort", "abort")]
        while True:
            strike = dice.choice((*_STRIKES, None))
            self._roll_out(
                Plan(dice.random() < 0.7, dice.choice((1, 2)), strike, dice.randrange(8), dice.choice(rescuers))
            )
            yield

    def _roll_out(self, plan):
        """Returns whether the executor was struck. A run may end first."""
        environment = self._environment
        with environment.one_history:
            self._set_enabled(plan.enabled)
            self._note_values("rollout began")
        self._stray = (environment.folder / "version").read_text().strip()
        self._strike = plan.strike
        label, rescuers, answer = next(self._labels), plan.rescuers, []
        params = {"function": FUNCTION, "version": label, "deploy": f"sh deploy.sh {label}"}
        params |= {"drain_timeout": "20s", "confirm_timeout": "20s"}
        start = ["run", "update-workers", *(f"--param={name}={value}" for name, value in params.items())]
        deadline = time.monotonic() + 2 * PATIENCE
        while not self._has_ended():
            if time.monotonic() > deadline:
                raise StuckError(f"The rollout to {label} does not end:\n{self.executors[-1].output}")
            if not (run := self._run()):
                self._attend(plan, [start] * plan.starters)
                continue
            verbs = ["abort"] * len(rescuers) if run.status == "aborting" else rescuers
            if "retry" in answer:
                for _ in verbs:
                    environment.mark("retry asked", job=run.id)
            said = self._attend(plan, [[verb, str(run.id), *answer] for verb in verbs])
            answer = self._settle_doubt(run.id) if "--in-doubt" in said else []
            rescuers = rescuers if self._strike else rescuers[-1:]
        return not self._strike

    def _has_ended(self):
        """For good: a failover under way could still open the run again, or lose it."""
        if not (run := self._run()) or run.is_open:
            return False
        with self._environment.one_history:
            if not (run := self._run()) or run.is_open:
                return False
            self._last_run = run.id
            self._note_values(f"rollout {run.status}")
            self._set_enabled(True)
        return True

    def _attend(self, plan, commands):
        """Type these at once, and watch until each has ended or is frozen. Returns what they printed."""
        started = [self._environment.start([*DRYDOCK, *words, "--yes"], next(self._routes)) for words in commands]
        self.executors += started
        if len(commands) > 1:
            self._environment.count_fault(_RACES[commands[-1][0]])
        awake = list(started)

        def have_ended():
            if (self._stray or self._strike) and (run := self._run()):
                self._interfere(plan, run, awake)
            return all(process.poll() is not None for process in awake)

        self._environment.wait_until(have_ended, "an executor to end")
        return "".join(process.output for process in started)

    def _interfere(self, plan, run, awake):
        if self._stray and run.steps_done >= 3:
            # Just after the deprecation, so that there is old code behind the fence.
            self._environment.start_stray(self._stray)
            self._stray = None
        victim = next(
            (each for each in awake if run.executor.endswith(f"(pid {each.pid})") and each.poll() is None), None
        )
        if self._strike and victim and run.steps_done >= plan.after_steps:
            victim.send_signal(self._strike)
            self._environment.count_fault(_STRIKES[self._strike])
            if self._strike == signal.SIGSTOP:
                awake.remove(victim)
                # Its lease is 4 s, so it mostly wakes while its successor is at work.
                self._environment.after(self._lengths.uniform(4.5, 7), lambda: victim.send_signal(signal.SIGCONT))
            self._strike = None

    def _settle_doubt(self, run_id):
        """As a person would: by looking whether the deploy went through."""
        return ["--in-doubt", "done" if (self._environment.folder / f"deployed-{run_id}").exists() else "retry"]

    def _run(self):
        return next((Run(*row) for row in self._environment.ask(_LAST_RUN, self._last_run)), None)

    def _set_enabled(self, enabled):
        query = (
            "select drydock.set_function_enabled(function_name, %s) from drydock.worker_functions where enabled <> %s"
        )
        self._environment.ask(query, enabled, enabled)

    def _note_values(self, name):
        self._environment.mark(name, version=json.dumps(self._environment.ask(_VALUES)[0]))
