"""Adopts an existing database: records files as applied without running them."""

from dataclasses import dataclass

from drydock.db.connect import Connection, connect
from drydock.db.errors import InvalidInputError
from drydock.db.schema import OPS
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.applying.session import MigrationSession
from drydock.migrate.install import install
from drydock.migrate.ledger.entries import Ledger
from drydock.migrate.ledger.history import read_histories
from drydock.migrate.ledger.plan import MigrationPlan
from drydock.migrate.ledger.schemas import current_schema
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.layouts import Role
from drydock.migrate.reading.versions import format_version, parse_version
from drydock.wording import listing


@dataclass(frozen=True)
class Adopted:
    files: list[str]
    source: str
    """On whose word."""


def baseline(
    migrator: Migrator,
    to: str | None = None,
    table: str | None = None,
    accept_edits: bool = False,
    dry_run: bool = False,
    accept_schema: bool = False,
) -> Adopted:
    """The files up to `to`; or the edited ones as they are now; or else those in another tool's history table."""
    if (to is not None) + (table is not None) + accept_edits + accept_schema > 1:
        raise InvalidInputError(
            "--to, --history-table, --accept-edits and --accept-schema do not go together.", "Give one of them."
        )
    if accept_schema:
        return _accept_schema(migrator, dry_run)

    def choose(conn: Connection) -> tuple[list[Migration], str]:
        plan = migrator.plan(conn)
        if accept_edits:
            return [plan.migrations[v] for v in plan.states if plan.states[v] == "edited"], "--accept-edits"
        if to is None:
            done, source = _from_history(conn, migrator, table)
        else:
            last = MigrationPlan(migrator.migrations, plan.ledger, every_file=True).version(to)
            done, source = [each for each in migrator.migrations if each.version <= last], f"--to {to}"
        return plan.to_adopt(done), source

    with connect(migrator.dsn, purpose="migrate") as conn:
        chosen, source = choose(conn)
    if chosen and not dry_run:
        migrator.prepare_ledger()
        with (
            MigrationSession(migrator.dsn, migrator.limits, migrator.observer) as session,
            session.exclusive_transaction(),
        ):
            chosen, source = choose(session.conn)
            ledger = migrator.ledger(session.conn)
            for migration in chosen:
                ledger.record(migration, "baselined")
    return Adopted([migration.file for migration in chosen], source)


def _accept_schema(migrator: Migrator, dry_run: bool) -> Adopted:
    if not dry_run:
        install(migrator.dsn, (OPS,), limits=migrator.limits)
        with connect(migrator.dsn, purpose="migrate") as conn:
            Ledger(conn, migrator.series).set_home(current_schema(conn))
    return Adopted([], "--accept-schema")


def _from_history(conn: Connection, migrator: Migrator, table: str | None) -> tuple[list[Migration], str]:
    by_hand = "say up to which file the database has come: --to VERSION"
    histories = read_histories(conn, migrator.migrations + migrator.contents.unversioned, table, migrator.schema)
    histories = [each for each in histories if each.tool]
    histories = [each for each in histories if each.applied or each.failed] or histories
    if not histories:
        raise InvalidInputError(
            f"No history of another migration tool was found{f' in {table}' if table else ''}.",
            f"Name its table with --history-table, or {by_hand}",
        )
    if len(histories) > 1:
        raise InvalidInputError(f"There are several histories: {listing(histories)}.", "Choose with --history-table.")
    history = histories[0]
    failed = [format_version(each.version) for each in history.failed if each.version]
    if failed:
        raise InvalidInputError(
            f"{history} says that version {listing(failed)} failed partway.",
            f"Finish or undo it by hand, then {by_hand}",
        )
    # A baseline file stands for the files below it, which may be gone.
    covered = max((each.version for each in history.applied if each.role is Role.BASELINE), default=())
    if unknown := [name for name in history.unknown if not (history.by_number and parse_version(name) <= covered)]:
        raise InvalidInputError(
            f"{history} has versions that the folder lacks: {listing(unknown)}.", f"Add their files, or {by_hand}"
        )
    return history.applied, str(history)
