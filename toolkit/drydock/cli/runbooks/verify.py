"""verify."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from drydock.checks import verify as checks
from drydock.checks.access import list_access
from drydock.checks.invariants.model import Invariant
from drydock.checks.junit import Case, write_junit
from drydock.cli.hints import remind_of_connection
from drydock.cli.options import Dsn, Env, Json, TargetName
from drydock.cli.output import print_json, say, text
from drydock.engine.journal.session import Session
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import count

_STYLES = {"fault": "bold red", "unknown": "bold red", "warning": "yellow"}


def verify(
    target: TargetName = DEFAULT_TARGET,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results as JUnit XML.")] = None,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Check a live database, changing nothing. Exits 1 with the offending rows and the remedy."""
    with Session(dsn, target) as session:
        findings = checks.verify(session)
        access = list_access(session.conn)
        invariants = checks.invariants_for(session.target)
    faults = sum(finding.fails for finding in findings)
    if junit:
        write_junit(junit, "drydock verify", [_case(invariant, findings) for invariant in invariants])
    if as_json:
        names = [invariant.name for invariant in invariants]
        print_json({"ok": not faults, "checks": names, "findings": findings, "access": access})
    else:
        _print(invariants, findings)
        if access is not None:
            say("\nAccess, besides the owner's and superusers':", "" if access else " none.")
            for each in access:
                say(f"    {each}")
        if faults:
            remind_of_connection(dsn, env)
        totals = f"{count(faults, 'fault')}, {count(len(findings) - faults, 'warning')}"
        say(f"\n{count(len(invariants), 'check')}: {totals}. Nothing was changed.", style="bold")
    raise typer.Exit(1 if faults else 0)


def _print(invariants: Sequence[Invariant], findings: Sequence[checks.Finding]) -> None:
    broken = {finding.check for finding in findings}
    for invariant in (invariant for invariant in invariants if invariant.name not in broken):
        say(text("ok  ", "green"), invariant.claim)
    for finding in findings:
        say("\n", text(f"{finding.severity} ({finding.check}): ", _STYLES[finding.severity]), finding.message)
        for row in finding.rows:
            say(f"    {row}")
        for line in finding.remedy.splitlines():
            say(f"  {line}", style="cyan")


def _case(invariant: Invariant, findings: Sequence[checks.Finding]) -> Case:
    own = [finding for finding in findings if finding.check == invariant.name]
    failure, warnings = ("\n\n".join(str(each) for each in own if each.fails is fails) for fails in (True, False))
    return Case("verify", invariant.name, failure=failure, output=warnings)
