"""What a worker's threads share."""

import functools
import math
import threading
from collections.abc import Callable

import uvloop

from drydock.queue.app import App
from drydock.queue.threads import Bell, start_thread
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.links import Links
from drydock.queue.worker.recording.pools import Pools
from drydock.queue.worker.recording.recorder import Recorder
from drydock.queue.worker.recording.transactions import JobTransaction
from drydock.queue.worker.running.deputy import Deputy
from drydock.queue.worker.running.hooks import Hooks
from drydock.queue.worker.running.runner import Runner
from drydock.queue.worker.running.subprocesses import SubprocessFailures
from drydock.queue.worker.running.tracing import Tracer
from drydock.queue.worker.settings import Identity, Settings
from drydock.queue.worker.shutdown import Shutdown


class Shared:
    def __init__(self, app: App, identity: Identity, settings: Settings, dsn: str, shutdown: Shutdown) -> None:
        self.app, self.identity, self.settings, self.shutdown = app, identity, settings, shutdown
        self.held: set[Claim] = set()
        """Every job from its claim until its outcome is recorded. These leases, and no others, are renewed."""
        self.beat_at = 0.0
        """When the last successful heartbeat was sent."""
        self.back_at = -math.inf
        """When heartbeats last began to succeed after failing. Infinite while they fail."""
        self.claim_now, self.beat_now = Bell(), Bell()
        self.closed = threading.Event()
        self.loop = uvloop.new_event_loop()
        self.links = links = Links(dsn, settings)
        self.claim_link, self.outcome_link, self.heartbeat_link = links.claims, links.outcomes, links.heartbeat
        self.pools = Pools(dsn, settings, links.make_room)
        self.open_transaction = functools.partial(JobTransaction, self.pools)
        self.hooks = Hooks(app, self.loop)
        self.recorder = Recorder(self.outcome_link, self.hooks, self.held, shutdown, self._on_recorded)
        self.deputy = Deputy(identity, settings, dsn)
        self.failures = SubprocessFailures(shutdown, self.recorder.add)
        self.runner = Runner(
            app.handlers, settings, self.loop, self.hooks, Tracer(identity, dsn), self.deputy,
            record=self.recorder.add, record_failure=self.failures.add,
            on_room=self.claim_now.ring, on_error=self._fail,
        )  # fmt: skip

    @property
    def trouble(self) -> str:
        """Why outcomes cannot be recorded, if they cannot. No job is claimed meanwhile."""
        return self.recorder.trouble.problem or self.pools.problem

    def start(self, name: str, body: Callable[[], object]) -> threading.Thread:
        return start_thread(name, body, self._fail)

    def close(self) -> None:
        self.closed.set()
        self.beat_now.ring()
        for part in (self.recorder, self.runner, self.hooks):
            part.stop()
        self.links.close()
        self.pools.close()
        self.deputy.close()

    def _on_recorded(self) -> None:
        if self.shutdown.reason:
            self.shutdown.bell.ring()
        elif not self.runner.will_report_room:
            # An outcome may have freed a group, a limit or a parent.
            self.claim_now.ring()

    def _fail(self, error: Exception) -> None:
        if not self.closed.is_set():
            self.shutdown.fail(error)
