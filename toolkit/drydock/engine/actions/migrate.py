"""Applying a folder of migrations in phases, and checking what the phases depend on."""

import shlex
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.db.schema import OPS, QUEUE
from drydock.engine.actions.base import Action, Checking, Role
from drydock.engine.actions.sql_actions import run_facts
from drydock.engine.actions.statements import SQL, Ask, DrydockCommand, Statements, Write
from drydock.engine.language.values import Names, as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.engine.steps.events import Notice
from drydock.migrate.applying.contract import UnknownHoldoutsError, holdouts, refuse_kept_version, unknown_names
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.applying.session import Limits
from drydock.migrate.applying.tenants import matching_schemas
from drydock.migrate.drift import find_drift
from drydock.migrate.errors import InDoubtError
from drydock.migrate.ledger.entries import DEFAULT_SERIES, Ledger
from drydock.migrate.ledger.plan import Allowed
from drydock.migrate.observer import Observer
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.versions import format_version, parse_version
from drydock.targets.model import Check, Verdict
from drydock.wording import count, listing

_DOUBT_CHOICES = {"--in-doubt done": "To go on after it", "--in-doubt retry": "To run it again"}
_FOLDER_OPTIONS = {"--series": "series", "--schema": "schemas", "--role": "as_role"}
_OPTIONS = _FOLDER_OPTIONS | {
    "--lock-timeout": "lock_timeout",
    "--deadline": "deadline",
    "--assume-session": "assume_session",
}


@dataclass(frozen=True, kw_only=True)
class _OnFolder(Action):
    holds = (("migration series", "series"),)
    dir: Annotated[str, "The folder of migrations."]
    series: Annotated[str, "The name of the folder's history, if one database has several folders."] = DEFAULT_SERIES
    schemas: Annotated[
        Names | None, "Work in each of these schemas, each with its own history. `*` matches any text."
    ] = None
    as_role: Annotated[str | None, "Work as this database role, which then owns the new objects."] = None

    def _migrators(self, ctx: Context) -> list[Migrator]:
        """One for each schema."""
        folder, dsn = Path(ctx.folder if isinstance(ctx, StepContext) else "", self.dir), ctx.session.dsn
        schemas = matching_schemas(dsn, self.schemas or ())
        return [Migrator(folder, dsn, self.series, schema=schema, role=self.as_role) for schema in schemas]

    def _last_version(self, ctx: Context) -> str | None:
        """The folder's newest file when the run first looked. A deploy may bring others, which nobody agreed to."""
        outputs = (step.output for step in ctx.done_steps(Role.MIGRATE))
        return next((str(output["newest"]) for output in outputs if output.get("dir") == self.dir), None)


@dataclass(frozen=True, kw_only=True)
class _Applying(_OnFolder):
    role = Role.MIGRATE
    relies_on_fence = True
    lock_timeout: Annotated[timedelta, "How long one attempt may wait for a lock."] = timedelta(milliseconds=100)
    deadline: Annotated[timedelta, "How long to go on trying for a lock."] = timedelta(minutes=5)
    assume_session: Annotated[bool, "Declares that the connection pooler is in session mode."] = False

    @property
    def phase(self) -> str:
        return "backfill"

    def describe_check(self) -> str:
        return "Each file's verify queries are true, its indexes are valid, and the ledger has it as applied."

    def describe_undo(self) -> str:
        return "No file is reverted; abort lists those that stay. After a contract, retired versions stay retired."

    def preflight(self, ctx: Context) -> list[str]:
        try:
            for migrator in self._migrators(ctx):
                migrator.limits = self._limits()
                for migration in migrator.pending(through=self.phase):
                    migrator.require_session_for(migration)
        except DrydockError as error:
            error.remedy = self._in_runbook_terms(error.remedy)
            raise
        return []

    def preview(self, ctx: Context) -> str:
        pending = [each for migrator in self._migrators(ctx) for each in migrator.pending(through=self.phase)]
        own = dict.fromkeys(each.file for each in pending if each.up.script.phase == self.phase)
        return f"pending: {listing(own)}" if own else f"no {self.phase} file is pending"

    def execute(self, ctx: StepContext) -> None:
        try:
            self._apply(ctx)
        except StepFailure:
            raise
        except DrydockError as error:
            ctx.journal.lease.raise_if_lost()
            first, *details = error.message.splitlines()
            raise StepFailure(
                first, [line.strip() for line in details], self._in_runbook_terms(error.remedy)
            ) from error

    def undo(self, ctx: StepContext) -> None:
        ledgers = [Ledger(ctx.conn, name).entries() for name in ctx.memo.get("histories", [self.series])]
        intended = ctx.memo.get("files", {})
        staying = list({v: each[v] for each in ledgers for v in map(parse_version, intended) if v in each}.values())
        if not staying:
            return
        with ctx.transaction():
            if contracts := [each.file for each in staying if intended[format_version(each.version)] == "contract"]:
                for setting, recorded in ctx.recorded().items():
                    if setting.field == "retired" and recorded.is_changed:
                        ctx.settings.release(setting, f"{listing(contracts)} has removed what the old code needs")
            files = listing(f"{each.file}{' (in part)' if each.progress else ''}" for each in staying)
            ctx.finish_undo(
                Undone(f"Still applied: {files}. See: drydock migrate status {shlex.quote(self.dir)}", complete=False)
            )

    def _apply(self, ctx: StepContext) -> None:
        migrators = self._migrators(ctx)
        known = migrators[0].migrations
        last = self._last_version(ctx) or ctx.memo.get("newest")
        pending = [each for migrator in migrators for each in migrator.pending(last, self.phase)]
        last = last or format_version(known[-1].version if known else (0,))
        intended = {format_version(each.version): each.up.script.phase for each in pending if each.version}
        histories = [each.history for each in migrators]
        ctx.remember(newest=last, files=ctx.memo.get("files", {}) | intended, histories=histories)
        ctx.emit(Notice(str(migrators[0].contents)))
        for migrator in migrators:
            migrator.limits, migrator.observer, migrator.target = self._limits(), _Relay(ctx), type(ctx.target)
            if migrator.schema:
                ctx.emit(Notice(f"Schema {migrator.schema}"))
            self._bring_up(ctx, migrator, last)
        ctx.underway()
        ctx.session.revive()
        in_use = [each for migrator in migrators for each in migrator.plan(ctx.conn).migrations.values()]
        files = [each.file for each in in_use if format_version(each.version) in ctx.memo["files"]]
        files = list(dict.fromkeys(files + [each.file for each in pending if not each.version]))
        summary = f"Applied {listing(files)}." if files else "No file was pending."
        ctx.finish(Result(summary, {"files": files, "dir": self.dir, "newest": last}))

    def _bring_up(self, ctx: StepContext, migrator: Migrator, last: str) -> None:
        try:
            migrator.up(last, self.phase)
        except InDoubtError as doubt:
            if not (answer := ctx.operator.settle_doubt(doubt.message)):
                raise StepFailure(doubt.message, choices=_DOUBT_CHOICES) from doubt
            ctx.session.revive()
            ctx.journal.note("settled", f"Said --in-doubt {answer}.", ctx.step_id)
            migrator.in_doubt = answer
            migrator.up(last, self.phase)

    def _in_runbook_terms(self, remedy: str) -> str:
        """The runner's advice names options that `drydock run` does not have."""
        folder = shlex.quote(self.dir)
        for option, instead in {
            " with --deadline": "",
            "add --assume-session": "set assume_session to true",
            "add --allow-": f"first run: drydock migrate up {folder} --through expand --allow-",
            "by itself with --to.": f"by itself: drydock migrate up {folder} --to VERSION",
            "add --ignore-history": f"first run: drydock migrate up {folder} --through expand --ignore-history",
            "add --schema ": "set schemas to ",
            "Add --placeholder": "Use `drydock migrate up` with --placeholder",
            " DIR": f" {folder}",
        }.items():
            remedy = remedy.replace(option, instead)
        return remedy

    def _limits(self) -> Limits:
        return Limits(self.lock_timeout.total_seconds(), self.deadline.total_seconds(), self.assume_session)


@dataclass(frozen=True, kw_only=True)
class Migrate(_Applying):
    """Applies a folder's pending migration files, as `drydock migrate up` does.

    Results: `files` lists the names of the files that were applied.
    """

    through: Annotated[Literal["expand", "backfill", "contract"], "The last phase to apply."] = "contract"
    # A contract would be refused until the steps before it have replaced the old workers.
    statements = Statements(
        language=DrydockCommand(
            "migrate up",
            _OPTIONS | {"--through": "through"},
            "dir",
            lambda known: "--dry-run" * (known.get("through") in ("expand", "backfill")),
        )
    )

    @property
    def phase(self) -> str:
        return self.through

    def describe(self) -> str:
        stop = {"expand": ", up to the first backfill or contract", "backfill": ", up to the first contract"}
        return f"Apply the pending files of {self.dir}{stop.get(self.through, ', contracts included')}"


@dataclass(frozen=True, kw_only=True)
class Backfill(_Applying):
    """Applies a folder's pending migration files, and stops before the first contract file.

    Backfills run in batches with pauses between them. After a crash, the step continues from the last batch that
    committed.

    Results: `files` lists the names of the files that were applied.
    """

    statements = Statements(
        language=DrydockCommand("migrate up --through backfill", _OPTIONS, "dir", lambda _: "--dry-run")
    )

    def describe(self) -> str:
        return f"Run the pending backfills of {self.dir}, in batches"


@dataclass(frozen=True, kw_only=True)
class AwaitContract(_OnFolder, Checking):
    """Waits until a folder's pending contract files can be applied.

    A contract file removes what only old code uses, and names the versions and job kinds that must be gone first. The
    step waits for those, and tells the workers of any version that this run has retired to exit.
    """

    keep: Annotated[str | None, "The version that stays. Preflight refuses a contract that names it."] = None
    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=10)
    statements = Statements(
        turn=(Write(SQL["deprecate_retired"]),),
        patience=("timeout",),
        language=DrydockCommand(
            "migrate up --dry-run", _FOLDER_OPTIONS | {"--keep": "keep"}, "dir", lambda _: "--through expand"
        ),
    )

    def describe(self) -> str:
        return f"Wait up to {as_text(self.timeout)} until nothing needs what the contracts of {self.dir} remove"

    def describe_check(self) -> str:
        return "No worker of a named version is present or could claim again, and no job of a named kind is unfinished."

    def patience(self) -> timedelta:
        return self.timeout

    def preflight(self, ctx: Context) -> list[str]:
        pending, warnings = self._pending(ctx), []
        contracts = [each for each in pending if each.up.script.contracts]
        for each in contracts:
            self._refuse_hopeless(ctx, each)
            if unknown := unknown_names(ctx.conn, each.up.script, type(ctx.target)):
                warnings.append(f"{each.file} names {listing(unknown)}, which no worker here has ever reported.")
        later = [e.file for e in pending if contracts and e.version > contracts[0].version and e not in contracts]
        if later:
            warnings.append(f"The new code will start without {listing(later)}, which must follow {contracts[0].file}.")
        return warnings

    def preview(self, ctx: Context) -> str:
        return self.check(ctx).summary

    def before_each_look(self, ctx: StepContext) -> None:
        with ctx.transaction():
            ctx.target.rows(SQL["deprecate_retired"], run_facts(ctx)._asdict())

    def check(self, ctx: Context) -> Check:
        contracts = [each for each in self._pending(ctx) if each.up.script.contracts]
        if not contracts:
            return Check(Verdict.NOT_APPLICABLE, "No contract file is pending.")
        files = listing(each.file for each in contracts)
        try:
            found = [line for each in contracts for line in holdouts(ctx.conn, each.up.script, type(ctx.target))]
        except UnknownHoldoutsError as error:
            return Check(Verdict.UNKNOWN, error.message, (error.remedy,), final=True)
        if lines := tuple(dict.fromkeys(found)):
            return Check(Verdict.FAIL, f"Workers or jobs still need what {files} removes.", lines[:20], len(lines))
        return Check(Verdict.PASS, f"Nothing needs what {files} removes.")

    def _pending(self, ctx: Context) -> list[Migration]:
        plans = [migrator.plan(ctx.conn) for migrator in self._migrators(ctx)]
        pending = {each.version: each for plan in plans for each in plan.to_apply(Allowed(), self._last_version(ctx))}
        return list(pending.values())

    def _refuse_hopeless(self, ctx: Context, migration: Migration) -> None:
        script = migration.up.script
        refuse_kept_version(script, self.keep)
        try:
            holdouts(ctx.conn, script, type(ctx.target))
        except UnknownHoldoutsError as error:
            raise InvalidInputError(error.message, f"Nothing was changed. {error.remedy}") from None


@dataclass(frozen=True, kw_only=True)
class CheckSchemas(Checking):
    """Stops the run unless Drydock's own schemas work with this release and match a fresh install."""

    statements = Statements(checks=(Ask(SQL["have_no_drift"]),))

    def describe(self) -> str:
        return "Check Drydock's own schemas for drift"

    def describe_check(self) -> str:
        return "Every object is as it was installed, and this release still works on the schemas."

    def subjects(self) -> list[str]:
        return ["schema upgrade"]

    def preview(self, ctx: Context) -> str:
        return self.check(ctx).summary

    def check(self, ctx: Context) -> Check:
        versions = {schema: found for schema in (OPS, QUEUE) if (found := schema.installed(ctx.conn))}
        for schema, found in versions.items():
            schema.check(found)
        if drift := find_drift(ctx.conn, list(versions)):
            details = tuple(f"{each}. {each.remedy}" for each in drift[:20])
            return Check(Verdict.FAIL, f"Drift in {count(len(drift), 'object')}.", details)
        at = listing(f"{schema.name} at version {found.version}" for schema, found in versions.items())
        return Check(Verdict.PASS, f"No drift: {at}.")


class _Relay(Observer):
    def __init__(self, ctx: StepContext) -> None:
        self._ctx = ctx
        self._reported_at = 0.0

    def started(self, file: str) -> None:
        self._ctx.journal.lease.raise_if_lost()

    def finished(self, file: str, seconds: float) -> None:
        self._ctx.underway()

    def note(self, message: str) -> None:
        self._ctx.emit(Notice(message))

    def waiting(self, message: str) -> None:
        self._ctx.emit(Notice(message))

    def progress(self, label: str, done: int, total: int) -> None:
        self._ctx.journal.lease.raise_if_lost()
        if done:
            self._ctx.underway()
        if time.monotonic() - self._reported_at >= self._ctx.options.poll_interval:
            self._reported_at = time.monotonic()
            self._ctx.progress(Check(Verdict.UNKNOWN, f"{label}: {done:,} of about {total:,} rows.", (), total - done))
