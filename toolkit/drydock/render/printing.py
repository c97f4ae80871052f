"""What a page and a psql script share: a step's place in its run, and the SQL or the template that it has."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, TemplatesNotFound
from markupsafe import Markup

from drydock.db.literals import literal
from drydock.engine.actions.base import Role
from drydock.engine.actions.statements import Ask, Assign, Statements, Write
from drydock.engine.planning.fences import Standing, standing_after
from drydock.render.outline import Outline, OutlinedStep
from drydock.render.psql.terms import InexpressibleError
from drydock.targets.base import Target
from drydock.targets.model import Feature
from drydock.targets.queries import Binding, MissingRelationError, Query, Values

FOLDER = "by_hand"
"""Beside the module that defines an action or a target, it holds ACTION.sql.j2 and TARGET/ACTION.sql.j2."""


@dataclass(frozen=True)
class Position:
    """A step, or a preflight check, in a runbook that is printed for a target."""

    step: OutlinedStep
    outline: Outline
    target: type[Target]

    @cached_property
    def earlier(self) -> list["Position"]:
        ids = [each.planned.id for each in self.outline.steps]
        is_step = any(each is self.step for each in self.outline.steps)
        before = self.outline.steps[: ids.index(self.step.planned.id)] if is_step else []
        return [Position(each, self.outline, self.target) for each in before if not each.planned.ruled_out]

    @property
    def role(self) -> Role | None:
        return self.step.planned.action_type.role

    @property
    def lacks(self) -> Feature | None:
        action = None if self.step.planned.ruled_out else self.step.rough_action
        return min(action.needs() - self.target.features, default=None) if action else None

    @property
    def statements(self) -> Statements:
        statements = self.step.planned.action_type.statements
        parts = (*statements.turn, *statements.checks, *statements.closing) if statements else ()
        calls_python = not self.target.queries and any(isinstance(each, Ask | Write) and each.call for each in parts)
        if not statements or (calls_python and not statements.only_with - self.target.features):
            raise InexpressibleError(f"there is no template {FOLDER}/{self._template_names[0]}")
        return statements

    @property
    def not_applicable(self) -> str:
        lacking = sorted(self.statements.only_with - self.target.features)
        return f"Not applicable: {self.target.name} has no {lacking[0]}." if lacking else ""

    @property
    def fences_functions(self) -> bool:
        statements, action = self.step.planned.action_type.statements, self.step.rough_action
        assigns = statements and any(isinstance(each, Assign) for each in statements.closing)
        return bool(assigns and action) and any(s.field == "enabled" and not v for s, v in self._writes().items())

    def standing(self, *, after: bool = False) -> Standing:
        steps = (each.step for each in (*self.earlier, *[self] * after))
        return standing_after([(each.planned.id, each.rough_action) for each in steps if each.rough_action])

    def relied_on(self) -> list["Position"]:
        """The fences and drains that must still hold when it starts."""
        standing = self.standing()
        ids = {step_id for step_id, _ in standing.steps} if standing.fences else set()
        return [each for each in self.earlier if each.step.planned.id in ids and each.role is not Role.DEPRECATE]

    def lifted_fences(self) -> list["Position"]:
        """The steps whose fences it takes down, after a drain behind them."""
        before, after = self.relied_on(), {step_id for step_id, _ in self.standing(after=True).steps}
        is_drained = any(each.role is Role.DRAIN for each in before)
        return [each for each in before if is_drained and each.fences_functions and each.step.planned.id not in after]

    def bind(self, query: Query, values: Values, supplied: Mapping[str, Query] | None = None) -> Binding:
        try:
            return Binding(query, {**self.target.traits(), **values}, (supplied or self.target.queries).get)
        except MissingRelationError:
            raise InexpressibleError(f"there is no template {FOLDER}/{self._template_names[0]}") from None

    def template(self, variables: Mapping[str, Any]) -> Any:
        """Its template as a module, if it has one: the text, with its macros as attributes."""
        environment = _environment(self.target, self.step.planned.action_type)
        try:
            return environment.select_template(self._template_names).make_module({"refuse": _refuse, **variables})
        except TemplatesNotFound:
            return None

    @property
    def _template_names(self) -> list[str]:
        return [f"{folder}{self.step.planned.step.action}.sql.j2" for folder in (f"{self.target.name}/", "")]

    def _writes(self) -> Mapping[Any, Any]:
        return self.step.rough_action.writes() if self.step.rough_action else {}


def target_macros(target: type[Target]) -> Any:
    """For a target that is written in Python, and so has no SQL to print."""
    try:
        return _environment(target).select_template([f"{target.name}/_target.sql.j2"]).module
    except TemplatesNotFound as error:
        raise InexpressibleError(f"there is no template {FOLDER}/{error.templates[0]}") from None


def as_macro(write: Callable[..., str]) -> Callable[..., Markup]:
    """For a template, where the body of {% call %} is the first argument."""

    def macro(*arguments: object, caller: Callable[[], str] | None = None) -> Markup:
        return Markup(write(*([str(caller()).strip()] if caller else []), *arguments) + "\n")

    return macro


def _refuse(reason: str) -> None:
    raise InexpressibleError(reason)


@cache
def _environment(*owners: type) -> Environment:
    # Escaping is on only for its bookkeeping: it is how Jinja tells SQL from a value, which is printed as a literal.
    return Environment(
        loader=FileSystemLoader([Path(inspect.getfile(owner)).parent / FOLDER for owner in owners]),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else Markup(literal(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
