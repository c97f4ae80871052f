"""render and docs."""

import sys
from typing import Annotated, Literal

import typer

from drydock.cli.options import Params, TargetName
from drydock.engine.loader import load_runbook
from drydock.engine.params import parse_assignments
from drydock.render.psql.script import write_script
from drydock.targets.registry import find_target


def render(
    runbook: Annotated[str, typer.Argument(metavar="RUNBOOK", help="A shipped runbook's name, or a file.")],
    param: Params = None,
    target: TargetName = "native",
    form: Annotated[Literal["sql"], typer.Option("--format", case_sensitive=False)] = "sql",
) -> None:
    """Print a runbook as Markdown or as a psql script. Needs no database."""
    script = write_script(load_runbook(runbook), parse_assignments(param or []), find_target(target))
    sys.stdout.buffer.write(script.text().encode())


docs = typer.Typer(no_args_is_help=True, help="Build or serve a site from a folder of runbooks.")
