"""The whole script: its set-up, the checks made before anything is touched, and the steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from drydock.db.errors import InvalidInputError
from drydock.db.redaction import redact
from drydock.engine.actions.base import Role
from drydock.engine.actions.statements import SQL
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import Given
from drydock.engine.language.problems import RunbookError
from drydock.engine.language.values import as_text
from drydock.engine.planning.lint import example_plan, lint_plan
from drydock.engine.planning.plan import PlannedStep, step_path
from drydock.engine.planning.renewal import command_param, commands_after
from drydock.render.outline import Outline, make_outline
from drydock.render.printing import Position
from drydock.render.psql.setup import write_setup
from drydock.render.psql.steps import WARN, StepSql
from drydock.render.psql.terms import InexpressibleError, NotKnownError, one_line, word
from drydock.render.psql.values import condition_sql
from drydock.render.psql.writer import only_if
from drydock.targets.base import Target
from drydock.targets.model import Feature
from drydock.targets.queries import Unknown
from drydock.wording import listing

_UNDO_BY_HAND = "drydock run would now undo the run. By hand, undo the steps above, the last one first."


@dataclass(frozen=True)
class Section:
    at: Position
    sql: str = ""
    obstacle: str = ""
    """Why there is no SQL."""
    awaited: frozenset[str] = frozenset()
    """The parameters whose values might remove the obstacle."""
    preflight: tuple[str, ...] = ()

    @property
    def shown(self) -> PlannedStep:
        return self.at.step.shown

    @property
    def title(self) -> str:
        action = None if self.at.step.planned.ruled_out else self.at.step.action
        return one_line(redact((action or self.shown).describe()))


@dataclass(frozen=True)
class Script:
    runbook: Runbook
    target: type[Target]
    outline: Outline
    checks: list[Section]
    steps: list[Section]
    results: dict[str, Any]
    """A place for each result that a later step reads."""

    @cached_property
    def lacking(self) -> str:
        """Why the target cannot run this runbook at all, with or without Drydock."""
        for at in (each.at for each in self.steps if each.at.lacks and not each.at.step.planned.conditions):
            return f"Step {at.step.planned.id} cannot be done on {self.target.name}, which has no {at.lacks}."
        return ""

    @property
    def obstacles(self) -> list[Section]:
        return [section for section in (*self.checks, *self.steps) if section.obstacle]

    def text(self) -> str:
        """Refuses, rather than give a script that would leave a step out or stop behind its own fence."""
        if self.lacking:
            raise InvalidInputError(self.lacking, "Use a runbook without that step.")
        for section in self.obstacles:
            missing = sorted(name for name in section.awaited if name in self.outline.variables)
            raise InvalidInputError(
                f"Step {section.shown.id} cannot be written for psql: {section.obstacle}.",
                (f"Give {listing(missing)} with -p, or use" if missing else "Use") + " drydock run.",
            )
        before = [*(check for each in (*self.steps, *self.checks) for check in each.preflight), *self._of_the_whole()]
        sections = [*self._numbered("Check", self.checks), *self._numbered("Step", self.steps)]
        done = f"\\echo {word(f'{self.runbook.name} is done.')}"
        rest = "\n\n".join((*dict.fromkeys(filter(None, before)), *sections, done))
        return f"{write_setup(self.outline, self.target, self.results, rest)}\n\n{rest}\n"

    def _of_the_whole(self) -> Iterator[str]:
        """The target's own checks of the fences and the deprecations, which need more than one step to tell."""
        yield from (
            StepSql(each.at).judged(SQL["is_ready"], ":dd_require")
            for each in self.steps[:1]
            if not each.at.step.planned.ruled_out
        )
        due = [section.at for section in self.steps if not section.at.step.planned.ruled_out]
        fences = [step for at in due if at.fences_functions and "dd_steps" not in str((step := StepSql(at)).given)]
        deploys = any(at.role is Role.DEPLOY for at in due)
        if fences:
            lists = (
                f"case when {' and '.join(each.certain_conditions) or 'true'} then {each.given['function'].sql} end"
                for each in fences
            )
            then = ":dd_require" if deploys else WARN
            yield fences[0].judged(
                SQL["fence_is_whole"], then, function=Unknown(f"({' || '.join(lists)})", is_list=True)
            )
        for at in (at for at in due if at.role is Role.DEPRECATE and not self.runbook.leaves_changes):
            commands = commands_after(at.step.planned.id, [each.planned for each in self.outline.steps])
            follows = [" and ".join(filter(None, map(condition_sql, command.conditions))) for command in commands]
            step = StepSql(at)
            if all(follows) and "dd_steps" not in f"{follows} {step.conditions} {step.given}":
                option = f"-v {param}" if (param := command_param(self.runbook)) else None
                check = step.judged(SQL["workers_come_back"], ":dd_require", option=option, deploys=deploys)
                yield step.if_due(only_if(f"({' or '.join(follows)}) is not true" if follows else True, check))

    def _numbered(self, noun: str, sections: list[Section]) -> Iterator[str]:
        for number, section in enumerate(sections, 1):
            step = section.shown.step
            comments = [f"-- {one_line(redact(line))}" for line in (section.title, step.why) if line]
            heading = word(f"== {noun} {number} of {len(sections)}: {section.shown.id}")
            yield "\n".join((*comments, f"\\echo {heading}", section.sql))


def write_script(runbook: Runbook, given: Given, target: type[Target], *, for_page: bool = False) -> Script:
    """A step that has no SQL says why; `Script.text` then refuses."""
    # A page leaves out what is optional, and without its version it would retire nothing.
    versions_optional = Feature.VERSIONS not in target.features if for_page else not target.needs_version()
    if problems := lint_plan(example_plan(runbook, dict(given))):
        raise RunbookError(problems)
    for name in (name for name, value in given.items() if redact(as_text(value)) != as_text(value)):
        raise InvalidInputError(f"Parameter {name} holds a password.", f"Leave it out, and give psql: -v {name}=...")
    script = _write(runbook, given, target, versions_optional)
    # What SQL cannot work out from a variable may be known from the parameter's default.
    needed = {name for section in script.obstacles for name in section.awaited}
    defaults = {name: p.default for name, p in runbook.params.items() if name in needed and p.default is not None}
    return _write(runbook, defaults | dict(given), target, versions_optional) if defaults else script


def _write(runbook: Runbook, given: Given, target: type[Target], versions_optional: bool) -> Script:
    outline = make_outline(runbook, given, versions_optional=versions_optional)
    read = {
        (step.prefix, step_id)
        for step, expression in outline.expressions()
        if "steps" in expression.names
        for step_id in expression.steps or [""]
    }
    wanted = [s.planned.id for s in outline.steps if any(_is_read(s.planned.id, *each) for each in read)]
    checks = [_section(Position(step, outline, target), "", is_check=True) for step in outline.preflight]
    steps: list[Section] = []
    # Last first, so that a step notes only what a later one reads.
    for step in reversed(outline.steps):
        later = "".join(each.sql for each in steps)
        steps.insert(0, _section(Position(step, outline, target), later, wants_result=step.planned.id in wanted))
    return Script(runbook, target, outline, checks, steps, _nested(wanted))


def _section(at: Position, later: str, *, wants_result: bool = False, is_check: bool = False) -> Section:
    if at.step.planned.ruled_out:
        return Section(at, "\\echo 'Skipped: its condition is false.'")
    if at.lacks:
        reason = f"{at.target.name} has no {at.lacks}"
        return Section(at, f"\\echo {word(f'Not applicable: {reason}.')}") if is_check else Section(at, "", reason)
    try:
        body, preflight = StepSql(at, wants_result=wants_result).write(later)
    except InexpressibleError as error:
        awaited = at.step.names if isinstance(error, NotKnownError) else frozenset()
        return Section(at, obstacle=error.message, awaited=awaited)
    if at.step.planned.step.on_failure == "abort":
        body = f"\\set dd_advice {word(_UNDO_BY_HAND)}\n{body}\n\\set dd_advice ''"
    return Section(at, body, preflight=tuple(preflight))


def _is_read(step_id: str, prefix: str, read_id: str) -> bool:
    return step_id.startswith(prefix) and read_id in ("", step_path(step_id.removeprefix(prefix))[0])


def _nested(step_ids: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for step_id in step_ids:
        level = results
        for key in step_path(step_id):
            level = level.setdefault(key, {})
    return results
