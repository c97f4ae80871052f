"""Turns what an operator typed into a runbook's typed parameters."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from drydock.db.errors import InvalidInputError
from drydock.db.redaction import register_secret
from drydock.engine.language import values
from drydock.engine.language.model import Param, ParamType, Runbook
from drydock.engine.language.templates import Unavailable
from drydock.wording import suggest

Given = Mapping[str, object]


def _to_command(value: object) -> values.CommandText:
    if not (command := values.to_text(value)).strip():
        raise InvalidInputError("The command is empty.", "To do nothing, give: true")
    return values.CommandText(command)


_CONVERTERS: dict[ParamType, Callable[[object], Any]] = {
    "string": values.to_text,
    "integer": values.to_integer,
    "number": values.to_number,
    "boolean": values.to_boolean,
    "duration": values.to_duration,
    "function": values.to_name,
    "version": values.to_name,
    "queue": values.to_name,
    "path": values.to_text,
    "command": _to_command,
    "secret": values.to_text,
}


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """NAME=VALUE words. A name that is repeated gives a list."""
    given: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise InvalidInputError("A -p option has no NAME= before its value.", "Write it as: -p function=emails")
        given.setdefault(name.strip(), []).append(value)
    return {name: found[0] if len(found) == 1 else found for name, found in given.items()}


def convert(param: Param, raw: object) -> Any:
    """`raw` as the parameter's type; a list of them if it takes many."""
    items = list(raw) if isinstance(raw, list | tuple) else [raw]
    if param.many:
        items = [part.strip() for item in items for part in values.to_text(item).split(",")]
    elif len(items) != 1:
        raise InvalidInputError(f"Parameter {param.name} takes one value, but has {len(items)}.", "Give it once.")
    try:
        converted = [_CONVERTERS[param.type](values.to_choice(i, param.choices) if param.choices else i) for i in items]
    except InvalidInputError as error:
        raise InvalidInputError(f"Parameter {param.name}: {error.message}", error.remedy) from None
    return list(dict.fromkeys(converted)) if param.many else converted[0]


def resolve_params(runbook: Runbook, given: Given, *, versions_optional: bool = False) -> dict[str, Any]:
    """Every parameter's value. One that is `Unavailable`, such as a secret that is not set, fails only when used."""
    for name in given.keys() - runbook.params.keys():
        raise InvalidInputError(f"{runbook.name} has no parameter {name}.", suggest(name, runbook.params, "parameter"))
    resolved: dict[str, Any] = {}
    missing = []
    for name, param in runbook.params.items():
        raw = param.default if given.get(name) is None else given[name]
        if param.type == "secret":
            resolved[name] = _secret(param, was_given=name in given)
        elif raw is not None:
            resolved[name] = raw if isinstance(raw, Unavailable) else convert(param, raw)
        elif param.optional or (versions_optional and param.type == "version"):
            resolved[name] = [] if param.many else None
        else:
            missing.append(param)
    if missing:
        raise InvalidInputError(
            f"{runbook.name} needs a value for {', '.join(param.name for param in missing)}.",
            "\n".join(f"Add: -p {param.name}={param.type.upper()}  {param.help}".rstrip() for param in missing),
        )
    return resolved


def _secret(param: Param, was_given: bool) -> str | Unavailable | None:
    if was_given:
        raise InvalidInputError(
            f"Parameter {param.name} is a secret, and is only read from the environment.", f"Export it as {param.env}."
        )
    if secret := os.environ.get(param.env):
        register_secret(secret)
        return secret
    return None if param.optional else Unavailable(f"The secret {param.name} is not set.", f"Export it as {param.env}.")
