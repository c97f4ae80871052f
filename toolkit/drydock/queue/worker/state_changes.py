"""What the worker does on hearing its state, from a claim, a heartbeat or a notification."""

from drydock.queue.link import log
from drydock.queue.worker.shared import Shared

RETIRED_AND_FENCED = "retired and fenced"

_NEWS = {
    "active": "Claiming jobs.",
    "fenced": "{function} is disabled: claiming nothing until it is enabled.",
    RETIRED_AND_FENCED: "Version {version} is retired: claiming nothing, and exiting once {function} is enabled.",
}
_REASONS_TO_LEAVE = {
    "deprecated": "this worker is deprecated",
    "retired": "version {version} of {function} is retired, so it may not claim",
    "stopped": "the database has this worker as stopped",
}


class StateChanges:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._identity = shared, shared.identity
        self._state = ""

    def on_notify(self, payload: str) -> None:
        shared = self._shared
        scope, _, subject = payload.partition(":")
        if scope == "q" and self._state == "active" and subject in self._identity.queues:
            shared.claim_now.ring()
        elif (scope == "f" and subject == self._identity.function) or (
            scope == "p" and subject in self._identity.queues
        ):
            # Without waiting to learn what changed: giving back for nothing is cheap, and rare.
            shared.runner.give_back_unstarted()
            self.check_now()
        elif scope == "c" and subject == str(self._identity.id):
            shared.beat_now.ring()

    def check_now(self) -> None:
        self._shared.claim_now.ring()
        self._shared.beat_now.ring()

    def on_claim(self, state: str) -> None:
        if state not in ("retired", "unknown"):
            self.on_state(state)
        elif not self._state.startswith(state):
            # Only the heartbeat knows enough to act on these two.
            self._shared.beat_now.ring()

    def on_state(self, state: str) -> None:
        shared = self._shared
        if state == self._state:
            return
        self._state = state
        if state == "active":
            shared.claim_now.ring()
        else:
            shared.runner.give_back_unstarted()
        if state in _REASONS_TO_LEAVE:
            shared.shutdown.when_done(_REASONS_TO_LEAVE[state].format_map(vars(self._identity)))
        elif not shared.shutdown.reason:
            log.info("%s", _NEWS.get(state, state).format_map(vars(self._identity)))
