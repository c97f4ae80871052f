"""Looks at the live database before a run, changes nothing, and refuses what cannot work."""

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.engine.actions.base import Checking, Role
from drydock.engine.journal.session import Session
from drydock.engine.journal.subjects import require_free
from drydock.engine.planning.plan import Plan, PlannedStep
from drydock.engine.planning.renewal import command_param, commands_after
from drydock.engine.steps.context import Context
from drydock.engine.steps.operator import Preview, PreviewedStep
from drydock.targets.base import Target
from drydock.targets.model import Feature, function_subject
from drydock.targets.queries import DEFAULTS


def missing_feature(step_id: str, target: Target | type[Target], feature: Feature) -> InvalidInputError:
    return InvalidInputError(
        f"Step {step_id} cannot be done on {target.name}, which has no {feature}.",
        f"Nothing was changed. {target.without(feature)}",
    )


def run_preflight(session: Session, plan: Plan) -> Preview:
    with session.reading():
        ctx = Context(session)
        require_free(session.conn, ctx.target.name, plan.subjects())
        ctx.target.require(DEFAULTS["is_ready"], {})
        warnings = []
        for step, action in plan.known_actions():
            for feature in sorted(action.needs() - ctx.target.features):
                raise missing_feature(step.id, ctx.target, feature)
            warnings += action.preflight(ctx)
        warnings += _review_fences(ctx, plan)
        _require_renewal(ctx, plan)
        for step in plan.preflight:
            warnings += _run_check(ctx, step)
        steps = tuple(PreviewedStep(s.id, s.describe(), s.step.why, _state_now(ctx, s)) for s in plan.steps)
    runbook = plan.runbook
    return Preview(
        "run", runbook.name, runbook.summary, session.database, ctx.target.name, steps, tuple(dict.fromkeys(warnings))
    )


def _review_fences(ctx: Context, plan: Plan) -> list[str]:
    actions = [action for _, action in plan.known_actions()]
    writes = [each for action in actions for each in action.writes().items()]
    fenced = sorted({setting.name for setting, value in writes if setting.field == "enabled" and not value})
    return ctx.target.review_fence(fenced, deploys=_deploys(plan)) if fenced else []


def _require_renewal(ctx: Context, plan: Plan) -> None:
    """A runbook that says it leaves changes may mean to leave no worker."""
    names = [
        subject.removeprefix(function_subject(""))
        for step, action in plan.known_actions()
        if action.role is Role.DEPRECATE and not commands_after(step.id, plan.steps)
        for subject in action.subjects()
    ]
    if names and not plan.runbook.leaves_changes:
        param = command_param(plan.runbook)
        values = {"function": names, "option": f"-p {param}" if param else None, "deploys": _deploys(plan)}
        ctx.target.require(DEFAULTS["workers_come_back"], values)


def _deploys(plan: Plan) -> bool:
    return any(step.action_type.role is Role.DEPLOY for step in plan.steps if not step.ruled_out)


def _run_check(ctx: Context, step: PlannedStep) -> list[str]:
    if step.ruled_out:
        return []
    action = step.bind(None)
    assert isinstance(action, Checking)
    if lacking := sorted(action.needs() - ctx.target.features):
        return [f"The check {step.id} is not applicable: {ctx.target.name} has no {lacking[0]}."]
    warnings = action.preflight(ctx)
    check = action.check(ctx)
    if check.passed:
        return warnings
    finding = "\n  ".join((check.summary, *check.details))
    if step.step.on_failure == "warn":
        return [*warnings, finding]
    raise DrydockError(
        f"The preflight check {step.id} did not pass. {finding}", f"Nothing was changed. {step.step.if_wrong}".strip()
    )


def _state_now(ctx: Context, step: PlannedStep) -> str:
    if step.ruled_out:
        return "skipped: its condition is false"
    return step.action.preview(ctx) if step.action else ""
