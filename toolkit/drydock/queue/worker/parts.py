"""What a worker's threads share."""

import math
import threading
from collections.abc import Callable

import uvloop

from drydock.queue.app import App
from drydock.queue.link import Link
from drydock.queue.threads import Bell, start_thread
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.departure import Departure
from drydock.queue.worker.hooks import Hooks
from drydock.queue.worker.recorder import Recorder
from drydock.queue.worker.runner import Runner
from drydock.queue.worker.settings import Identity, Settings
from drydock.queue.worker.transactions import Pools


class Parts:
    def __init__(self, app: App, identity: Identity, settings: Settings, dsn: str, departure: Departure) -> None:
        self.app, self.identity, self.settings, self.departure = app, identity, settings, departure
        self.held: set[Claim] = set()
        """Every job from its claim until its outcome is recorded. These leases, and no others, are renewed."""
        self.beat_at = 0.0
        """When the last successful heartbeat was sent."""
        self.back_at = -math.inf
        """When heartbeats last began to succeed after failing. Infinite while they fail."""
        self.claim_now, self.beat_now = Bell(), Bell()
        self.closed = threading.Event()
        self.loop = uvloop.new_event_loop()
        self.claim_link = Link(dsn, "claims", settings.call_timeout)
        self.outcome_link = Link(dsn, "outcomes", settings.call_timeout)
        self.heartbeat_link = Link(dsn, "heartbeat", settings.heartbeat_timeout)
        self.pools = Pools(dsn, settings)
        self.hooks = Hooks(app, self.loop)
        self.recorder = Recorder(self.outcome_link, self.hooks, self.held, self._on_recorded)
        self.runner = Runner(
            app.handlers, settings, self.loop, self.hooks,
            record=self.recorder.add, on_room=self.claim_now.ring, on_error=self._fail,
        )  # fmt: skip

    def start(self, name: str, body: Callable[[], object]) -> threading.Thread:
        return start_thread(name, body, self._fail)

    def close(self) -> None:
        self.closed.set()
        self.beat_now.ring()
        for part in (self.recorder, self.runner, self.hooks):
            part.stop()
        for closable in (self.claim_link, self.outcome_link, self.heartbeat_link, self.pools):
            closable.close()

    def _fail(self, error: Exception) -> None:
        if not self.closed.is_set():
            self.departure.fail(error)

    def _on_recorded(self) -> None:
        # An outcome may have freed a group, a limit or a parent.
        (self.departure.bell if self.departure.reason else self.claim_now).ring()
