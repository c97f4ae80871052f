"""Invariants of the journal and of PostgreSQL itself, whatever the queue."""

from collections.abc import Iterator

from drydock.checks.invariants.model import Invariant, Violation, rows_of
from drydock.checks.invariants.sequences import sequences_left_behind
from drydock.durations import format_duration
from drydock.engine.journal.reading import Run
from drydock.engine.journal.session import Session
from drydock.engine.journal.settings import read_existing
from drydock.migrate.drift import find_drift
from drydock.targets.model import TO_BE_RESTORED, Function, Queue
from drydock.wording import listing, sentence


def _unattended_runs(session: Session) -> list[Run]:
    return [run for run in session.history.runs(only_open=True) if not run.executor]


def _abandoned_runs(session: Session) -> Iterator[Violation]:
    for run in _unattended_runs(session):
        age = format_duration(session.now() - run.started_at)
        row = f"started by {run.started_by} {age} ago; {run.status} at step {run.step}; holds {listing(run.subjects)}"
        yield Violation(f"Run {run.id} ({run.runbook}) is open, and nobody is executing it.", run.next_commands, (row,))


def _left_fences(session: Session) -> Iterator[Violation]:
    for run in (run for run in _unattended_runs(session) if run.target == session.target.name):
        for recorded in (each for each in session.history.settings(run.id) if each.is_changed):
            setting = recorded.setting
            found = read_existing(session.target, [setting]).get(setting)
            # With another revision, someone has since chosen this value on purpose.
            if found and setting.blocks_claims(found.value) and found.revision == recorded.revision:
                message = sentence(f"{setting} was left {setting.spell(found.value)} by run {run.id}, so its jobs wait")
                yield Violation(message, run.next_commands, (f"set {found.attribution()}",))


def _fences_by_hand(session: Session) -> Iterator[Violation]:
    functions, queues = session.target.functions(), session.target.queues()
    held: list[Function | Queue] = [*(each for each in functions if not each.enabled), *(q for q in queues if q.paused)]
    for each in (each for each in held if (each.reason or "").endswith(TO_BE_RESTORED)):
        yield Violation(
            f"{each.changed_by} stopped the claims of {each.name} with a page or a script, and has not restored them.",
            "If that is no longer under way, put back the value that it recorded.",
        )


def _drift(session: Session) -> Iterator[Violation]:
    for drift in find_drift(session.conn, session.target.schemas):
        yield Violation(sentence(str(drift)), drift.remedy)


_INVALID_INDEXES = """
    select indexrelid::regclass::text, indrelid::regclass::text, relkind = 'I'
    from pg_catalog.pg_index join pg_catalog.pg_class on pg_class.oid = indexrelid
    where not indisvalid and not exists (
        -- A concurrent build is invalid until it ends. Its progress is hidden from other roles, but its lock is not.
        select from pg_catalog.pg_locks join pg_catalog.pg_stat_progress_create_index using (pid)
        where relation = indrelid and mode = 'ShareUpdateExclusiveLock' and granted and datname = current_database())
    order by 1
"""


def _invalid_indexes(session: Session) -> Iterator[Violation]:
    for index, table, partitioned in session.conn.execute(_INVALID_INDEXES).fetchall():
        remedy = (
            f"Build it on each partition, then: alter index {index} attach partition ..."
            if partitioned
            else f"Without blocking writes: drop index concurrently {index};  Then build it again if it is needed."
        )
        yield Violation(f"The index {index} on {table} is invalid: writes pay for it, and no query uses it.", remedy)


_VACUUM_HOLDERS = """
    select format('process %s (%s, %s) has been %s for %s; its snapshot is %s transactions old',
        pid, usename, coalesce(nullif(application_name, ''), 'no application name'), coalesce(state, 'open'),
        coalesce(date_trunc('second', now() - xact_start)::text, 'a time that this role cannot see'), held)
    from pg_catalog.pg_stat_activity, lateral (select greatest(age(backend_xmin), age(backend_xid)) as held) as oldest
    where pid <> pg_backend_pid() and held is not null and (datname = current_database() or datname is null)
        and backend_type is distinct from 'autovacuum worker'
        and (held >= 100000 or xact_start < now() - interval '1 minute'
            or state like 'idle in%' and state_change < now() - interval '1 second')
    union all
    select format('the prepared transaction %L has been open since %s', gid, date_trunc('second', prepared))
    from pg_catalog.pg_prepared_xacts where database = current_database() and prepared < now() - interval '1 second'
    union all
    select format('the replication slot %s is %s transactions behind', slot_name, held)
    from pg_catalog.pg_replication_slots, lateral (select greatest(age(xmin), age(catalog_xmin)) as held) as oldest
    where held >= 100000 or not active and held is not null
"""

COMMON = (
    Invariant("abandoned-run", "Every open run has an executor.", _abandoned_runs),
    Invariant("left-fence", "No fence or pause was left by an abandoned run.", _left_fences),
    Invariant("fence-by-hand", "No page or script has a fence or a pause up.", _fences_by_hand, severity="warning"),
    Invariant("schema-drift", "Drydock's schemas are as they were installed.", _drift),
    Invariant("sequences", "Drydock's sequences are ahead of the numbers in use.", sequences_left_behind),
    Invariant("invalid-index", "No index is invalid.", _invalid_indexes),
    Invariant(
        "vacuum",
        "Nothing holds back vacuum.",
        rows_of(
            _VACUUM_HOLDERS,
            "Vacuum cannot remove finished jobs' rows, so the queue's tables grow.",
            "End the transaction (select pg_terminate_backend(PID), or ROLLBACK PREPARED), or drop the slot.",
        ),
        severity="warning",
    ),
)
