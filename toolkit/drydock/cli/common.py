"""The options that nearly every command ends with, and what follows from them."""

import shlex
from contextlib import suppress
from dataclasses import dataclass

from psycopg.conninfo import conninfo_to_dict, make_conninfo
from rich.prompt import Confirm
from rich.text import Text

from drydock.cli.options import Dsn, Env, Json
from drydock.cli.output import err, is_interactive, print_json, show, text
from drydock.db.connect import resolve_dsn
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.db.redaction import MASK

AGAIN = "With each command, give again:"


@dataclass(frozen=True)
class Common:
    as_json: Json = False
    dsn: Dsn = None
    env: Env = None

    def report(self, data: object, *parts: object) -> None:
        """`data` for a program, or else lines and tables for a person."""
        print_json(data) if self.as_json else show(*parts)

    def reminder(self) -> Text:
        """A suggested command must reach the database that it was suggested for."""
        words = connection_words(self.dsn, self.env)
        return text(words and f"{AGAIN} {words}", "yellow")


def require_consent(action: str) -> None:
    if not is_interactive():
        raise InvalidInputError(f"This would {action}. Nothing was changed.", "To go ahead, add --yes.")
    with suppress(EOFError):
        if Confirm.ask(text(f"{action[0].upper()}{action[1:]}?"), default=False, console=err):
            return
    raise DrydockError("Nothing was changed.")


def connection_words(dsn: str | None, env: str | None) -> str:
    """The options with which a later command reaches the same database."""
    if dsn and (secret := conninfo_to_dict(resolve_dsn(dsn)).keys() & {"password", "sslpassword"}):
        dsn = make_conninfo(resolve_dsn(dsn), **dict.fromkeys(secret, MASK))
    return shlex.join([*(["--dsn", dsn] if dsn else []), *(["--env", env] if env else [])])
