"""The commands of someone on call: how soon they answer on large tables, and what they cost a busy worker."""

import time

from tests.benchmarks.report import Table
from tests.benchmarks.volume import _MILLION, _RATE_SINCE, _add_finished
from tests.support.processes import DRYDOCK

_ALONE = "no command"
_NEWEST = "select max(id) from drydock.live_job"
_COMMANDS = (
    "status",
    "status --format prometheus",
    "top",
    "queue list",
    "jobs show ID",
    "jobs errors",
    "jobs list",
    "jobs list --since 1h --error KeyError",
)
_FAIL = r"""
    select count(drydock.fail(id, token, format(
        (array['KeyError: ''email''', 'TimeoutError: no answer in %%s ms', 'HTTPError: 503 for /%%s'])[id %% 3 + 1], id)
        || E'\nTraceback (most recent call last):\n  File "tasks.py", line 12, in send\n    post(job.payload)', false))
    from drydock.claim(%s, %s), json_to_recordset(jobs::json) as job (id bigint)"""


def _add_dead(database, jobs):
    worker = database.value("select gen_random_uuid()")
    database.value("select drydock.register_worker(%s, 'bench', 'bench', 'v1', '{default}', '{job}', '1 hour')", worker)
    database.fill(jobs)
    for start in range(0, jobs, 1000):
        database.value(_FAIL, worker, min(1000, jobs - start))
    database.value("select drydock.stop_worker(%s)", worker)


def _words(database, command):
    return [*DRYDOCK, *command.replace("ID", str(database.value(_NEWEST))).split()]


def _time_to_answer(database, command):
    words, began = _words(database, command), time.perf_counter()
    program = database.start(words)
    program.wait()
    program.finish()
    return {"seconds": time.perf_counter() - began}


def _rate_beside(database, command, waiting, seconds):
    """`top` stays open on what it takes for a terminal. Any other command runs once."""
    database.fill(max(waiting - database.value("select count(*) from drydock.live_job"), 0))
    database.settle()
    words, worker = _words(database, command), database.start_worker()
    worker.reported("first_call")
    start = database.value("select clock_timestamp()")
    program = None if command == _ALONE else database.start(["env", "FORCE_COLOR=1", "TERM=xterm", *words])
    time.sleep(seconds)
    end = database.value("select clock_timestamp()")
    worker.terminate()
    worker.finish()
    if program:
        program.end() if command == "top" else program.finish()
    return {"rate": database.conn.execute(_RATE_SINCE, {"start": start, "end": end}).fetchone()[0]}


def on_call(rig):
    million, seconds = rig.sized(_MILLION), 10 * rig.scale
    with rig.database() as database:
        database.fill(million)
        _add_dead(database, million // 50)
        # Last, so that the minute which the commands measure is full.
        _add_finished(database, million)
        database.settle()
        times = rig.interleave(_COMMANDS, lambda command: _time_to_answer(database, command))
        rates = rig.interleave((_ALONE, *_COMMANDS), lambda command: _rate_beside(database, command, million, seconds))
    rows, goals = [], {}
    for command in _COMMANDS:
        took, share = times[command]["seconds"], rates[command]["rate"] / rates[_ALONE]["rate"]
        rows.append((f"`drydock {command}`", f"{took:.2f} s", f"{share:.0%}"))
        goals[f"{command}: in 1 s, and a worker keeps 90% of its rate"] = took <= 1 and share >= 0.9
    headings = ("With 1M jobs ready, 1M completed and 20,000 dead", "From start to exit")
    return Table((*headings, "A worker's rate in the 10 s after it starts"), rows, goals)
