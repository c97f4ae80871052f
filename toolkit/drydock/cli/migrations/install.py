"""install and uninstall."""

import re
from typing import Annotated

import typer

from drydock.cli.common import require_consent
from drydock.cli.options import DryRun, Dsn, Env, Json, TargetName, Yes
from drydock.cli.output import err, print_json, say, text
from drydock.cli.parsing import each_once
from drydock.cli.views.migrating import Deadline, LockTimeout, View, limits_from
from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError, SubjectHeldError, translated_errors
from drydock.db.schema import OPS, QUEUE
from drydock.engine.journal.reading import History
from drydock.engine.journal.session import target_type
from drydock.migrate import install as installer
from drydock.targets.base import DEFAULT_TARGET, Addition, Target
from drydock.targets.registry import targets_present

_DONE = {
    "installed": "installed at version {after}",
    "upgraded": "upgraded from version {before} to {after}",
    "repaired": "functions applied again at version {after}",
    "current": "already at version {after}",
    "newer": "at version {after}, newer than this Drydock and compatible with it; left as it is",
}


def install(
    target: TargetName = DEFAULT_TARGET,
    schema: Annotated[str | None, typer.Option(metavar="NAME", help="The queue's schema, if it is in several.")] = None,
    dry_run: DryRun = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Put back functions, views and triggers that have drifted.")
    ] = False,
    as_sql: Annotated[bool, typer.Option("--sql", help="Print the SQL for another tool; change nothing.")] = False,
    since: Annotated[
        str, typer.Option(help="With --sql: only the upgrade from these versions, as in drydock_ops=2,drydock=1.")
    ] = "",
    lock_timeout: LockTimeout = "100ms",
    deadline: Deadline = "5m",
    dsn: Dsn = None,
    env: Env = None,
    json: Json = False,
) -> None:
    """Install or upgrade Drydock's schemas, in one transaction. Safe to repeat, and to run under live workers.

    For a queue system that is not Drydock's own, it installs the journal's schema and, where one is needed, the gate.
    """
    if since and not as_sql:
        raise InvalidInputError("--since goes with --sql.", "An installation finds the versions by itself.")
    chosen, limits = target_type(target, dsn), limits_from(lock_timeout, deadline)
    if as_sql and chosen.addition is Target.addition:
        addition = None
    else:
        with translated_errors(), connect(dsn, purpose="install") as conn:
            addition = chosen(conn).addition(schema)
            changes = installer.plan_install(conn, chosen.schemas, repair)
            is_first = chosen.name == DEFAULT_TARGET and not QUEUE.installed(conn)
            for other in targets_present(conn) if is_first else ():
                say(
                    f"This is for Drydock's own queue. For this database's {other.name}, run: {other.install_command}",
                    style="yellow",
                    console=err,
                )
    if as_sql:
        exported = installer.export_sql(chosen.schemas, _versions(since))
        exported += f"\nbegin;\nset local lock_timeout = '2s';\n{addition.sql}\ncommit;\n" if addition else ""
        print_json({"sql": exported}) if json else print(exported, end="")
        return
    if addition and not json:
        _say_parts("It would add" if dry_run else "Adding, or putting back", addition)
    if not dry_run:
        changes = installer.install(dsn, chosen.schemas, repair=repair, limits=limits, observer=View(verb=None))
        if addition:
            installer.apply_sql(dsn, addition.name, addition.sql, limits, View(verb=None))
    if json:
        gate = {"gate": addition.parts} if addition else {}
        print_json({"target": chosen.name, "dry_run": dry_run, "schemas": changes, **gate})
        return
    for change in changes:
        outcome = _DONE[change.outcome].format(before=change.before, after=change.after)
        say(text(change.schema, "bold"), ": ", "would be " if dry_run and change.writes else "", outcome, ".")
    if addition and not dry_run:
        say(text(addition.name, "bold"), f": in place. See its workers with: drydock status --target {chosen.name}")


def uninstall(
    target: TargetName = DEFAULT_TARGET,
    yes: Yes = False,
    dry_run: DryRun = False,
    lock_timeout: LockTimeout = "100ms",
    deadline: Deadline = "5m",
    dsn: Dsn = None,
    env: Env = None,
    json: Json = False,
) -> None:
    """Take the gate off a queue, whose schema is then as it was. Every worker may claim again; the journal stays."""
    chosen, limits = target_type(target, dsn), limits_from(lock_timeout, deadline)
    with translated_errors(), connect(dsn, purpose="install") as conn:
        removal = chosen(conn).removal()
        for run in History(conn).runs(only_open=True) if OPS.installed(conn) else ():
            if run.target == chosen.name:
                raise SubjectHeldError(
                    f"Run {run.id} is open on {run.target}, so nothing was changed.", run.next_commands
                )
    if not dry_run:
        if not yes:
            require_consent(f"drop the fences, pauses and retirements of {chosen.name}, so that every worker may claim")
        installer.apply_sql(dsn, removal.name, removal.sql, limits, View(verb=None))
    if json:
        print_json({"target": chosen.name, "dry_run": dry_run, "gate": removal.parts})
    else:
        _say_parts("It would remove" if dry_run else "Every worker may claim now, retired ones too. Removed", removal)


def _say_parts(lead: str, addition: Addition) -> None:
    say(f"{lead}:")
    for part in addition.parts:
        say(f"  {part}")


def _versions(since: str) -> dict[str, int]:
    if not re.fullmatch(r"(\w+=[0-9]{1,9}(,|$))*", since := since.replace(" ", "").lower()):
        raise InvalidInputError(f"Cannot read --since {since}.", "Copy it from the first line of your last export.")
    return {name: int(version) for name, version in each_once(re.findall(r"(\w+)=([0-9]+)", since)).items()}
