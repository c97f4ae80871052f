"""A command whose --env has many databases. Most are done in each in turn; some cover them all by themselves."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from drydock.cli.options import named_environment

if TYPE_CHECKING:
    from drydock.engine.language.project import Environment

Command = TypeVar("Command", bound=Callable[..., Any])

_COVERS_MANY = "covers_many"
_FOR_ONE_DATABASE = ("worker", "supervise", "enqueue")
_OF_ONE_DATABASE = ("job_id", "ids", "as_sql")
"""Arguments that mean something else in each database, or ask for what only one can give."""


def covers_many(command: Command) -> Command:
    vars(command)[_COVERS_MANY] = True
    return command


def environment_of_many(dsn: str | None, env: str | None) -> "Environment | None":
    if dsn or not env:
        return None
    return environment if (environment := named_environment(env)).has_many else None


def refuse_without_many(options: Mapping[str, object]) -> None:
    from drydock.db.errors import InvalidInputError

    for option in (option for option, value in options.items() if value is not None):
        raise InvalidInputError(
            f"{option} is for many databases, and this is one.", "Nothing was done. Give an --env that has databases."
        )


def names_in(given: Iterable[str] | None) -> list[str]:
    """Of an option that is repeated, or has commas."""
    return [name.strip() for names in given or () for name in names.split(",") if name.strip()]


def in_each_database(command: Callable[..., Any]) -> Callable[..., Any]:
    """No command may fall back on the shell's own database because its environment has no single one."""

    @functools.wraps(command)
    def call(**given: Any) -> Any:
        if not (environment := environment_of_many(given.get("dsn"), given.get("env") if "dsn" in given else None)):
            return command(**given)
        from drydock.cli.views.many import need_for_one, repeat

        if command.__name__ in _FOR_ONE_DATABASE or any(map(given.get, _OF_ONE_DATABASE)):
            raise need_for_one(environment)
        return command(**given) if vars(command).get(_COVERS_MANY) else repeat(command, given, environment)

    return call
