"""Options that the `migrate` commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from drydock.cli.options import Dsn, Env, Json
from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.runner import Migrator
from drydock.migrate.applying.tenants import matching_schemas
from drydock.migrate.ledger.entries import DEFAULT_SERIES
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


@dataclass(frozen=True)
class Ledger:
    """Which history of which database, and how its files are read."""

    series: Series = DEFAULT_SERIES
    schema: Schemas = None
    role: Role = None
    placeholder: Placeholders = None
    secret_placeholder: SecretPlaceholders = None
    dsn: Dsn = None
    env: Env = None
    json: Json = False

    @property
    def values(self) -> Values:
        return values_from(self.placeholder, self.secret_placeholder)

    def migrators(self, folder: Path, **options: Any) -> list[Migrator]:
        """One for each schema."""
        values, schemas = self.values, matching_schemas(self.dsn, self.schema or ())
        return [
            Migrator(folder, self.dsn, self.series, schema=s, role=self.role, values=values, **options) for s in schemas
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
