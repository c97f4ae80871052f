"""Applies and reverts a folder's files, one at a time, planning again if another runner has been at work."""

import contextlib
import re
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psycopg

from drydock.db.connect import Connection, connect
from drydock.db.errors import DrydockError, InvalidInputError, is_connection_loss, translate
from drydock.db.schema import OPS, QUEUE
from drydock.db.settings import FOR_MIGRATIONS
from drydock.migrate.applying.atomic import forget_prepared, run_script
from drydock.migrate.applying.contract import OwnTarget, refuse_unmarked_removal, require_contract, unknown_names
from drydock.migrate.applying.session import Limits, MigrationSession, StatementError
from drydock.migrate.applying.stepwise import REFUSED_IN_A_TRANSACTION, Stepwise
from drydock.migrate.applying.tenants import flyway_values, narrowed_dsn
from drydock.migrate.applying.timeouts import inherited_timeout_advice
from drydock.migrate.errors import ContractError, MigrationError
from drydock.migrate.install import install
from drydock.migrate.ledger.entries import DEFAULT_SERIES, Ledger, Progress
from drydock.migrate.ledger.history import refuse_foreign_history
from drydock.migrate.ledger.plan import Allowed, FileStatus, MigrationPlan
from drydock.migrate.ledger.schemas import claim_history, current_schema, history_name, refuse_emptied_schema
from drydock.migrate.observer import Observer
from drydock.migrate.reading.folder import Migration, Source, open_folder
from drydock.migrate.reading.placeholders import Values
from drydock.migrate.reading.script import ParsedFile
from drydock.migrate.reading.versions import format_version
from drydock.wording import count, listing, suggest

PHASES = ("expand", "backfill", "contract")

# psql would have committed in between: a new enum value is used, or a table with deferred checks pending is altered.
_NEEDS_A_COMMIT = (*REFUSED_IN_A_TRANSACTION, "55P04", "55006")


@dataclass(frozen=True)
class Outcome:
    """One file that ran, or in a dry run, would."""

    version: str
    file: str
    phase: str
    stepwise: str | None
    """Why it is not one transaction."""
    seconds: float = 0.0
    refusal: str | None = None
    """In a dry run: why its contract would stop it now."""


@dataclass(frozen=True)
class _Job:
    migration: Migration
    source: Source
    goes_up: bool
    check: Callable[[MigrationPlan], None]
    """Raises if the ledger, as found under the lock, rules the job out."""

    def is_due(self, plan: MigrationPlan) -> bool:
        if not self.migration.version and "ahead" in plan.states.values():
            return False  # A runner with a newer folder has come in between.
        return plan.is_due(self.migration) if self.goes_up else self.migration.version in plan.entries

    def store(self, ledger: Ledger, progress: Progress | None) -> None:
        if progress and not self.migration.version:
            return  # A repeatable file starts again from its top.
        if progress and progress != Progress():
            ledger.advance(self.migration, "applying" if self.goes_up else "reverting", progress)
        elif self.goes_up == (progress is None):
            ledger.record(self.migration)
        else:
            ledger.forget(self.migration.version)
            if not self.goes_up:
                ledger.note_revert(self.migration)

    def outcome(self, stepwise: str | None, seconds: float = 0.0, refusal: str | None = None) -> Outcome:
        version = format_version(self.migration.version)
        return Outcome(version, self.source.file, self.source.script.phase, stepwise, round(seconds, 3), refusal)


@dataclass
class Migrator:
    """A folder and a database."""

    folder: Path
    dsn: str | None = None
    series: str = DEFAULT_SERIES
    limits: Limits = field(default_factory=Limits)
    observer: Observer = field(default_factory=Observer)
    in_doubt: str | None = None
    schema: str | None = None
    """Where tables go whose names have no schema. Each has a history of its own."""
    role: str | None = None
    values: Values = field(default_factory=Values.from_environment)
    """Of the placeholders."""
    target: OwnTarget = None
    history: str = field(default="", init=False)
    """The series under which the ledger has it, once that was looked up."""
    done: list[Outcome] = field(default_factory=list, init=False)
    """What has run so far, which is of use when a later file fails."""
    _checked: MigrationPlan | None = field(default=None, init=False)
    """The plan that was checked last."""

    def __post_init__(self) -> None:
        if self.series in (OPS.name, QUEUE.name) or not re.fullmatch(r"[\w.-]{1,63}", self.series):
            raise InvalidInputError(
                f"A series cannot be called {self.series!r}.",
                "Use letters, digits and _.- and not Drydock's own names.",
            )
        if self.in_doubt not in (None, "retry", "done"):
            raise InvalidInputError(f"--in-doubt cannot be {self.in_doubt}.", "Give retry or done.")
        self.contents = open_folder(self.folder, self.values)
        if self.schema is not None or self.role is not None:
            self.dsn = narrowed_dsn(self.dsn, self.schema, self.role)
        if self.contents.mentions("${flyway:"):
            self.contents = open_folder(self.folder, flyway_values(self.dsn) | self.values)
        self.migrations = self.contents.migrations

    def ledger(self, conn: Connection) -> Ledger:
        self.history = self.history or history_name(conn, self.series, self.schema, self.migrations)
        return Ledger(conn, self.history)

    def plan(self, conn: Connection) -> MigrationPlan:
        return MigrationPlan(self.migrations, self.ledger(conn), self.contents.unversioned)

    def prepare_ledger(self) -> None:
        """Before the first write."""
        install(self.dsn, (OPS,), limits=self.limits)
        with MigrationSession(self.dsn, self.limits, self.observer) as session, session.exclusive_transaction():
            self.history = claim_history(session.conn, self.series, self.schema, self.migrations)
            plan = self.plan(session.conn)
            plan.ledger.renumber(plan.renumbered)

    def typed_out(self, advice: str) -> str:
        """With the commands in it ready to paste."""
        given = {
            "--series": self.series != DEFAULT_SERIES and self.series,
            "--schema": self.schema,
            "--role": self.role,
        }
        options = [word for option, value in given.items() if value for word in (option, value)]
        return advice.replace(" DIR", " " + shlex.join([str(self.folder), *options]))

    def status(self) -> list[FileStatus]:
        with connect(self.dsn, purpose="migrate") as conn:
            plan = self.plan(conn)
            refuse_emptied_schema(plan)
            return plan.statuses()

    def foreign_history(self) -> str | None:
        """What `up` would say of another tool's history, if it would refuse because of one."""
        with connect(self.dsn, purpose="migrate") as conn:
            plan = self.plan(conn)
            try:
                self._refuse_foreign_history(plan)
            except InvalidInputError as refusal:
                return f"{refusal.message}\n{self.typed_out(refusal.remedy)}"
        return None

    def _refuse_foreign_history(self, plan: MigrationPlan) -> None:
        due = list(filter(plan.is_due, plan.migrations.values() if plan.entries else self.migrations))
        refuse_foreign_history(plan.ledger, self.migrations, due, self.schema)

    def pending(
        self, to: str | None = None, through: str = "contract", allowed: Allowed | None = None
    ) -> list[Migration]:
        """What `up` would apply. It stops before the first file of a later phase than `through`."""
        if through not in PHASES:
            raise InvalidInputError(f"There is no phase {through}.", suggest(through, PHASES, "phase"))
        if not self.migrations and not self.contents.unversioned:
            raise InvalidInputError(f"{self.folder} has no .sql files.", "Write one: drydock migrate new DIR NAME")
        with connect(self.dsn, purpose="migrate") as conn:
            plan, allowed = self.plan(conn), allowed or Allowed()
            refuse_emptied_schema(plan)
            if not allowed.repeats:
                self._refuse_foreign_history(plan)
            pending = plan.to_apply(allowed, to)
        too_late = [PHASES.index(each.up.script.phase) > PHASES.index(through) for each in pending]
        chosen = pending[: too_late.index(True)] if any(too_late) else pending
        for migration in chosen if through != "contract" else ():
            refuse_unmarked_removal(migration.up.script)
        return chosen + plan.to_follow(chosen)

    def require_session_for(self, migration: Migration) -> None:
        """Refuse now what `up` would refuse on reaching the file: a pooler, where it has to run step by step."""
        if why := migration.up.script.why_stepwise():
            with MigrationSession(self.dsn, self.limits, self.observer) as session:
                session.require_own_backend(f"{migration.file} has to run step by step, as {why}")

    def up(
        self, to: str | None = None, through: str = "contract", allowed: Allowed | None = None, dry_run: bool = False
    ) -> list[Outcome]:
        def check(migration: Migration, plan: MigrationPlan) -> None:
            due = plan.to_apply(allowed or Allowed(), to)
            if due and due[0] is not migration:
                raise MigrationError(
                    f"Another runner has reverted {due[0].file} meanwhile, or left it unfinished.",
                    "See: drydock migrate status DIR",
                )

        chosen = self.pending(to, through, allowed)
        return self._run_all([_Job(each, each.up, True, partial(check, each)) for each in chosen], dry_run)

    def apply(self, migrations: list[Migration]) -> list[Outcome]:
        """Exactly these, unless they are applied already, and whatever else is pending. For a throwaway database."""
        return self._run_all([_Job(each, each.up, True, lambda plan: None) for each in migrations], dry_run=False)

    def down(self, to: str | None = None, dry_run: bool = False) -> list[Outcome]:
        """The files are chosen once, so that two runners who both mean the last one do not revert two."""
        with connect(self.dsn, purpose="migrate") as conn:
            chosen = self.plan(conn).to_revert(to)

        def check(plan: MigrationPlan) -> None:
            if not all(each in chosen for each in plan.to_revert(to)):
                raise MigrationError("Another runner has applied a file meanwhile.", "See: drydock migrate status DIR")

        return self._run_all([_Job(each, each.down, False, check) for each in chosen if each.down], dry_run)

    def _run_all(self, jobs: list[_Job], dry_run: bool) -> list[Outcome]:
        foreseen = [self._foresee(job) for job in jobs]
        if dry_run:
            return foreseen
        self.done, self._checked = [], None
        if jobs:
            self.prepare_ledger()
            with self._following_the_path(), MigrationSession(self.dsn, self.limits, self.observer) as session:
                for job in jobs:
                    if outcome := self._run(session, job):
                        self.done.append(outcome)
                        self.observer.finished(outcome.file, outcome.seconds)
        return self.done

    @contextlib.contextmanager
    def _following_the_path(self) -> Iterator[None]:
        """A file may change where later connections start, as by ALTER DATABASE. The history goes with it."""
        try:
            yield
        finally:
            if self.done and self.history == self.series:
                with contextlib.suppress(DrydockError, psycopg.Error), connect(self.dsn, purpose="migrate") as conn:
                    self.ledger(conn).set_home(current_schema(conn))

    def _foresee(self, job: _Job) -> Outcome:
        script, refusal = job.source.script, None
        if not script.steps:
            self.observer.note(f"{script.file} has no statements")
        if script.contracts:
            with connect(self.dsn, purpose="migrate") as conn:
                if unknown := unknown_names(conn, script, self.target):
                    self.observer.note(
                        f"{script.file} names {listing(unknown)}, which no worker here has ever reported"
                    )
                try:
                    require_contract(conn, script, self.target)
                except ContractError as error:
                    refusal = error.message
        return job.outcome(script.why_stepwise(), refusal=refusal)

    def _run(self, session: MigrationSession, job: _Job) -> Outcome | None:
        """None if another runner got there first."""
        began, why = time.monotonic(), job.source.script.why_stepwise()
        self.observer.started(job.source.file)
        try:
            if why is None:
                ran, why = self._run_atomically(session, job)
            if why is not None:
                ran = self._run_stepwise(session, job, why)
        except psycopg.Error as error:
            session.close()
            raise self._with_state(translate(error), job, error, began) from error
        except MigrationError as error:
            session.close()  # Asking the ledger takes a connection, and there may be none to spare.
            raise self._with_state(error, job, error.__cause__, began) from error.__cause__
        return job.outcome(why, time.monotonic() - began) if ran else None

    def _run_atomically(self, session: MigrationSession, job: _Job) -> tuple[bool, str | None]:
        """Whether the file ran, or else why it has to go step by step."""
        script = job.source.script
        session.start_afresh()
        ledger = self.ledger(session.conn)

        def attempt() -> tuple[bool, str | None]:
            try:
                with session.exclusive_transaction(ledger.stamp_query()) as is_unchanged:
                    if not (plan := self._plan_if_due(job, ledger, is_unchanged)):
                        return False, None
                    if _progress(plan, job):
                        return False, "it stopped partway last time"
                    require_contract(session.conn, script, self.target)
                    run_script(session, script)
                    require_contract(session.conn, script, self.target)
                    job.store(ledger, None)
                    return True, None
            except BaseException:
                if not session.conn.closed:
                    forget_prepared(session, script)  # A prepared statement outlives even a rollback.
                raise

        try:
            return session.retrying(attempt)
        except StatementError as error:
            if error.sqlstate in _NEEDS_A_COMMIT and _commit_could_help(script, error):
                return False, f"line {error.statement.line} cannot share a transaction with the rest"
            raise

    def _run_stepwise(self, session: MigrationSession, job: _Job, why: str) -> bool:
        script = job.source.script
        session.start_afresh()
        session.require_own_backend(f"{script.file} has to run step by step, as {why}")
        session.lock_session()
        ledger = self.ledger(session.conn)
        if not (plan := self._plan_if_due(job, ledger)):
            return False
        require_contract(session.conn, script, self.target)

        def store(progress: Progress | None) -> None:
            if progress is None:
                require_contract(session.conn, script, self.target)
            job.store(ledger, progress)

        self.observer.note(f"{script.file} runs step by step, as {why}")
        Stepwise(session, script, _progress(plan, job) or Progress(), store).run(self.in_doubt)
        return True

    def _plan_if_due(self, job: _Job, ledger: Ledger, is_unchanged: bool = False) -> MigrationPlan | None:
        """Call under the lock. This runner's own files change nothing that the rest of its jobs depend on."""
        if job.migration.version and self._checked and is_unchanged:
            return self._checked if job.is_due(self._checked) else None
        plan, self._checked = self.plan(ledger.conn), None
        if not job.is_due(plan):
            return None
        job.check(plan)
        self._checked = plan
        return plan

    def _with_state(self, error: DrydockError, job: _Job, cause: BaseException | None, began: float) -> DrydockError:
        """Add what state the file is in, as the ledger has it."""
        state = f"Whether {job.source.file} took effect is unknown. Run this again: the ledger knows."
        took = time.monotonic() - began
        is_lost = isinstance(cause, psycopg.Error) and is_connection_loss(cause)
        with (
            contextlib.suppress(DrydockError, psycopg.Error),
            connect(self.dsn, purpose="migrate", pin=FOR_MIGRATIONS) as conn,
        ):
            if progress := _progress(self.plan(conn), job):
                steps = count(len(job.source.script.steps), "step")
                done = f"{progress.steps_done} of {steps}"
                if progress.doubt:
                    done += f", and perhaps some or all of line {progress.doubt.line}"
                state = f"{job.source.file} has done {done}. The next run goes on from there."
            elif not job.migration.version and job.source.script.why_stepwise():
                state = f"The steps of {job.source.file} before this one took effect. The next run starts from its top."
            elif not is_lost:
                state = f"Nothing in {job.source.file} took effect."
            if isinstance(cause, psycopg.Error):
                error.remedy = error.remedy or inherited_timeout_advice(conn, cause.sqlstate, took)
        error.remedy = f"{state}\n{error.remedy}".rstrip()
        return error


def _progress(plan: MigrationPlan, job: _Job) -> Progress | None:
    entry = plan.entries.get(job.migration.version)
    return entry.progress if entry else None


def _commit_could_help(script: ParsedFile, error: StatementError) -> bool:
    """Not if the file's own BEGIN is the cause: psql would fail too."""
    suspects = script.steps if error.sqlstate in REFUSED_IN_A_TRANSACTION else script.steps[:1]
    return not any(step.opening and error.statement in step.statements for step in suspects)
