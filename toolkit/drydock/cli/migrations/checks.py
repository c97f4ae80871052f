"""`drydock migrate test` and `drydock migrate drift`. Their logic is imported late, so that `up` starts quickly."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drydock.cli.migrations.options import (
    Folder,
    Ledger,
    Placeholders,
    Role,
    Schemas,
    SecretPlaceholders,
    values_from,
)
from drydock.cli.options import Json, named_environment
from drydock.cli.output import print_json, say, show, text
from drydock.cli.views.migrating import View
from drydock.db.errors import InvalidInputError
from drydock.migrate.reading.folder import open_folder
from drydock.wording import count

if TYPE_CHECKING:
    from drydock.checks.junit import Case
    from drydock.checks.migrations.round_trip import Trial
    from drydock.checks.migrations.schema import Difference

Setup = Annotated[
    Path | None, typer.Option(metavar="FILE", dir_okay=False, help="SQL to run first: what the files expect to find.")
]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Objects to leave out, as in 'table public.events_*'.")
]
Image = Annotated[str | None, typer.Option(help="Run PostgreSQL from this image, through testcontainers.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write JUnit XML.")]

_STYLES = {"passed": "green", "applied": "yellow", "failed": "bold red"}
_AFTER_DOWN = {"added": "is left behind", "missing": "is not brought back", "changed": "is not as it was"}
_IN_THE_DATABASE = {"added": "is not from the files", "missing": "is missing", "changed": "was changed"}
_LONGEST_DIFF = 20


def test(
    folder: Folder,
    after: Annotated[str | None, typer.Option(metavar="VERSION", help="Revert only the files above this one.")] = None,
    junit: Junit = None,
    setup: Setup = None,
    ignore: Ignore = None,
    image: Image = None,
    schema: Schemas = None,
    role: Role = None,
    placeholder: Placeholders = None,
    secret_placeholder: SecretPlaceholders = None,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Take this environment's placeholders.")] = None,
    json: Json = False,
) -> None:
    """On a throwaway server: apply each file, revert it, compare the schema with what it was, and apply it again."""
    from drydock.checks.junit import write_junit
    from drydock.checks.migrations.round_trip import round_trips
    from drydock.checks.migrations.scratch import Build, read_setup

    # Not its connection, which CI need not have.
    os.environ.update(named_environment(env).placeholders if env else {})
    build = Build(folder, values_from(placeholder, secret_placeholder), role, read_setup(setup), View(None))
    if not (contents := open_folder(folder, build.values)).migrations + contents.unversioned:
        raise InvalidInputError(f"{folder} has no .sql files.", "Give the folder that holds them.")
    trials: list[Trial] = []
    for trial in round_trips(build, schema or (), after, ignore or (), image):
        trials.append(trial)
        if not json and trial.result in _STYLES:
            _show(trial)
    results = [trial.result for trial in trials]
    if junit:
        write_junit(junit, "drydock migrate test", [_as_case(folder, trial) for trial in trials])
    if json:
        print_json({"ok": "failed" not in results, "files": trials})
    elif "failed" in results:
        left = results.count("not reached")
        stopped = f"Stopped there, with {count(left, 'file')} not reached. " * bool(left)
        say(f"{stopped}Correct the file, then give the same command again.")
    else:
        untried = f" {results.count('applied'):,} only went up." * ("applied" in results)
        say(f"{count(results.count('passed'), 'file')} went up, down and up again.{untried}")
    raise typer.Exit(1 if "failed" in results else 0)


def drift(folder: Folder, setup: Setup = None, ignore: Ignore = None, image: Image = None, *, ledger: Ledger) -> None:
    """Show how the database differs from what its applied files build. Only reads it. Exits 1 on a difference."""
    from drydock.checks.migrations.live_drift import drift_from_files
    from drydock.checks.migrations.scratch import Build, read_setup

    build = Build(folder, ledger.values, ledger.role, read_setup(setup), View(None))
    reports = drift_from_files(ledger.migrators(folder), build, ignore or (), image)
    has_drift = any(report.differences for report in reports)
    if ledger.json:
        print_json({"ok": not has_drift} | ({"schemas": reports} if ledger.schema else asdict(reports[0])))
    for report in [] if ledger.json else reports:
        show(*_lines(report.differences, _IN_THE_DATABASE))
        where = f"{report.schema}: " * bool(report.schema)
        found = count(len(report.differences), "difference") if report.differences else "No difference"
        pending = f" {count(report.pending, 'file')} pending." * bool(report.pending)
        say(f"{where}{found} from {count(report.applied, 'applied file')}.{pending}")
    if has_drift and not ledger.json:
        say("Undo each change by hand, or write it as a migration. To leave an object out: --ignore 'KIND NAME'")
    raise typer.Exit(1 if has_drift else 0)


def _show(trial: "Trial") -> None:
    where = f" in {trial.schema}" * bool(trial.schema)
    remark = f" ({trial.message})" * bool(trial.message and trial.result == "applied")
    say(text(trial.result, _STYLES[trial.result]), f" {trial.file}{where}", text(remark, "dim"))
    if trial.result == "failed":
        say(_failure(trial))


def _failure(trial: "Trial") -> str:
    return "\n".join([trial.message, *(f"  {line}" for line in _lines(trial.differences, _AFTER_DOWN))])


def _as_case(folder: Path, trial: "Trial") -> "Case":
    from drydock.checks.junit import Case

    group = folder.resolve().name + f".{trial.schema}" * bool(trial.schema)
    failure = _failure(trial) if trial.result == "failed" else ""
    skipped = {"not reached": "An earlier file failed.", "applied": trial.message and f"Only applied: {trial.message}."}
    return Case(group, trial.file, failure, skipped.get(trial.result, ""), seconds=trial.seconds)


def _lines(differences: Sequence["Difference"], words: Mapping[str, str]) -> Iterator[str]:
    """A changed object comes with its lines as expected (-) and as found (+)."""
    for each in differences:
        yield f"{each.object} {words[each.change]}"
        if each.expected is not None and each.found is not None:
            diff = list(difflib.unified_diff(each.expected.splitlines(), each.found.splitlines(), n=0))[2:]
            changed = [f"  {line[0]} {line[1:300]}" for line in diff if not line.startswith("@@")]
            yield from changed[:_LONGEST_DIFF]
            if len(changed) > _LONGEST_DIFF:
                yield f"  ... and {count(len(changed) - _LONGEST_DIFF, 'more line')}"
