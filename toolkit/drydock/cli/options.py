"""Options that several commands share."""

from typing import Annotated

import typer

Dsn = Annotated[
    str | None,
    typer.Option("--dsn", help="Connection string. Else DRYDOCK_DSN, DATABASE_URL, then libpq's own settings."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for programs.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Consent without being asked.")]
