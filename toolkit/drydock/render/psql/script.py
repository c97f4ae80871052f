"""The whole script: its set-up, the checks made before anything is touched, and the steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from drydock.db.errors import InvalidInputError
from drydock.db.redaction import redact
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import Given
from drydock.engine.language.problems import RunbookError
from drydock.engine.language.values import as_text
from drydock.engine.planning.lint import example_plan, lint_plan
from drydock.engine.planning.plan import PlannedStep, step_path
from drydock.render.psql.outline import Outline, OutlinedStep, make_outline
from drydock.render.psql.steps import Frame, render_step, render_template, tidy
from drydock.render.psql.terms import InexpressibleError, NotKnownError, one_line, word
from drydock.targets.base import Target
from drydock.targets.model import Feature
from drydock.wording import listing

_UNDO_BY_HAND = "drydock run would now undo the run. By hand, undo the steps above, the last one first."


@dataclass(frozen=True)
class Section:
    step: OutlinedStep
    sql: str = ""
    obstacle: str = ""
    """Why there is no SQL."""
    awaited: frozenset[str] = frozenset()
    """The parameters whose values might remove the obstacle."""
    preflight: tuple[str, ...] = ()

    @property
    def shown(self) -> PlannedStep:
        return self.step.shown

    @property
    def title(self) -> str:
        action = None if self.step.planned.ruled_out else self.step.action
        return one_line(redact((action or self.shown).describe()))


@dataclass(frozen=True)
class Script:
    runbook: Runbook
    target: type[Target]
    outline: Outline
    setup: str
    checks: list[Section]
    steps: list[Section]
    lacking: str
    """Why the target cannot run this runbook at all, with or without Drydock."""

    @property
    def obstacles(self) -> list[Section]:
        return [section for section in (*self.checks, *self.steps) if section.obstacle]

    @property
    def opening(self) -> str:
        """All that comes before the first step. It changes nothing."""
        checks = dict.fromkeys(check for section in (*self.checks, *self.steps) for check in section.preflight)
        return "\n\n".join((self.setup, *checks))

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
        sections = [*self._numbered("Check", self.checks), *self._numbered("Step", self.steps)]
        return "\n\n".join((self.opening, *sections, f"\\echo {word(f'{self.runbook.name} is done.')}")) + "\n"

    def _numbered(self, noun: str, sections: list[Section]) -> Iterator[str]:
        for number, section in enumerate(sections, 1):
            step = section.shown.step
            comments = [f"-- {one_line(redact(line))}" for line in (section.title, step.why) if line]
            heading = word(f"== {noun} {number} of {len(sections)}: {section.shown.id}")
            yield "\n".join((*comments, f"\\echo {heading}", section.sql))


def write_script(runbook: Runbook, given: Given, target: type[Target]) -> Script:
    """A step that has no SQL says why; `Script.text` then refuses."""
    if problems := lint_plan(example_plan(runbook, dict(given))):
        raise RunbookError(problems)
    for name in (name for name, value in given.items() if redact(as_text(value)) != as_text(value)):
        raise InvalidInputError(f"Parameter {name} holds a password.", f"Leave it out, and give psql: -v {name}=...")
    script = _write(runbook, given, target)
    # What SQL cannot work out from a variable may be known from the parameter's default.
    needed = {name for section in script.obstacles for name in section.awaited}
    defaults = {name: p.default for name, p in runbook.params.items() if name in needed and p.default is not None}
    return _write(runbook, defaults | dict(given), target) if defaults else script


def _write(runbook: Runbook, given: Given, target: type[Target]) -> Script:
    outline = make_outline(runbook, given, versions_optional=Feature.VERSIONS not in target.features)
    read = {
        (step.prefix, step_id)
        for step, expression in outline.expressions()
        if "steps" in expression.names
        for step_id in expression.steps or [""]
    }
    wanted = [s.planned.id for s in outline.steps if any(_is_read(s.planned.id, *each) for each in read)]
    lacking = (
        f"Step {step.planned.id} cannot be done on {target.name}, which has no {feature}."
        for step in outline.steps
        if (feature := _lacks(step, target)) and not step.planned.conditions
    )
    try:
        known = {"outline": outline, "name": target.name, "results": _nested(wanted), "step": Frame("setup")}
        setup = render_template(target, ["_setup.sql.j2"], **known)
    except InexpressibleError as error:
        setup = f"-- {error.message}"  # The target has no templates, so every step has this obstacle too.
    checks = [_section(step, outline, target, wants_result=False, is_check=True) for step in outline.preflight]
    steps = [_section(step, outline, target, wants_result=step.planned.id in wanted) for step in outline.steps]
    return Script(runbook, target, outline, tidy(setup), checks, steps, next(lacking, ""))


def _section(
    step: OutlinedStep, outline: Outline, target: type[Target], *, wants_result: bool, is_check: bool = False
) -> Section:
    if step.planned.ruled_out:
        return Section(step, "\\echo 'Skipped: its condition is false.'")
    if feature := _lacks(step, target):
        reason = f"{target.name} has no {feature}"
        return Section(step, f"\\echo {word(f'Not applicable: {reason}.')}") if is_check else Section(step, "", reason)
    try:
        rendered = render_step(step, outline, target, wants_result=wants_result)
    except InexpressibleError as error:
        awaited = step.names if isinstance(error, NotKnownError) else frozenset()
        return Section(step, obstacle=error.message, awaited=awaited)
    body = rendered.body
    if step.planned.step.on_failure == "abort":
        body = f"\\set dd_advice {word(_UNDO_BY_HAND)}\n{body}\n\\set dd_advice ''"
    return Section(step, body, preflight=tuple(rendered.preflight))


def _lacks(step: OutlinedStep, target: type[Target]) -> Feature | None:
    action = None if step.planned.ruled_out else step.action
    return min(action.needs() - target.features, default=None) if action else None


def _is_read(step_id: str, prefix: str, read_id: str) -> bool:
    return step_id.startswith(prefix) and read_id in ("", step_path(step_id.removeprefix(prefix))[0])


def _nested(step_ids: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for step_id in step_ids:
        level = results
        for key in step_path(step_id):
            level = level.setdefault(key, {})
    return results
