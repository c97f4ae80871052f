"""On some targets only a command brings new workers after deprecated ones. A run that has none is refused."""

from collections.abc import Sequence

from drydock.engine.actions.base import Role
from drydock.engine.actions.commands import Shell
from drydock.engine.language.model import Runbook
from drydock.engine.planning.plan import PlannedStep


def commands_after(step_id: str, steps: Sequence[PlannedStep]) -> list[PlannedStep]:
    """Those that may run."""
    later = steps[[step.id for step in steps].index(step_id) + 1 :]
    return [
        step
        for step in later
        if not step.ruled_out and (issubclass(step.action_type, Shell) or step.action_type.role is Role.DEPLOY)
    ]


def command_param(runbook: Runbook) -> str:
    """The parameter through which an operator can add a command, if the runbook has just one."""
    names = [name for name, param in runbook.params.items() if param.type == "command" and param.optional]
    return names[0] if len(names) == 1 else ""
