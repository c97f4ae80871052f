"""lint, new and schema: the commands for whoever writes runbooks."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from drydock.cli.options import Json
from drydock.cli.output import print_json, say, text
from drydock.db.errors import InvalidInputError
from drydock.engine.language.values import to_name
from drydock.engine.planning import lint as linter
from drydock.engine.planning.json_schema import runbook_schema
from drydock.engine.planning.loader import find_runbooks, load_runbook
from drydock.wording import count


def lint(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders or shipped names.")],
    as_json: Json = False,
) -> None:
    """Report each mistake with its file, line and remedy. Needs no database, and exits 1 if it finds any."""
    references = [reference for path in paths for reference in find_runbooks(path)]
    problems = sorted({problem for reference in references for problem in linter.lint(reference)})
    if as_json:
        print_json(problems)
    else:
        for problem in problems:
            say(text(f"{problem.file}:{problem.line}: ", "bold"), problem.message, " ", text(problem.remedy, "cyan"))
        say(f"{count(len(references), 'runbook')} checked: {count(len(problems), 'problem')}.")
    raise typer.Exit(1 if problems else 0)


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The runbook's name, or the path of its file.")],
    source: Annotated[
        str | None, typer.Option("--from", metavar="RUNBOOK", help="Start from a copy of a shipped runbook.")
    ] = None,
) -> None:
    """Write a runbook that passes lint, for you to edit."""
    path = Path(to_name(name) if name.lower().endswith((".yaml", ".yml")) else f"{to_name(name)}.yaml")
    if path.exists():
        raise InvalidInputError(f"{path} exists, and was left as it is.", "Choose another name.")
    if source:
        original = load_runbook(source)
        lines = original.sources[original.origin].splitlines(keepends=True)
        body = "".join(line for line in lines if not line.startswith("name:"))
    else:
        body = files("drydock.engine.language").joinpath("starter.yaml").read_text("utf-8")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"name: {msgspec.json.encode(path.stem).decode()}\n{body}", "utf-8")
    word = shlex.quote(str(path))
    say(f"Wrote {path}. Next:\n  drydock lint {word}\n  drydock rehearse {word}\n  drydock run {word} --dry-run")


def schema() -> None:
    """Print the JSON Schema of runbooks, with the actions that are installed here, for your editor."""
    print_json(runbook_schema())
