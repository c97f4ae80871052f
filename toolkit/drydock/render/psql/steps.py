"""One step's psql, from its action's template."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, TemplatesNotFound
from markupsafe import Markup

from drydock.db.redaction import redact
from drydock.engine.actions.base import Role
from drydock.engine.language.arguments import Argument, arguments_of
from drydock.engine.language.templates import UnavailableError
from drydock.engine.planning.plan import Condition, PlannedStep, step_path
from drydock.engine.planning.renewal import command_param, commands_after
from drydock.render.psql.expressions import term_of, term_of_node
from drydock.render.psql.outline import Outline, OutlinedStep, with_default
from drydock.render.psql.quoting import command_term, export_command, statements_of
from drydock.render.psql.terms import InexpressibleError, NotKnownError, Term, literal, one_line, word
from drydock.targets.base import Target

FOLDER = "by_hand"
"""Beside the module that defines an action or a target, it holds ACTION.sql.j2 and TARGET/ACTION.sql.j2."""

_SQL_TYPES = {"integer": "bigint", "number": "float8", "boolean": "boolean", "duration": "interval", "names": "text[]"}


def _quoted(value: object) -> object:
    """What a template prints is a SQL literal, unless it is SQL already."""
    return value if hasattr(value, "__html__") else Markup(literal(value))


def _refuse(reason: str) -> None:
    raise InexpressibleError(reason)


@cache
def _environment(*owners: type) -> Environment:
    folders = [Path(inspect.getfile(owner)).parent / FOLDER for owner in owners]
    # The last folder is the target's own, so that a template can include the queries that the target runs.
    # Escaping is on only for its bookkeeping: it is how Jinja tells a macro's output from a value.
    environment = Environment(
        loader=FileSystemLoader([*folders, Path(__file__).parents[1] / FOLDER, folders[0].parent]),
        autoescape=True,
        finalize=_quoted,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "word": lambda value: Markup(word(value)),
        "comment": lambda value: Markup(one_line(redact(str(value)))),
    }
    environment.globals |= {
        "refuse": _refuse,
        "export_command": lambda command: Markup(export_command(command)),
        "command_term": command_term,
        "statements_of": statements_of,
    }
    return environment


def render_template(target: type[Target], names: Iterable[str], owner: type | None = None, /, **variables: Any) -> Any:
    """The template as a module: its text, with its macros as attributes."""
    own = owner and not owner.__module__.startswith("drydock.")
    environment = _environment(target, owner) if own else _environment(target)
    try:
        variables["target"] = environment.select_template([f"{target.name}/_target.sql.j2"]).module
        template = environment.select_template(list(names))
    except TemplatesNotFound as error:
        raise InexpressibleError(f"there is no template {FOLDER}/{error.templates[0]}") from None
    macros = environment.get_template("_macros.sql.j2").make_module(variables)
    return template.make_module(vars(macros) | variables)


def tidy(text: object) -> str:
    return str(text).strip()


@dataclass
class Frame:
    """What templates know as `step`."""

    id: str
    warns: bool = False
    wants_result: bool = False
    masks: bool = False
    """The script has secrets, which any command can print."""
    uses_secret: bool = False
    gave_result: bool = False
    in_transaction: bool = False
    endings: list[str] = field(default_factory=list)
    lacks_renewal: Markup | None = None
    """For a deprecation: SQL that is true if no command will follow it. None if that is known not to matter."""
    command_param: str = ""

    @property
    def path(self) -> list[str]:
        return step_path(self.id)

    def note(self, **facts: bool) -> Markup:
        vars(self).update(facts)
        return Markup()

    def go_on_if_ok(self) -> Markup:
        """A step that only warns leaves out the rest of itself, where any other stops the script."""
        if not self.warns:
            return Markup(":dd_verify")
        self.endings.insert(
            0, "\\else\n" + "rollback;\n" * self.in_transaction + "\\warn Warning: :dd_summary\n\\endif"
        )
        return Markup("\\if :dd_ok\n\\echo :dd_summary")


@dataclass(frozen=True)
class StepSql:
    body: str
    preflight: list[str]
    """Checks to make before the first step."""


def render_step(step: OutlinedStep, outline: Outline, target: type[Target], *, wants_result: bool) -> StepSql:
    planned, masks = step.planned, outline.has_secrets
    if step.obstacle:
        raise NotKnownError(step.obstacle)
    arguments = {name: _argument(planned, argument) for name, argument in arguments_of(planned.action_type).items()}
    frame = Frame(planned.id, planned.step.on_failure == "warn", wants_result, masks, masks and step.may_use_secret)
    names = [f"{target.name}/{planned.step.action}.sql.j2", f"{planned.step.action}.sql.j2"]
    if planned.action_type.role is Role.DEPRECATE:
        frame.lacks_renewal, frame.command_param = _lacks_renewal(planned, outline), command_param(outline.runbook)
    aliases = {f"{name}_": value for name, value in arguments.items()}
    module = render_template(target, names, planned.action_type, **arguments | aliases | {"step": frame})
    if wants_result and not frame.gave_result:
        raise InexpressibleError("a later step uses its results, which its template does not give")
    body = [tidy(module), *frame.endings]
    if frame.uses_secret:
        # PostgreSQL's messages quote values, and psql cannot mask them.
        body = ["\\set VERBOSITY sqlstate", *body, "\\set VERBOSITY terse"]
    if planned.action_type.relies_on_fence:
        body.insert(0, ":dd_check_fences")

    frame.note(warns=False)
    macros = render_template(target, ["_macros.sql.j2"], step=frame)
    functions = arguments.get("function")
    checks = [macros.require_functions(functions.to("text[]"))] if isinstance(functions, Term) and functions else []
    checks = [tidy(check) for check in (*checks, getattr(module, "preflight", str)()) if tidy(check)]
    conditions = [sql for condition in planned.conditions if (sql := _condition(condition))]
    if any("dd_steps" in text for text in (*checks, *conditions)):
        body, checks = [*checks, *body], []
    text = "\n".join(body)
    if any(redact(each) != each for each in (text, *checks, *conditions)):
        raise InexpressibleError("it holds a password, which belongs in a parameter of type secret")
    return StepSql(
        _only_if(conditions, text, "Skipped: its condition is false."), [_only_if(conditions, c) for c in checks]
    )


def _lacks_renewal(step: PlannedStep, outline: Outline) -> Markup | None:
    commands = commands_after(step.id, [each.planned for each in outline.steps])
    try:
        due = [" and ".join(filter(None, map(_condition, command.conditions))) for command in commands]
    except InexpressibleError:
        return None  # The command's own step says why.
    if outline.runbook.leaves_changes or any(not sql or "dd_steps" in sql for sql in due):
        return None
    return Markup(f"({' or '.join(due) or 'false'}) is not true")


def _argument(step: PlannedStep, argument: Argument) -> Any:
    node = step.step.arguments.get(argument.name)
    kind = _SQL_TYPES.get(argument.kind, "text")
    try:
        value = argument.fill(node, step.scope, step.prefix)
    except UnavailableError:
        if argument.kind == "step":
            raise NotKnownError(f"its {argument.name} is not known") from None
        term = term_of_node(node, step.scope)
        return with_default(Term(term.to(kind).sql, kind, term.optional or term.type == "jsonb"), argument.default)
    return value if argument.kind in ("sql", "command") else Term.of(value).to(kind)


def _condition(condition: Condition) -> str:
    """Nothing for one that is known to hold."""
    try:
        condition.holds(None)
    except UnavailableError:
        if len(condition.template.pieces) > 1:
            raise NotKnownError("its condition mixes text and expressions") from None
        term = term_of(condition.template.expressions[0], condition.scope)
        if term.type not in ("text", "jsonb"):
            return term.truth()
        return f"({term.truth()} and lower({term.to('text').sql}) <> 'false')"
    return ""


def _only_if(conditions: list[str], body: str, otherwise: str = "") -> str:
    for sql in reversed(conditions):
        said = f"\\else\n\\echo {word(otherwise)}\n" if otherwise else ""
        body = f"select {sql} as due \\gset dd_\n\\if :dd_due\n{body}\n{said}\\endif"
    return body
