"""Options that the `migrate` commands share."""

from pathlib import Path
from typing import Annotated

import typer

from drydock.db.errors import InvalidInputError
from drydock.migrate.reading.placeholders import Values

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of .sql files.", show_default=False)]
Series = Annotated[str, typer.Option(metavar="NAME", help="Whose history, where one database has several folders.")]
Schemas = Annotated[
    list[str] | None,
    typer.Option("--schema", metavar="NAME", help="Work in this schema, with its own history. Repeat it, or use *."),
]
Role = Annotated[str | None, typer.Option(metavar="NAME", help="Work as this role, which then owns what is made.")]
Placeholders = Annotated[
    list[str] | None, typer.Option("--placeholder", metavar="NAME=VALUE", help="The value of ${NAME}.")
]
SecretPlaceholders = Annotated[
    list[str] | None,
    typer.Option(
        "--secret-placeholder", metavar="NAME=VARIABLE", help="The same, from an environment variable, and never shown."
    ),
]


def values_from(plain: list[str] | None, secret: list[str] | None) -> Values:
    """The command line's, over those of the environment."""
    pairs = [[each.partition("=") for each in given or ()] for given in (plain, secret)]
    names = [name.strip().lower() for given in pairs for name, _, _ in given]
    if not all(name.strip() and sign for given in pairs for name, sign, _ in given):
        raise InvalidInputError(
            "A placeholder lacks its name or its equals sign.",
            "Write --placeholder NAME=VALUE or --secret-placeholder NAME=VARIABLE.",
        )
    for name in {name for name in names if names.count(name) > 1}:
        raise InvalidInputError(f"The placeholder {name} is given twice.", "Give it once.")
    return Values.from_environment() | Values.of(*({name.strip(): v for name, _, v in given} for given in pairs))
