"""Notices that a failover or a restore has lost some of a run's journal, and says what had been done."""

from collections.abc import Iterator
from contextlib import suppress

import psycopg

from drydock.db.errors import DrydockError
from drydock.engine.journal.settings import read_existing
from drydock.engine.journal.writing import Journal
from drydock.engine.journal.written import Written
from drydock.targets.model import Setting

# An id may have been given to another run since, so a run is known by the moment at which it started as well.
_FOUND = """
    select started_at = %(started_at)s, writes >= %(writes)s
        and exists (select from drydock_ops.events where run_id = runs.id and at = %(last_event_at)s)
    from drydock_ops.runs where id = %(id)s
"""


class RunLostError(DrydockError):
    """The database has gone back to a moment before this executor's last commit."""


def require_nothing_lost(journal: Journal) -> None:
    """Outside a transaction. A standby may only be behind, so it gives no answer."""
    written, conn, run_id = journal.written, journal.session.conn, journal.run_id
    if not written or conn.execute("select pg_is_in_recovery()").fetchall()[0][0]:
        return
    known = {"started_at": written.started_at, "writes": written.writes, "last_event_at": written.last_event_at}
    row = conn.execute(_FOUND, known | {"id": run_id}).fetchone()
    is_same_run, is_whole = row or (False, False)
    if is_same_run and is_whole:
        return
    if is_same_run:
        lost = f"The latest part of run {run_id} was lost, and with it any fence that it put up or took down then."
        remedy = _salvage(journal, written)
    else:
        lost = f"Run {run_id} was lost, and so was any fence that it put up."
        remedy = "It cannot be resumed or aborted. See what its commands did, then run the runbook again."
        reuse = "now belongs to another run, which was not touched" if row else "may be given to another run"
        remedy += f"\nIts number {reuse}."
    lines = (
        f"{lost} The database has gone back in time, as after a failover or a restore, so this executor has stopped.",
        "What had been done (what commands did stays done; changes to the database may be gone):",
        *(f"  {line}" for line in list(_steps(journal, written)) or ["nothing"]),
        *_settings(journal, written),
    )
    raise RunLostError("\n".join(lines), f"{remedy}\nSee what is claiming now with: drydock status")


def _salvage(journal: Journal, written: Written) -> str:
    """Unless the journal hears of the commands that it has forgotten, a resume would run them again unasked."""
    forgotten = {step.id: step.commands for step in written.steps if step.commands}
    try:
        journal.reopen(forgotten)
    except (DrydockError, psycopg.Error):
        return f"Its journal may not know of those commands. See where it stands with: drydock report {journal.run_id}"
    run = journal.session.history.run(journal.run_id)
    return f"The run is open at an earlier step, and a command that it forgot is in doubt.\n{run.next_commands}"


def _steps(journal: Journal, written: Written) -> Iterator[str]:
    for step in written.steps:
        words = f"{step.id}: {step.status}. {step.description}"
        if step.status == "started" and step.commands:
            code = journal.exits.get(step.id)
            words += " (it may have taken effect)" if code is None else f" (it exited {code})"
        yield words


def _settings(journal: Journal, written: Written) -> Iterator[str]:
    left = {Setting(each.field, each.name, each.version): each.latest for each in written.settings}
    with suppress(DrydockError, psycopg.Error):
        for setting, now in read_existing(journal.session.target, left).items():
            if now.value != (then := left[setting]):
                yield f"The run had left {setting} {setting.spell(then)}. It is now {setting.spell(now.value)}."
            elif setting.blocks_claims(now.value):
                yield f"As the run had left it, {setting} is still {setting.spell(now.value)}."
