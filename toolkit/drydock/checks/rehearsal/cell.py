"""Plays one cell: a fleet, a run, a kill, a recovery and a verdict. It has a process and a database to itself."""

import signal
import time
from dataclasses import dataclass

from drydock.checks.fleet.base import LIMIT, Fleet
from drydock.checks.fleet.fork_server import ForkServer
from drydock.checks.rehearsal import judge
from drydock.checks.rehearsal.adversary import Adversary
from drydock.checks.rehearsal.executor import Refusal, Verb, execute
from drydock.checks.rehearsal.model import Cell, CellResult, Problem, Status
from drydock.checks.rehearsal.scenario import Scenario, StepTraits
from drydock.db.errors import DrydockError, translated_errors
from drydock.engine.actions.base import Role
from drydock.engine.execution.outcome import Failure, Outcome
from drydock.engine.journal.session import Session
from drydock.targets.model import SampleData, Setting, Value

_MORE_TRIES = 4
_EXECUTORS = """
    select from pg_stat_activity where datname = current_database() and application_name = 'drydock executor lease'
"""

Ending = Outcome | Refusal | None
"""None if the executor was killed."""


@dataclass(frozen=True)
class Assignment:
    scenario: Scenario
    cell: Cell
    fleet_type: type[Fleet]
    dsn: str
    patience: float
    clean: CellResult | None
    """How the run went from this starting state with no interruption."""


def play_cell(fork_server: ForkServer, assignment: Assignment) -> None:
    scenario, began = assignment.scenario, time.monotonic()
    try:
        with (
            translated_errors(),
            assignment.fleet_type(fork_server, assignment.dsn, scenario.shape) as fleet,
            Session(assignment.dsn, scenario.target) as session,
        ):
            result = _Play(assignment, fleet, session).result(began)
    except DrydockError as error:
        problem = Problem("error", f"The rehearsal could not be completed. {error.message}", error.remedy)
        result = CellResult(assignment.cell, "failed", (problem,))
    fork_server.parent.send(result)


class _Play:
    def __init__(self, assignment: Assignment, fleet: Fleet, session: Session) -> None:
        self._scenario, self._cell, self._clean = assignment.scenario, assignment.cell, assignment.clean
        self._fleet, self._session = fleet, session
        hopeless = self._clean.stalled_at if self._clean else None
        self._adversary = Adversary(fleet, self._scenario, self._cell, assignment.patience, hopeless)
        self._problems: list[Problem] = []
        self._status: Status = "passed"
        self._note = ""

    def result(self, began: float) -> CellResult:
        adversary = self._adversary
        adversary.hold_jobs()
        self._enter_starting_state()
        before = judge.read_state(self._session, self._fleet)
        ending = self._run(before)
        adversary.last_word()
        self._fleet.stop_traffic()
        self._fleet.release_jobs()
        self._fleet.settle()
        self._judge(before, ending)
        if self._cell.step and not adversary.has_killed and self._status == "passed":
            self._status, self._note = "unreached", "The run does not come to this point."
        return CellResult(
            self._cell, "failed" if self._problems else self._status, tuple(self._problems), self._note,
            tuple(adversary.transcript), frozenset(adversary.reached), adversary.stalled_at,
            self._fleet.record.tally().enqueued, time.monotonic() - began,
        )  # fmt: skip

    def _enter_starting_state(self) -> None:
        shape = self._fleet.shape
        values: dict[Setting, Value] = {}
        if self._cell.start == "disabled":
            values = {Setting("enabled", name): False for name in shape.functions}
        elif self._cell.start == "paused":
            values = {Setting("paused", name): True for name in shape.queues}
        if values:
            with self._session.conn.transaction():
                self._session.target.write(values, "on-call", "before the run")
            self._fleet.leave_work_waiting()
        if SampleData.FINITE_BACKLOG in shape.sample_data:
            self._fleet.stop_traffic()  # A runbook that waits for the last job expects its producers to have stopped.

    def _run(self, before: judge.State) -> Ending:
        ending = self._execute("run")
        if isinstance(ending, Refusal):
            self._status, self._note = "refused", f"{ending.message}\n{ending.remedy}".strip()
            return ending
        ending = self._see_through(ending)
        if isinstance(ending, Outcome) and ending.failure and ending.status != "aborting":
            self._note_stop(ending.failure, before)
            ending = self._execute("abort") if ending.status == "stopped" else ending
        if isinstance(ending, Refusal):
            self._problems.append(Problem("unfinished", f"The run could not be taken up again. {ending.message}"))
        elif ending and ending.failure and ending.status == "aborting":
            message = f"The run could not be aborted, at step {ending.failure.step_id}. {ending.failure.message}"
            self._problems.append(Problem("unfinished", message))
        return ending

    def _see_through(self, ending: Ending) -> Ending:
        adversary, tries = self._adversary, _MORE_TRIES
        while True:
            stop = ending.failure if isinstance(ending, Outcome) and ending.status == "stopped" else None
            if ending is None:
                assert self._cell.then
                adversary.follow_up()
                ending = self._execute(self._cell.then)
            elif tries and stop and stop.message.startswith("Timed out"):
                # A timeout that the runbook sets for production may be too short for a busy machine.
                adversary.give_what_is_awaited()
                ending, tries = self._execute("resume"), tries - 1
            else:
                return ending

    def _note_stop(self, failure: Failure, before: judge.State) -> None:
        self._status, self._note = "stopped", f"The run stopped at step {failure.step_id}. {failure.message}"
        traits = list(self._scenario.traits.values())
        ids = list(self._scenario.traits)
        here, *later = traits[ids.index(failure.step_id) :] if failure.step_id else [StepTraits(None)]
        hint = "\n".join(failure.details[:5])
        fences = judge.fences(before) if here.role is Role.CONFIRM else {}
        still = list(judge.changed_state(self._session, fences, f"at step {failure.step_id} is still"))
        if still and not any(step.lifts for step in later):
            # A missing restore shows here first, and the abort that follows would hide it.
            self._problems += still
        elif still:
            hint = "A supervisor starts no worker behind the fence. Restore first, then confirm."
        elif here.role is Role.CONFIRM and not any(step.ships for step in traits):
            hint = "Only a deploy step switches the sample workers' version, and this runbook has none."
        elif here.role is not Role.CONFIRM and self._adversary.stalled_at:
            hint = f"{hint}\nGive it the data that it waits for with --setup, or more time with --patience.".strip()
        elif "does not exist" in failure.message:
            hint = "The throwaway database has only the queue. Create what the step needs with --setup FILE."
        if self._cell.start == "enabled" or (self._clean and self._clean.status == "passed"):
            self._problems.append(Problem("unfinished", self._note, hint))

    def _execute(self, verb: Verb) -> Ending:
        fleet = self._fleet
        self._adversary.transcript.append(f"$ drydock {verb}")
        executor = fleet.fork_server.start(fleet.site.group, execute, verb, self._scenario, fleet.dsn)
        try:
            while not isinstance(message := executor.channel.recv(), Outcome | Refusal):
                executor.channel.send(self._adversary.answer(message))
        except (EOFError, ConnectionError):
            if executor.poll(LIMIT) != -signal.SIGKILL or verb != "run" or not self._adversary.has_killed:
                raise fleet.fork_server.failure(fleet.site.group, "The executor crashed.") from None
            # A renewal that is still on its way would look like an executor that lives.
            fleet.wait_until(lambda: fleet.conn.execute(_EXECUTORS).fetchone() is None, "the executor to be gone")
            return None
        ending: Outcome | Refusal = message
        if error := ending if isinstance(ending, Refusal) else ending.failure:
            self._adversary.transcript.append(f"error: {error.message}")
        return ending

    def _judge(self, before: judge.State, ending: Ending) -> None:
        scenario, session = self._scenario, self._session
        found = [] if scenario.versions_overlap else list(judge.old_code(self._fleet))
        if isinstance(ending, Outcome) and ending.status == "succeeded":
            found += judge.changed_state(session, {} if scenario.leaves_changes else judge.fences(before))
        else:
            found += judge.changed_state(session, self._owed(before, ending), "after the abort is")
        found += judge.lost_jobs(self._fleet, may_cancel=scenario.leaves_changes)
        repeatable = {step_id: traits.repeatable for step_id, traits in scenario.traits.items()}
        found += judge.repeated_commands(self._adversary.commands, repeatable)
        self._problems = [*found, *self._problems]
        # It would only repeat that the run is still open.
        if not any(problem.rule == "unfinished" for problem in self._problems):
            self._problems += judge.inconsistencies(session)

    def _owed(self, before: judge.State, ending: Ending) -> judge.State:
        """An abort owes everything, but for versions that an undo has knowingly kept out or in."""
        recorded = self._session.history.settings(ending.run_id) if isinstance(ending, Outcome) else []
        released = {each.setting for each in recorded if each.released and each.version}
        return {setting: value for setting, value in before.items() if setting not in released}
