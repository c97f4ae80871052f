"""`drydock migrate`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer

from drydock.cli.many import covers_many, environment_of_many, names_in, refuse_without_many
from drydock.cli.migrations import across, checks
from drydock.cli.migrations.options import (
    Folder,
    Ledger,
)
from drydock.cli.options import Json, LeaveOut, Parallel, Waves
from drydock.cli.output import err, print_json, print_table, say, show, text
from drydock.cli.views.many import need_for_one
from drydock.cli.views.migrating import Deadline, LockTimeout, View, limits_from
from drydock.db.errors import DrydockError
from drydock.migrate.applying import baseline as baselines
from drydock.migrate.applying.contract import refuse_kept_version
from drydock.migrate.applying.runner import Migrator, Outcome
from drydock.migrate.ledger.plan import Allowed, FileStatus
from drydock.migrate.observer import Observer
from drydock.migrate.reading import lint as linter
from drydock.migrate.reading.folder import read_folder
from drydock.migrate.reading.new import create_migration
from drydock.migrate.reading.versions import parse_version
from drydock.wording import count

app = typer.Typer(no_args_is_help=True, help="Apply a folder of SQL migrations without stalling traffic.")

DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]

_STYLES = {"applied": "green", "baselined": "green", "ahead": "green", "pending": "yellow"}
_ADVICE = {
    "late": "A late file is older than one that is applied. Renumber it, or: drydock migrate up DIR --allow-late",
    "edited": "An edited file differs from what was applied. See how: drydock migrate up DIR --dry-run",
    "missing": "A missing file was applied but is not in the folder. Put it back, or use --allow-missing.",
    "applying": "A file is partly applied. If no runner is at work on it, finish it: drydock migrate up DIR",
    "reverting": "A file is partly reverted. If no runner is at work on it, finish that: drydock migrate down DIR",
}


@dataclass(frozen=True)
class Moving(Ledger):
    dry_run: DryRun = False
    lock_timeout: LockTimeout = "100ms"
    deadline: Deadline = "5m"
    in_doubt: Annotated[
        str | None, typer.Option(metavar="retry|done", help="Your word on a cut-off statement that left no trace.")
    ] = None
    assume_session: Annotated[
        bool, typer.Option("--assume-session", help="The pooler in between is in session mode.")
    ] = False

    def prepare(self, folder: Path, done: str) -> tuple[list[Migrator], View]:
        view = View(None if self.json else done)
        limits = limits_from(self.lock_timeout, self.deadline, self.assume_session)
        return _migrators(folder, self, limits=limits, observer=view, in_doubt=self.in_doubt), view


@app.command()
@covers_many
def up(
    folder: Folder,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="Stop after this version.")] = None,
    through: Annotated[
        str, typer.Option(metavar="PHASE", help="expand, backfill or contract: stop before a file of a later phase.")
    ] = "contract",
    allow_late: Annotated[bool, typer.Option("--allow-late", help="Apply files older than an applied one.")] = False,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Go on though applied files are gone.")
    ] = False,
    ignore_history: Annotated[
        bool, typer.Option("--ignore-history", help="Apply files though another tool's history lists them.")
    ] = False,
    keep: Annotated[str | None, typer.Option(metavar="LABEL", help="Refuse a contract that waits for it.")] = None,
    waves: Waves = None,
    parallel: Parallel = None,
    leave_out: LeaveOut = None,
    *,
    options: Moving,
) -> None:
    """Apply the pending files, oldest first."""
    allowed = Allowed(allow_late, allow_missing, ignore_history)

    def apply_in(dsn: str, observer: Observer, is_dry: bool) -> list[Outcome]:
        outcomes = []
        limits = limits_from(options.lock_timeout, options.deadline, options.assume_session)
        for migrator in _keeping(keep, replace(options, dsn=dsn).migrators(folder, limits=limits, observer=observer)):
            with _naming(migrator):
                outcomes += migrator.up(to, through, allowed, is_dry)
        return outcomes

    if environment := environment_of_many(options.dsn, options.env):
        if options.in_doubt:
            raise need_for_one(environment)
        sizes, left_out = "100%" if waves is None else waves, names_in(leave_out)
        raise across.up(environment, apply_in, sizes, parallel, left_out, dry_run=options.dry_run, as_json=options.json)
    refuse_without_many({"--waves": waves, "--parallel": parallel, "--leave-out": leave_out})
    migrators, view = options.prepare(folder, "applied")
    _move(
        _keeping(keep, migrators),
        view,
        "apply",
        lambda each, dry: each.up(to, through, allowed, dry),
        _say_what_is_left,
        options,
    )


@app.command()
def down(
    folder: Folder,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="Revert all above this version; 0 for all.")] = None,
    *,
    options: Moving,
) -> None:
    """Revert the file that was applied last."""
    migrators, view = options.prepare(folder, "reverted with")
    _move(migrators, view, "revert", lambda each, dry: each.down(to, dry), _say_if_idle, options)


@app.command()
@covers_many
def status(folder: Folder, ledger: Ledger) -> None:
    """Show each file's state. Exits 1 if one is edited, late, missing or unfinished."""
    if environment := environment_of_many(ledger.dsn, ledger.env):
        raise across.status(environment, lambda dsn: replace(ledger, dsn=dsn).migrators(folder), as_json=ledger.json)
    migrators, json = _migrators(folder, ledger), ledger.json
    reports: list[dict[str, object]] = []
    for migrator in _in_turn(migrators, json):
        with _naming(migrator):
            files = migrator.status()
        pending = sum(each.state in ("pending", "late") for each in files)
        foreign = migrator.foreign_history() if pending else None
        ok = not any(each.needs_attention for each in files)
        reports.append({"pending": pending, "ok": ok, "files": files, "foreign_history": foreign})
        if not json:
            _print_states(migrator, files, pending)
            if foreign:
                say(f"But drydock migrate up would refuse, and say:\n{indent(foreign, '  ')}", style="yellow")
    ok = all(report["ok"] for report in reports)
    if json:
        _print_reports(migrators, reports, series=ledger.series, ok=ok)
    raise typer.Exit(0 if ok else 1)


@app.command()
def new(
    folder: Folder,
    name: Annotated[str, typer.Argument(help="What it does, as in add_email.")] = "migration",
    json: Json = False,
) -> None:
    """Write the next file, in the style of the folder's newest."""
    paths = create_migration(folder, name)
    print_json({"files": paths}) if json else show(*paths)


@app.command()
def baseline(
    folder: Folder,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="The database has everything up to here.")] = None,
    history_table: Annotated[str | None, typer.Option(metavar="TABLE", help="The other tool's table.")] = None,
    accept_edits: Annotated[bool, typer.Option("--accept-edits", help="Take edited files as they are now.")] = False,
    accept_schema: Annotated[
        bool, typer.Option("--accept-schema", help="The history holds under this connection's search_path too.")
    ] = False,
    dry_run: DryRun = False,
    *,
    ledger: Ledger,
) -> None:
    """Record files as applied without running them: those in another tool's history, or those up to --to."""
    migrators, json = _migrators(folder, ledger, observer=View(None)), ledger.json
    reports: list[dict[str, object]] = []
    for migrator in _in_turn(migrators, json):
        with _naming(migrator):
            adopted = baselines.baseline(migrator, to, history_table, accept_edits, dry_run, accept_schema)
        reports.append({"source": adopted.source, "files": adopted.files})
        if not json:
            for file in adopted.files:
                say(text("would record" if dry_run else "recorded", "green"), f" {file}")
            say(f"{count(len(adopted.files), 'file')}, by {adopted.source}. None was run.")
    if json:
        _print_reports(migrators, reports, dry_run=dry_run)


@app.command()
def lint(
    folder: Folder,
    after: Annotated[str | None, typer.Option(metavar="VERSION", help="Only the files above this version.")] = None,
    json: Json = False,
) -> None:
    """Report DDL that blocks traffic or breaks running code. Needs squawk, and no database."""
    sources = [each.up for each in read_folder(folder) if after is None or each.version > parse_version(after)]
    findings = linter.lint(folder, sources)
    if json:
        print_json({"findings": findings})
    else:
        for finding in findings:
            say(text(f"{folder / finding.file}:{finding.line}: ", "bold"), finding.message, f" [{finding.rule}]")
            if finding.help:
                say(f"  {finding.help}", style="dim")
        say(f"{count(len(findings), 'finding')} in {count(len(sources), 'file')}.")
        if findings:
            say("To accept one, put `-- squawk-ignore RULE` on the line before it.")
    raise typer.Exit(1 if findings else 0)


app.command()(checks.test)
app.command()(checks.drift)


def _migrators(folder: Path, ledger: Ledger, **options: Any) -> list[Migrator]:
    migrators = ledger.migrators(folder, **options)
    if not ledger.json:
        say(str(migrators[0].contents), style="dim", console=err)
    return migrators


def _keeping(label: str | None, migrators: list[Migrator]) -> list[Migrator]:
    for migration in (each for migrator in migrators if label for each in migrator.pending()):
        refuse_kept_version(migration.up.script, label)
    return migrators


def _in_turn(migrators: list[Migrator], json: bool) -> Iterator[Migrator]:
    for migrator in migrators:
        if migrator.schema and not json:
            say(f"Schema {migrator.schema}", style="bold")
        yield migrator


def _print_reports(migrators: list[Migrator], reports: list[dict[str, object]], **common: object) -> None:
    by_schema = {each.schema: report for each, report in zip(migrators, reports, strict=False)}
    own = {"schemas": by_schema} if migrators[0].schema else reports[0]
    print_json({"layout": migrators[0].contents.layout.tool, **own, **common})


def _move(
    migrators: list[Migrator],
    view: View,
    verb: str,
    run: Callable[[Migrator, bool], list[Outcome]],
    conclude: Callable[[Migrator], None],
    options: Moving,
) -> None:
    dry_run, json = options.dry_run, options.json
    moved: list[list[Outcome]] = []
    try:
        # What one schema refuses is known before any is changed.
        for migrator in migrators if len(migrators) > 1 and not dry_run else ():
            with _naming(migrator):
                run(migrator, True)
        for migrator in _in_turn(migrators, json):
            with _naming(migrator), closing(view):
                moved.append(run(migrator, dry_run))
            if not json:
                _foretell(verb, moved[-1]) if dry_run else conclude(migrator)
    except DrydockError as error:
        if len(migrators) > 1 and not dry_run:
            done = f"{len(moved)} of {count(len(migrators), 'schema')} done"
            error.remedy += f"\n{done}. The same command goes on from there."
        if json:
            reports: list[dict[str, object]] = [{"files": each.done} for each in migrators]
            _print_reports(migrators, reports, dry_run=dry_run, error=error.message, remedy=error.remedy)
        raise
    except KeyboardInterrupt:
        say("Interrupted. Run the same command again to go on from where the ledger stands.", console=err)
        raise
    if json:
        _print_reports(migrators, [{"files": outcomes} for outcomes in moved], dry_run=dry_run)
    if any(each.refusal for outcomes in moved for each in outcomes):
        raise typer.Exit(1)


def _foretell(verb: str, outcomes: list[Outcome]) -> None:
    for each in outcomes:
        how = f"step by step, as {each.stepwise}" if each.stepwise else "in one transaction"
        say(text(f"would {verb}", "yellow"), f" {each.file} {how}", f"\n{each.refusal}" if each.refusal else "")
    say(f"{count(len(outcomes), 'file')} to {verb}. Nothing was changed.")


def _say_what_is_left(migrator: Migrator) -> None:
    states = [each.state for each in migrator.status()]
    left = sum(state in ("pending", "late", "applying") for state in states)
    ahead = f" The database has {count(states.count('ahead'), 'newer file')} than the folder." * ("ahead" in states)
    say(f"{count(left, 'file')} still pending." if left else "Up to date.", ahead)


def _say_if_idle(migrator: Migrator) -> None:
    if not migrator.done:
        say("Nothing to revert.")


def _print_states(migrator: Migrator, files: list[FileStatus], pending: int) -> None:
    if not files:
        say(f"{migrator.folder} has no .sql files, and none is applied.")
        return
    states = [text(f.state + (f.detail and f" ({f.detail})"), _STYLES.get(f.state, "red")) for f in files]
    rows = [(f.file, state, f.applied_at, f.applied_by) for f, state in zip(files, states, strict=True)]
    print_table(("File", "State", "When", "By"), rows)
    say(f"{count(pending, 'file')} pending.")
    for trouble in dict.fromkeys(each.state for each in files if each.needs_attention):
        say(migrator.typed_out(_ADVICE[trouble]))


@contextmanager
def _naming(migrator: Migrator) -> Iterator[None]:
    try:
        yield
    except DrydockError as error:
        error.message = f"Schema {migrator.schema}: {error.message}" if migrator.schema else error.message
        error.remedy = migrator.typed_out(error.remedy)
        raise
