"""Options that several commands share."""

import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from drydock.engine.language.project import Environment

Dsn = Annotated[
    str | None,
    typer.Option(
        "--dsn", metavar="URL", help="Connection string. Else DRYDOCK_DSN, DATABASE_URL, then libpq's own settings."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for programs.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Consent without being asked.")]
Params = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="A parameter of the runbook.")
]
TargetName = Annotated[
    str,
    typer.Option(
        "--target", metavar="NAME", envvar="DRYDOCK_TARGET", help="The queue system, or a file that describes one."
    ),
]
Waves = Annotated[str | None, typer.Option(metavar="SIZES", help="Many databases: go wave by wave, as in 1,25%,100%.")]
Parallel = Annotated[
    int | None, typer.Option(min=1, max=1000, help="Many databases: how many to work on at a time. By default 16.")
]
LeaveOut = Annotated[
    list[str] | None, typer.Option(metavar="DATABASE", help="Many databases: go on without this one, as it is.")
]
QueueMigrations = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The queue system's own migrations, if its sample fleet needs them.")
]


@cache
def named_environment(name: str) -> "Environment":
    """Read once, so that every part of a command sees the same drydock.yaml."""
    from drydock.engine.language.project import load_environment

    return load_environment(name)


def _enter_environment(name: str | None) -> str | None:
    """Through the process's environment, so that --dsn and --target still win and commands inherit it."""
    if name:
        environment = named_environment(name)
        if not environment.has_many:
            os.environ["DRYDOCK_DSN"] = environment.dsn
        os.environ.update(environment.placeholders)
        if environment.target:
            os.environ["DRYDOCK_TARGET"] = environment.target
    return name


Env = Annotated[
    str | None,
    typer.Option(
        "--env",
        metavar="NAME",
        callback=_enter_environment,
        is_eager=True,
        help="An environment of drydock.yaml. NAME/A,B means only its databases A and B.",
    ),
]
