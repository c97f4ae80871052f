"""Plays a scenario through the engine or through psql, and reads what is left."""

import functools
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from drydock import engine
from drydock.db.connect import connect
from drydock.db.errors import DrydockError
from drydock.engine.planning.loader import load_runbook
from drydock.engine.steps.events import StepStarted
from drydock.migrate.ledger.entries import Ledger
from tests.parity.scenario import REFUSED, SUCCEEDED, stopped, undone
from tests.render.conftest import Psql

_STEP = re.compile(r"== Step \d+ of \d+: ([\w.-]+)")
_STATEMENT = re.compile(r"^ *(?:select|update|with) .*?;$", re.MULTILINE | re.DOTALL)
_loaded = functools.cache(load_runbook)

_FACTS = {
    "native": {
        "disabled": "select function_name from drydock.worker_functions where not enabled",
        "paused": "select queue from drydock.queues where paused",
        "retired": "select version from drydock.function_versions where retired",
        "shares": "select version || ' ' || share from drydock.function_versions where share >= 0 and not retired",
        "deprecated": "select version from drydock.workers where deprecated_at is not null and stopped_at is null",
        "closed": "select queue from drydock.shards where closed_at is not null",
        # How much traffic a trial needs is a matter of chance.
        "jobs": """select concat_ws(' ', count(*), status, 'in', queue) from drydock.jobs
            where kind <> 'traffic' group by queue, status""",
    },
    "pgflow": {
        "disabled": "select function_name from pgflow.worker_functions where not enabled",
        "deprecated": "select function_name from pgflow.workers where deprecated_at is not null",
        "jobs": "select count(*) || ' ' || status from pgflow.step_tasks group by status",
    },
}


def state_of(conn, target):
    """Each fact as a sorted list with commas."""
    facts = {name: [row[0] for row in conn.execute(query)] for name, query in _FACTS[target].items()}
    facts["applied"] = [entry.file for entry in Ledger(conn, "app").entries().values()]
    facts["ran"] = Path("ran").read_text().split()
    return {name: ", ".join(sorted(values)) for name, values in facts.items()}


class Play(ExitStack):
    """Works in the current folder. Afterwards, `verdict`, `before` and `after` say what happened."""

    def __init__(self, scenario, dsn):
        super().__init__()
        self.scenario, self.dsn, self.said = scenario, dsn, ""

    def through(self, side):
        with connect(self.dsn, purpose="test") as self.conn:
            Path("ran").write_text("")
            with self:
                self.make(self.scenario.given)
                self.before = state_of(self.conn, self.scenario.target)
                self.verdict = side(self)
            self.after = state_of(self.conn, self.scenario.target)
        return self

    def make(self, moves):
        for move in moves:
            move(self) if callable(move) else self.conn.execute(move)

    def reach(self, step_id):
        self.make(self.scenario.at.get(step_id, ()))

    def repeat(self, query):
        done = threading.Event()

        def loop():
            with connect(self.dsn, purpose="test") as conn:
                while not done.wait(0.03):
                    conn.execute(query)

        self.callback(self.enter_context(ThreadPoolExecutor(1)).submit(loop).result)
        self.callback(done.set)


def by_engine(play):
    class Moving(engine.Operator):
        def notify(self, event):
            if isinstance(event, StepStarted):
                play.reach(_without_turn(event.step_id))

    scenario = play.scenario
    try:
        outcome = engine.run(
            _loaded(scenario.runbook), scenario.params, operator=Moving(yes=True), dsn=play.dsn, target=scenario.target
        )
    except DrydockError as error:
        play.said = str(error)
        return REFUSED
    play.said = str(outcome.failure)
    if outcome.ok:
        return SUCCEEDED
    return {"stopped": stopped, "aborted": undone}[outcome.status](_without_turn(outcome.failure.step_id))


def by_script(play, program, as_variables):
    scenario = play.scenario
    # A list that for_each goes through cannot be a variable.
    given = {name: value for name, value in scenario.params.items() if not as_variables or name == "shares"}
    variables = {name: value for name, value in scenario.params.items() if name not in given}
    try:
        command = Psql(program, play.dsn, Path()).command(scenario.runbook, given, scenario.target, **variables)
    except DrydockError as error:
        play.said = str(error)
        return REFUSED
    code, step = _step_through(play, command)
    if code != 3:
        return SUCCEEDED if code == 0 else f"psql exited {code}"
    if not step:
        return REFUSED
    if scenario.verdict != undone(step):
        return stopped(step)
    play.make(_STATEMENT.findall(play.said))
    return undone(step)


def _step_through(play, command):
    """A prompt after each step's heading holds psql there. Leaves the last step's output in `play.said`."""
    script, step = Path(command[-1]), None
    lines = script.read_text().split("\n")
    script.write_text("\n".join(f"{line}\n\\prompt held_by_test" if _STEP.search(line) else line for line in lines))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as psql, ExitStack() as cleanup:
        cleanup.callback(psql.kill)
        for line in psql.stdout:
            play.said += line
            if heading := _STEP.match(line):
                step, play.said = heading[1], line
                play.reach(step)
                print(file=psql.stdin, flush=True)
        return psql.wait(), step


def _without_turn(step_id):
    return step_id.partition("[")[0]
