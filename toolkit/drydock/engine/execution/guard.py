"""Checks again, just before a step that depends on them, that the run's fences are up and its drains still hold."""

from collections.abc import Sequence

from drydock.engine.actions.base import Checking, Role
from drydock.engine.actions.sql_actions import check_values, spell
from drydock.engine.journal.settings import Conflict, ConflictError
from drydock.engine.planning.fences import Done, Standing, standing_after
from drydock.engine.steps.context import NotStarted, StepContext
from drydock.engine.steps.events import Notice
from drydock.targets.model import Check
from drydock.wording import sentence


def require_fences_hold(ctx: StepContext, done: Sequence[Done]) -> None:
    standing = standing_after(done)
    if not standing.fences:
        return
    with ctx.session.reading():
        fenced = check_values(ctx, standing.fences)
        vouched = [name for step in ctx.done_steps(Role.DRAIN) for name in step.memo.get("vouched", ())]
        drained = [action.check(ctx).given(vouched) for _, action in standing.steps if isinstance(action, Checking)]
    _require(ctx, standing, [fenced], {"--changed overwrite": "To put the fence up again"})
    _require(ctx, standing, drained)
    _require_known_writers(ctx, standing)


def _require_known_writers(ctx: StepContext, standing: Standing) -> None:
    """A write to a fence that may be nobody's decision is asked about now, and not once the code has changed."""
    recorded = ctx.recorded()
    ours = [setting for setting in standing.fences if setting in recorded and not recorded[setting].released]
    with ctx.session.reading():
        readings = ctx.target.read(ours) if ours else {}
    conflicts = [
        Conflict(setting, found, recorded[setting].original)
        for setting, found in readings.items()
        if found.revision != recorded[setting].revision and found.value != recorded[setting].original
    ]
    if doubtful := [conflict for conflict in conflicts if conflict.may_be_nobodys]:
        raise ConflictError(doubtful)


def require_no_bypass(ctx: StepContext, done: Sequence[Done], step: Done) -> None:
    """Before a step that takes a fence down, on a target where a worker can get past one."""
    standing = standing_after(done)
    lifted = standing.fences.keys() - standing_after([*done, step]).fences.keys()
    functions = sorted(setting.name for setting in lifted if setting.field == "enabled")
    drains = {step_id for step_id, action in standing.steps if action.role is Role.DRAIN}
    ends = [record.finished_at for record in ctx.done_steps(Role.DRAIN) if record.id in drains and record.finished_at]
    if functions and ends:
        with ctx.session.reading():
            check = ctx.target.fence_held(functions, max(ends))
        _require(ctx, standing, [check])


def _require(
    ctx: StepContext, standing: Standing, checks: Sequence[Check], choices: dict[str, str] | None = None
) -> None:
    if broken := next((check for check in checks if not check.passed), None):
        step_ids = [step_id for step_id, _ in standing.steps]
        ctx.journal.rewind(step_ids)
        raise NotStarted(
            f"It was not started, because what it relies on is no longer so. {broken.summary}",
            broken.details,
            f"Resuming does these steps again first: {', '.join(step_ids)}.",
            choices,
        )


def put_fences_back(ctx: StepContext, done: Sequence[Done]) -> None:
    """For an undo, which a later step's restore, or someone else, may have left without them."""
    standing = standing_after(done)
    try:
        lifted = ctx.settings.write(standing.fences, f"to undo {ctx.step_id}")
    except ConflictError as error:
        raise ConflictError(error.conflicts, can_keep=False) from None
    if lifted:
        ctx.emit(Notice(sentence(f"for the undo of {ctx.step_id}, {spell(standing.fences, 'is again')}")))
    for _, action in standing.steps:
        if isinstance(action, Checking):
            action.await_pass(ctx)
