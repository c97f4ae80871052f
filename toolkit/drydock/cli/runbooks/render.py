"""render and docs."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from drydock.cli.options import Params, TargetName
from drydock.cli.output import say
from drydock.db.errors import InvalidInputError
from drydock.engine.language.params import parse_assignments
from drydock.engine.planning.loader import load_runbook
from drydock.render.procedure import as_markdown_page
from drydock.render.psql.script import write_script
from drydock.render.site.building import build_site, serve_site
from drydock.targets.registry import DEFAULT_TARGET, find_target
from drydock.wording import count

_APP = "drydock.cli.main:build_app"

Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="Your runbooks, with any Markdown pages and pictures.")]
Title = Annotated[str, typer.Option(help="The site's name.")]

docs = typer.Typer(no_args_is_help=True, help="Build or serve a site from a folder of runbooks.")


def render(
    runbook: Annotated[str, typer.Argument(metavar="RUNBOOK", help="A shipped runbook's name, or a file.")],
    param: Params = None,
    target: TargetName = DEFAULT_TARGET,
    form: Annotated[
        Literal["markdown", "sql"], typer.Option("--format", case_sensitive=False, help="A page, or a psql script.")
    ] = "markdown",
) -> None:
    """Print a runbook as Markdown or as a psql script. Needs no database.

    A parameter that you leave out becomes a psql variable, which the script demands: psql -v NAME=VALUE.
    """
    loaded, given = load_runbook(runbook), parse_assignments(param or [])
    script = write_script(loaded, given, find_target(target), for_page=form != "sql")
    if script.lacking:
        raise InvalidInputError(script.lacking, "Use a runbook without that step.")
    # Not through say(): the script declares UTF-8, and what would be masked in it has been refused.
    sys.stdout.buffer.write((script.text() if form == "sql" else as_markdown_page(script, runbook)).encode())


@docs.command()
def build(
    folder: Folder,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder, or an earlier build's.")] = Path("site"),
    title: Title = "Runbooks",
) -> None:
    """Write a site that can be read offline, with a page for each runbook."""
    logging.basicConfig(format="%(message)s")
    runbooks = build_site(folder, output, title, _APP)
    say(f"Wrote the pages of {count(runbooks, 'runbook')}. Open {output / 'index.html'}")


@docs.command()
def serve(
    folder: Folder,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 8000,
    title: Title = "Runbooks",
) -> None:
    """Serve that site on this machine only, and rebuild it when a file changes."""
    logging.basicConfig(format="%(message)s")
    serve_site(folder, port, title, _APP)
