"""What a worker's threads share."""

import threading
import uuid
from collections.abc import Callable

import uvloop

from drydock.queue.app import App
from drydock.queue.link import Link
from drydock.queue.threads import Bell
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.hooks import Hooks
from drydock.queue.worker.recorder import Recorder
from drydock.queue.worker.runner import Runner
from drydock.queue.worker.settings import Settings
from drydock.queue.worker.transactions import Pools


class Parts:
    def __init__(
        self, worker_id: uuid.UUID, app: App, dsn: str, settings: Settings, on_error: Callable[[Exception], None]
    ) -> None:
        self.id, self.app, self.settings = worker_id, app, settings
        self.held: set[Claim] = set()
        """Every job from its claim until its outcome is recorded. These leases, and no others, are renewed."""
        self.claim_now, self.beat_now, self.look_now = Bell(), Bell(), Bell()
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
            record=self.recorder.add, on_room=self.claim_now.ring, on_error=on_error,
        )  # fmt: skip
        self.leaving = False

    def _on_recorded(self) -> None:
        # An outcome may have freed a group, a limit or a parent.
        (self.look_now if self.leaving else self.claim_now).ring()
