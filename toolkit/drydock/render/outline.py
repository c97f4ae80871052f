"""A runbook's steps in order, with each parameter that was not given standing for a psql variable."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from drydock.db.redaction import redact, redact_values
from drydock.engine.actions.base import Action
from drydock.engine.language.arguments import arguments_of, templates_in
from drydock.engine.language.document import Node
from drydock.engine.language.model import Param, Runbook, Step
from drydock.engine.language.params import Given, convert
from drydock.engine.language.shell_text import Command
from drydock.engine.language.templates import Expression, Scope, Unavailable, UnavailableError
from drydock.engine.language.values import CommandText, as_text
from drydock.engine.planning.plan import PlannedStep, Planner, passed, passed_nodes, step_path
from drydock.render.psql.expressions import Later, Results, term_of_node
from drydock.render.psql.quoting import command_term
from drydock.render.psql.terms import InexpressibleError, Term

_SECRET = "dd_secret_"
_SQL_TYPES = {"integer": "bigint", "number": "float8", "boolean": "boolean", "duration": "interval"}


def sql_type(param: Param) -> str:
    return _SQL_TYPES.get(param.type, "text") + ("[]" if param.many else "")


@dataclass(frozen=True)
class Variable:
    """A parameter that the script takes from `psql -v`, or a secret that it takes from the environment."""

    param: Param
    optional: bool

    @property
    def name(self) -> str:
        return f"{_SECRET}{self.param.env.encode().hex()}" if self.param.type == "secret" else self.param.name

    def stand_in(self) -> Later:
        param, kind = self.param, sql_type(self.param)
        typed = f"nullif(:'{self.name}', '')" if self.optional else f":'{self.name}'"
        if param.many:
            term = Term(f":'{self.name}_list'::{kind}", kind, self.optional)
        else:
            term = Term(typed if kind == "text" else f"{typed}::{kind}", kind, self.optional, self.name)
        return Later(term=term, example=self._example(), is_command=param.type == "command")

    def _example(self) -> Any:
        param = self.param
        if param.default is not None:
            return convert(param, param.default)
        if param.type in _SQL_TYPES or param.choices:
            return Unavailable("")
        placeholder = f"<{param.name}>"
        return CommandText(placeholder) if param.type == "command" else [placeholder] if param.many else placeholder


@dataclass(frozen=True)
class OutlinedStep:
    planned: PlannedStep
    names: frozenset[str]
    """The outermost runbook's parameters that it may depend on."""
    obstacle: str = ""

    @property
    def may_use_secret(self) -> bool:
        """In a script that has secrets. A step's result can hold one too."""
        values = [self.planned.scope.get(name) for name in _names(self.planned.step.arguments)]
        terms = " ".join(value.term.sql for value in values if isinstance(value, Later))
        return _SECRET in terms or "dd_steps" in terms or any(isinstance(value, Results) for value in values)

    @cached_property
    def shown(self) -> PlannedStep:
        """For descriptions: with a default or a <name> in each variable's place."""
        return replace(self.planned, scope=_examples(self.planned.scope), conditions=())

    @cached_property
    def action(self) -> Action | None:
        """For descriptions. A number or text that is not known reads as the expression that gives it."""
        return self._example_action(roughly=False)

    @cached_property
    def rough_action(self) -> Action | None:
        """For its part in the run, which a default in the place of an unknown timeout does not change."""
        return self._example_action(roughly=True)

    @property
    def scope_without_optionals(self) -> Scope:
        """As for descriptions, but an optional parameter that was not given has no value, unless `when` asks for it."""
        asked = _condition_names(self.planned.step)
        scope = self.planned.scope.items()
        left_out = (name for name, v in scope if isinstance(v, Later) and v.term.optional and name not in asked)
        return {**self.shown.scope, **dict.fromkeys(left_out)}

    def _example_action(self, *, roughly: bool) -> Action | None:
        step, filled = self.shown, {}
        for name, argument in arguments_of(step.action_type).items():
            node = step.step.arguments.get(name)
            try:
                filled[argument.attribute] = argument.fill(node, step.scope, step.prefix)
            except UnavailableError:
                if argument.kind not in _STAND_INS:
                    if argument.required or (argument.default is not None and not roughly):
                        return None
                    continue
                written = as_text([template.show(step.scope) for template in templates_in(node)])
                filled[argument.attribute] = _STAND_INS[argument.kind](re.sub("{{ (.*?) }}", r"<\1>", written))
        return step.action_type(**filled)


class _NamedNumber(int):
    """Counts as 1, and prints as its name."""

    name: str

    def __new__(cls, name: str) -> Self:
        number = super().__new__(cls, 1)
        number.name = name
        return number

    def __format__(self, spec: str) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name


_STAND_INS: dict[str, Callable[[str], object]] = {"integer": _NamedNumber, "text": str, "names": lambda text: (text,)}


@dataclass
class Outline:
    runbook: Runbook
    fixed: dict[str, Any] = field(default_factory=dict)
    """The parameters whose values are written into the script."""
    variables: dict[str, Variable] = field(default_factory=dict)
    single: list[tuple[str, Term]] = field(default_factory=list)
    """Steps that repeat over a list that was not given. psql has no loop, so the list must have one item."""
    preflight: list[OutlinedStep] = field(default_factory=list)
    steps: list[OutlinedStep] = field(default_factory=list)

    @property
    def has_secrets(self) -> bool:
        return any(variable.param.type == "secret" for variable in self.variables.values())

    def expressions(self) -> Iterator[tuple[PlannedStep, Expression]]:
        for step in (each.planned for each in self.steps):
            templates = [*templates_in(step.step.arguments), *(condition.template for condition in step.conditions)]
            yield from ((step, expression) for template in templates for expression in template.expressions)


def make_outline(runbook: Runbook, given: Given, *, versions_optional: bool) -> Outline:
    outline = Outline(runbook)
    planner = _Outliner(outline, versions_optional)
    repeated_over = {name for step in (*runbook.preflight, *runbook.steps) for name in _names(step.for_each)}
    scope: dict[str, Any] = {"steps": Results(prefix="")}
    for name, param in runbook.params.items():
        raw = given.get(name, param.default if name in repeated_over else None)
        if raw is None:
            scope[name] = planner.variable(param)
        else:
            scope[name] = outline.fixed[name] = convert(param, raw)
    planner.expand(runbook, scope)
    outline.preflight += map(planner.outlined, planner.preflight)
    outline.steps += map(planner.outlined, planner.steps)
    return outline


class _Outliner(Planner):
    def __init__(self, outline: Outline, versions_optional: bool) -> None:
        super().__init__(versions_optional)
        self._outline = outline
        self._obstacles: list[tuple[str, str]] = []
        """An id, and why neither that step nor any inside it can be written for psql."""

    def outlined(self, planned: PlannedStep) -> OutlinedStep:
        includes = {step.id: step for step in self._outline.runbook.steps}
        top = includes[step_path(planned.id)[0]] if planned.prefix else planned.step
        obstacles = (why for step_id, why in self._obstacles if f"{planned.id}.".startswith(f"{step_id}."))
        return OutlinedStep(planned, _names([top.arguments, top.for_each]) | _condition_names(top), next(obstacles, ""))

    def variable(self, param: Param) -> Later:
        if redact_values(param.default) != param.default:
            # The password is not written down, so it is demanded.
            param = replace(param, default=None, optional=False)
        optional = param.default is None and (param.optional or (self.versions_optional and param.type == "version"))
        variable = Variable(replace(param, help=redact(param.help)), optional)
        self._outline.variables[variable.name] = variable
        return variable.stand_in()

    def unknown_item(self, step_id: str, items: Node, scope: Scope, error: UnavailableError) -> Later:
        whole = self._translated(f"{step_id}[each]", items, scope, is_command=False)
        whole = whole if whole.type.endswith("[]") else whole.to("text[]")
        self._outline.single.append((step_id, whole))
        return Later(term=Term(f"({whole.sql})[1]", whole.type.removesuffix("[]")), example="<item>")

    def included_scope(self, turn: PlannedStep, included: Runbook) -> Scope:
        inner = {name: self._inner_value(turn, param) for name, param in included.params.items()}
        return inner | {"steps": Results(prefix=f"{turn.id}.")}

    def _inner_value(self, turn: PlannedStep, param: Param) -> Any:
        node, is_command = passed_nodes(turn).get(param.name), param.type == "command"
        if param.type == "secret" and node is None:
            return self.variable(param)
        if not isinstance(value := _typed(param, node, turn.scope), Unavailable):
            return value
        term = self._translated(turn.id, node, turn.scope, is_command=is_command).to(sql_type(param))
        term = with_default(term, _typed(param, None, turn.scope))
        return Later(term=term, example=_typed(param, node, _examples(turn.scope)), is_command=is_command)

    def _translated(self, step_id: str, node: Node, scope: Scope, *, is_command: bool) -> Term:
        try:
            return command_term(Command(templates_in(node)[0], scope)) if is_command else term_of_node(node, scope)
        except InexpressibleError as error:
            self._obstacles.append((step_id, error.message))
            return Term("null", "text")


def with_default(term: Term, default: object) -> Term:
    if term.type.endswith("[]"):
        return Term(f"coalesce(nullif({term.sql}, '{{}}'), {Term.of(default).sql})", term.type) if default else term
    if term.optional and default is not None:
        return Term(f"coalesce({term.sql}, {Term.of(default).sql})", term.type)
    return term


def _typed(param: Param, node: Node, scope: Scope) -> Any:
    if isinstance(value := passed(param, node, scope), Unavailable):
        return value
    value = param.default if value in (None, []) else value
    return ([] if param.many else None) if value is None else convert(param, value)


def _examples(scope: Scope) -> Scope:
    return {name: value.example if isinstance(value, Later) else value for name, value in scope.items()}


def _names(node: Node) -> frozenset[str]:
    return frozenset(name for template in templates_in(node) for each in template.expressions for name in each.names)


def _condition_names(step: Step) -> frozenset[str]:
    return frozenset(name for each in (step.when.expressions if step.when else ()) for name in each.names)
