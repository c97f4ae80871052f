"""`drydock install`."""

import re
from typing import Annotated

import typer

from drydock.cli.options import Dsn, Env, Json, TargetName
from drydock.cli.output import print_json, say, text
from drydock.cli.parsing import each_once
from drydock.cli.views.migrating import Deadline, LockTimeout, View, limits_from
from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError
from drydock.db.schema import OPS
from drydock.migrate import install as installer
from drydock.targets.registry import DEFAULT_TARGET, find_target

_DONE = {
    "installed": "installed at version {after}",
    "upgraded": "upgraded from version {before} to {after}",
    "repaired": "functions applied again at version {after}",
    "current": "already at version {after}",
    "newer": "at version {after}, newer than this Drydock and compatible with it; left as it is",
}


def install(
    target: TargetName = DEFAULT_TARGET,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Put back functions, views and triggers that have drifted.")
    ] = False,
    as_sql: Annotated[bool, typer.Option("--sql", help="Print the SQL for another tool; connect to nothing.")] = False,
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

    For a queue system that is not Drydock's own, only the journal's schema is installed.
    """
    target_type = find_target(target.lower())
    schemas = target_type.schemas
    if as_sql:
        exported = installer.export_sql(schemas, _versions(since))
        print_json({"sql": exported}) if json else print(exported, end="")
        return
    if since:
        raise InvalidInputError("--since goes with --sql.", "An installation finds the versions by itself.")
    limits = limits_from(lock_timeout, deadline)
    if schemas == (OPS,):  # The queue's own schema is not ours to install, so it must be there.
        with connect(dsn, purpose="install") as conn:
            target_type(conn).require_installed()
    if dry_run:
        with connect(dsn, purpose="install") as conn:
            changes = installer.plan_install(conn, schemas, repair)
    else:
        changes = installer.install(dsn, schemas, repair=repair, limits=limits, observer=View(verb=None))
    if json:
        print_json({"target": target.lower(), "dry_run": dry_run, "schemas": changes})
        return
    for change in changes:
        outcome = _DONE[change.outcome].format(before=change.before, after=change.after)
        say(text(change.schema, "bold"), ": ", "would be " if dry_run and change.writes else "", outcome, ".")


def _versions(since: str) -> dict[str, int]:
    if not re.fullmatch(r"(\w+=[0-9]{1,9}(,|$))*", since := since.replace(" ", "").lower()):
        raise InvalidInputError(f"Cannot read --since {since}.", "Copy it from the first line of your last export.")
    return {name: int(version) for name, version in each_once(re.findall(r"(\w+)=([0-9]+)", since)).items()}
