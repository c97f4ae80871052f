"""One open run at a time for each function or queue."""

from collections.abc import Sequence

from drydock.db.connect import Connection
from drydock.db.errors import SubjectHeldError
from drydock.engine.journal.reading import History, Run


def require_free(conn: Connection, target: str, subjects: Sequence[str], but_for: int | None = None) -> None:
    held = conn.execute(
        """
        select subject, run_id from drydock_ops.held_subjects
        where target = %s and subject = any(%s) and run_id is distinct from %s order by subject limit 1
        """,
        [target, list(subjects), but_for],
    ).fetchone()
    if held:
        raise held_error(History(conn).run(held[1]), held[0])


def hold(conn: Connection, run_id: int, target: str, subjects: Sequence[str]) -> None:
    """In name order, so that two runs which race for the same subjects cannot deadlock."""
    # The update changes nothing. It locks the holder's row, so that it cannot vanish before it is looked at.
    conn.execute(
        """
        insert into drydock_ops.held_subjects as held (target, subject, run_id)
        select %s, subject, %s from unnest(%s::text[]) as subject order by subject
        on conflict (target, subject) do update set run_id = held.run_id
        """,
        [target, run_id, list(set(subjects))],
    )
    require_free(conn, target, subjects, but_for=run_id)


def held_error(run: Run, subject: str) -> SubjectHeldError:
    who = f"run {run.id} ({run.runbook}), started by {run.started_by} at {run.started_at:%Y-%m-%d %H:%M:%S %Z}"
    message = f"{subject[:1].upper()}{subject[1:]} is held by {who}."
    if run.executor:
        return SubjectHeldError(
            f"{message} {run.executor} is executing it now.",
            f"Wait for it, and follow it with: drydock report {run.id}\nIf it has just died: drydock resume {run.id}",
        )
    return SubjectHeldError(f"{message} Nobody is executing it.", run.next_commands)
