"""Leaves a run that cannot go on in a known state, and says what that state is."""

from contextlib import suppress
from dataclasses import replace

import psycopg

from drydock.db.errors import DriverError, DrydockError, is_connection_loss, translate
from drydock.durations import format_duration
from drydock.engine.actions.commands import DOUBT_CHOICES
from drydock.engine.execution.live_versions import describe_other_versions
from drydock.engine.execution.lost_runs import RunLostError, require_nothing_lost
from drydock.engine.execution.outcome import Failure, Outcome
from drydock.engine.journal.lease import LeaseLostError
from drydock.engine.journal.settings import ConflictError, read_existing
from drydock.engine.journal.writing import LOCK_TIMEOUT, Journal
from drydock.engine.steps.context import StepFailure
from drydock.engine.steps.events import Notice
from drydock.engine.steps.operator import Operator
from drydock.polling import looks

_RECONNECT_PAUSE = 0.25


def from_database(error: psycopg.Error) -> DrydockError:
    """A statement that PostgreSQL refused has failed its step. With the connection lost, nobody knows."""
    translated = translate(error)
    if isinstance(error, psycopg.errors.LockNotAvailable):
        return StepFailure(
            f"Another transaction kept a lock for {LOCK_TIMEOUT}s; the step was rolled back.",
            remedy="Find the holder with: select * from pg_stat_activity where xact_start < now() - interval '15s'",
        )
    return translated if is_connection_loss(error) else StepFailure(translated.message, remedy=translated.remedy)


def explain(error: BaseException, step_id: str | None, guidance: str) -> Failure:
    if isinstance(error, psycopg.Error):
        error = from_database(error)
    if isinstance(error, KeyboardInterrupt):
        return Failure(step_id, "Interrupted.")
    if isinstance(error, ConflictError):
        return Failure(step_id, error.message, choices=error.choices)
    if isinstance(error, StepFailure):
        return Failure(step_id, error.message, error.details, error.remedy, guidance, error.choices)
    if isinstance(error, DrydockError):
        return Failure(step_id, error.message, (), error.remedy)
    return Failure(step_id, f"The action raised {error!r}.")


def await_database(journal: Journal, operator: Operator, patience: float) -> None:
    """Only this executor knows what a failover may lose, so it gives a new primary a little time to appear."""
    interrupted = journal.session.interrupted
    with suppress(KeyboardInterrupt):
        for number, is_last in enumerate(looks(patience, _RECONNECT_PAUSE)):
            if _reaches_a_primary(journal) or is_last or (interrupted and interrupted.is_set()):
                return
            if not number:
                operator.notify(Notice(f"The database cannot be reached. Waiting up to {format_duration(patience)}."))


def _reaches_a_primary(journal: Journal) -> bool:
    try:
        journal.session.reconnect()
        return not journal.session.conn.execute("select pg_is_in_recovery()").fetchall()[0][0]
    except (DriverError, psycopg.Error):
        return False


def stop_run(journal: Journal, name: str, failure: Failure, *, aborting: bool) -> Outcome:
    """Journal the failure and let go of the run, if the database can still be reached."""
    outcome = Outcome(journal.run_id, name, "aborting" if aborting else "stopped", failure=failure)
    try:
        journal.session.reconnect()
        require_nothing_lost(journal)
        run = journal.session.history.run(journal.run_id)
        if run.status in ("succeeded", "aborted") and journal.closed_it:
            return Outcome(run.id, name, run.status, describe_closing_state(journal, run.status))
        steps = journal.session.history.steps(journal.run_id)
        record = next((step for step in steps if step.id == failure.step_id), None)
        with journal.transaction():
            # A step whose commit went through just before the interruption is done, and must not be done again.
            if record and not aborting and not record.is_finished:
                journal.end_step(record.id, "failed", failure.message, details=failure.details)
            journal.stop(failure.message)
        is_under_way = record and (aborting or not record.is_finished)
        attempt = record.memo.get("undo" if aborting else "command") if record and is_under_way else None
        if attempt and attempt["exit"] is None and not failure.choices:
            failure = replace(failure, message=f"{failure.message} Its command is in doubt.", choices=DOUBT_CHOICES)
        return replace(outcome, state=describe_state(journal), failure=failure)
    except (LeaseLostError, RunLostError):
        raise
    except (DrydockError, psycopg.Error, KeyboardInterrupt):
        unknown = (
            "Unknown, because the database could not be asked. Any fence that the run put up is still up, unless a "
            f"failover loses it. After one, compare what was done above with: drydock report {journal.run_id}"
        )
        return replace(outcome, state=(unknown,))


def describe_closing_state(journal: Journal, status: str) -> tuple[str, ...]:
    return (*describe_state(journal), *(describe_other_versions(journal) if status == "aborted" else ()))


def describe_state(journal: Journal) -> tuple[str, ...]:
    recorded = journal.session.history.settings(journal.run_id)
    if not recorded:
        return ()
    found = read_existing(journal.session.target, (each.setting for each in recorded))
    lines = []
    for each in recorded:
        setting = each.setting
        if not (now := found.get(setting)):
            lines.append(f"{setting.subject} no longer exists")
            continue
        if now.value == each.original:
            how = "as it was found"
        elif now.revision == each.revision and not each.released:
            how = f"set by this run; it was found {setting.spell(each.original)}"
        else:
            how = f"set {now.attribution()}; it was found {setting.spell(each.original)}"
        lines.append(f"{setting} is {setting.spell(now.value)} ({how})")
    return tuple(dict.fromkeys(lines))
