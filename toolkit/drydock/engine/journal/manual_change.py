"""An operator's own change to a setting, outside any run."""

from dataclasses import dataclass

from drydock.db.identity import current_actor
from drydock.engine.journal.session import Session
from drydock.engine.language.values import to_text
from drydock.targets.model import Setting, Value


@dataclass(frozen=True)
class ManualChange:
    setting: Setting
    before: Value
    after: Value
    held_by_run: int | None
    """The open run that has recorded this subject, and that will now ask before it restores it."""


def change_setting(session: Session, setting: Setting, value: Value, reason: str) -> ManualChange:
    """Writes even an unchanged value: disabling a fenced function says that it must stay so after the run."""
    with session.conn.transaction():
        target = session.target
        before = target.read([setting], lock=True)[setting].value
        target.write({setting: value}, current_actor(), to_text(reason))
        runs = session.history.runs(only_open=True)
    holder = next((run.id for run in runs if run.target == target.name and setting.subject in run.subjects), None)
    return ManualChange(setting, before, value, holder)
