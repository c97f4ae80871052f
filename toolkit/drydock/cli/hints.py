"""A suggested command must reach the database that it was suggested for."""

import shlex

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from drydock.cli.output import say
from drydock.db.connect import resolve_dsn
from drydock.db.redaction import MASK

AGAIN = "With each command, give again:"


def connection_words(dsn: str | None, env: str | None) -> str:
    """The options with which a later command reaches the same database."""
    if dsn and (secret := conninfo_to_dict(resolve_dsn(dsn)).keys() & {"password", "sslpassword"}):
        dsn = make_conninfo(resolve_dsn(dsn), **dict.fromkeys(secret, MASK))
    return shlex.join([*(["--dsn", dsn] if dsn else []), *(["--env", env] if env else [])])


def remind_of_connection(dsn: str | None, env: str | None) -> None:
    if words := connection_words(dsn, env):
        say(f"{AGAIN} {words}", style="yellow")
