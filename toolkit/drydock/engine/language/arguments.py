"""An action's arguments: read off its dataclass, and filled in from a step."""

import dataclasses
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Annotated, Any, Literal, NewType

from drydock.db.errors import InvalidInputError
from drydock.engine.language import values
from drydock.engine.language.document import Block, Node
from drydock.engine.language.shell_text import Command
from drydock.engine.language.sql_text import Sql
from drydock.engine.language.templates import Scope, Template, parse_template

StepId = NewType("StepId", str)
"""Names an earlier step of the same file."""

Kind = Literal["text", "integer", "number", "boolean", "duration", "names", "choice", "step", "sql", "command"]

_KINDS: dict[object, Kind] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    timedelta: "duration",
    values.Names: "names",
    StepId: "step",
    Sql: "sql",
    Command: "command",
}
_CONVERTERS: dict[Kind, Callable[[object], Any]] = {
    "text": values.to_text,
    "integer": values.to_integer,
    "number": values.to_number,
    "boolean": values.to_boolean,
    "duration": values.to_duration,
    "names": values.to_names,
    "step": values.to_name,
}


@dataclass(frozen=True)
class Argument:
    name: str
    attribute: str
    kind: Kind
    help: str
    required: bool
    nullable: bool
    default: Any
    choices: tuple[str, ...]

    def fill(self, node: Node, scope: Scope, step_prefix: str = "") -> Any:
        """The typed value. An expression that gives none leaves the default."""
        if self.kind in ("sql", "command") and node is not None:
            if not isinstance(node, str):
                raise InvalidInputError("It must be text.", "Put quotes around it, or write it as a | block.")
            template = parse_template(node)
            if not self.required and _is_unset(template, scope):
                return self.default
            return Sql(template, scope) if self.kind == "sql" else Command(template, scope)
        value = evaluate(node, scope)
        if value is None or value == []:
            if self.required and not (self.nullable and node is not None):
                raise InvalidInputError("It has no value.", "Give it one.")
            return self.default
        if self.kind == "choice":
            return values.to_choice(value, self.choices)
        return step_prefix + values.to_name(value) if self.kind == "step" else _CONVERTERS[self.kind](value)


def _is_unset(template: Template, scope: Scope) -> bool:
    if len(template.pieces) != 1 or not template.expressions:
        return not template.pieces
    return scope.get(template.expressions[0].source, "") is None


def evaluate(node: Node, scope: Scope) -> Any:
    if isinstance(node, Block):
        return {key: evaluate(value, scope) for key, value in node.items()}
    if isinstance(node, list):
        return [evaluate(item, scope) for item in node]
    return None if node is None else parse_template(node).evaluate(scope)


def templates_in(node: Node) -> list[Template]:
    if isinstance(node, Block | list):
        return [t for item in (node.values() if isinstance(node, Block) else node) for t in templates_in(item)]
    return [] if node is None else [parse_template(node)]


@cache
def arguments_of(action: type) -> dict[str, Argument]:
    """A field is `Annotated[TYPE, "help"]`. A trailing underscore, as in `from_`, is not part of the name."""
    hints = typing.get_type_hints(action, include_extras=True)
    arguments = {}
    for field in dataclasses.fields(action):
        hint, help_text = hints[field.name], ""
        if typing.get_origin(hint) is Annotated:
            hint, help_text = typing.get_args(hint)[:2]
        nullable = typing.get_origin(hint) in (typing.Union, types.UnionType)
        if nullable:
            (hint,) = set(typing.get_args(hint)) - {type(None)}
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        required = field.default is dataclasses.MISSING
        name, kind = field.name.rstrip("_"), "choice" if choices else _KINDS[hint]
        default = None if required else field.default
        arguments[name] = Argument(name, field.name, kind, help_text, required, nullable, default, choices)
    return arguments
