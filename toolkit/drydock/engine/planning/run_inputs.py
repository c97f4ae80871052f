"""Plans a run from what an operator gave, and plans it again from what the journal kept."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from drydock.db.errors import InvalidInputError
from drydock.db.redaction import mark_withheld, redact_values
from drydock.engine.journal.reading import Recipe, Run
from drydock.engine.language.arguments import arguments_of, templates_in
from drydock.engine.language.document import read_text
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import Given, resolve_params
from drydock.engine.language.problems import RunbookError
from drydock.engine.language.templates import Unavailable
from drydock.engine.language.values import as_text
from drydock.engine.planning.loader import load_runbook, source_path
from drydock.engine.planning.plan import Plan, make_plan
from drydock.engine.planning.preflight import missing_feature
from drydock.processes.launch import folder_as_named
from drydock.targets.base import Target
from drydock.targets.model import Feature


def plan_for(runbook: Runbook, given: Given, target: type[Target] | Target) -> Plan:
    versions_optional = not target.needs_version()
    params = resolve_params(runbook, given, versions_optional=versions_optional)
    plan = make_plan(runbook, params, versions_optional=versions_optional)
    left_out = {name for name, param in runbook.params.items() if param.type == "version" and params[name] is None}
    for step in plan.steps if versions_optional else ():
        for name, argument in arguments_of(step.action_type).items():
            used = {
                each.source for template in templates_in(step.step.arguments.get(name)) for each in template.expressions
            }
            if argument.required and argument.kind == "text" and not argument.nullable and used & left_out:
                if Feature.VERSIONS in target.features:
                    raise InvalidInputError(
                        f"Step {step.id} needs workers that carry version labels.",
                        f"Nothing was changed. Add: -p {min(used & left_out)}=VERSION",
                    )
                raise missing_feature(step.id, target, Feature.VERSIONS)
    return plan


def require_secrets(plan: Plan) -> None:
    for scope in (plan.params, *(step.scope for step in plan.steps if not step.ruled_out)):
        for missing in (value for value in scope.values() if isinstance(value, Unavailable)):
            raise InvalidInputError(missing.message, missing.remedy)


def pin_params(plan: Plan, target: Target) -> dict[str, object]:
    """The parameters as text that means the same on another day and in another folder. Secrets are left out."""
    pinned: dict[str, object] = {}
    for name, param in plan.runbook.params.items():
        value = plan.params[name]
        if param.type == "secret" or value in (None, []):
            continue
        texts = [as_text(item) for item in (value if param.many else [value])]
        if param.type == "function":
            texts = target.expand_functions(texts)
        pinned[name] = texts[0] if len(texts) == 1 else texts
    return pinned


def make_recipe(runbook: Runbook, pinned: Given) -> Recipe:
    recipe = Recipe(runbook.origin, runbook.digest, runbook.sources, {}, [], folder_as_named())
    return with_params(recipe, pinned)


def with_params(recipe: Recipe, given: Given) -> Recipe:
    masked = [name for name, value in given.items() if redact_values(value) != value]
    withheld = [name for name in recipe.withheld if name not in given] + masked
    return replace(recipe, params=recipe.params | dict(given), withheld=withheld)


def runbook_to_resume(run: Run, recipe: Recipe, as_recorded: bool) -> Runbook:
    """The file here, if it is unchanged. On a machine without it, the journal's copy."""
    if unchanged := _unchanged_file(recipe):
        return unchanged
    if source_path(recipe.origin).exists() and not as_recorded:
        raise InvalidInputError(
            f"The runbook {recipe.origin} has been edited since run {run.id} started, so nothing was changed.",
            f"Put the file back, or go on under the journal's copy: drydock resume {run.id} --as-recorded\n"
            f"Or undo the run: drydock abort {run.id}",
        )
    recorded = load_runbook(recipe.origin, recipe.sources)
    if recorded.digest != recipe.digest:
        raise InvalidInputError(
            f"The runbook of run {run.id} holds a password, so the journal has no usable copy of it.",
            f"Resume where {recipe.origin} is as it was, or undo the run: drydock abort {run.id}",
        )
    return recorded


def runbook_to_abort(recipe: Recipe) -> Runbook | None:
    """None if even the journal's copy does not load here, as when it uses another package's action."""
    try:
        runbook = _unchanged_file(recipe) or load_runbook(recipe.origin, recipe.sources)
        if runbook.digest != recipe.digest:
            return load_runbook(recipe.origin, mark_withheld(recipe.sources))
        return runbook
    except RunbookError:
        return None


def _unchanged_file(recipe: Recipe) -> Runbook | None:
    """A shipped runbook that an upgrade of Drydock has changed is no edit: the run goes on under the journal's copy."""
    with suppress(InvalidInputError):
        if (runbook := load_runbook(recipe.origin)).digest == recipe.digest:
            return runbook
        own = {origin: read_text(Path(origin)) for origin in recipe.sources if Path(origin).is_absolute()}
        if (runbook := load_runbook(recipe.origin, {**recipe.sources, **own})).digest == recipe.digest:
            return runbook
    return None


def replan(runbook: Runbook, recipe: Recipe, changes: Given, target: Target) -> Plan:
    """Only what cannot alter the subjects or the steps may be changed on the way."""
    for name in changes.keys() & runbook.params.keys():
        if runbook.params[name].type not in ("duration", "command") and name not in recipe.withheld:
            raise InvalidInputError(
                f"Parameter {name} cannot be changed in an open run; only durations and commands can.",
                "Abort the run and start another.",
            )
    withheld = {
        name: Unavailable(f"Parameter {name} held a password, so it was not stored.", f"Give it again: -p {name}=...")
        for name in recipe.withheld
    }
    return plan_for(runbook, recipe.params | withheld | dict(changes), target)
