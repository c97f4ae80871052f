"""Runs the application's hooks in order on one thread, where a slow one cannot cost a lease."""

import asyncio
import inspect
import queue
import time
from datetime import UTC, datetime, timedelta

from drydock.queue import codec
from drydock.queue.app import App, Event, EventName, check_has_run
from drydock.queue.job import COMPLETED
from drydock.queue.link import log
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.running.event_loop import await_on

MOST_BACKLOG = 5000


class Hooks:
    def __init__(self, app: App, loop: asyncio.AbstractEventLoop) -> None:
        self._hooks, self._loop = app.hooks, loop
        self._events: queue.Queue[Event | None] = queue.Queue()
        self.in_use = bool(app.hooks)
        self._clock_offset = time.time() - time.monotonic()

    @property
    def backlog(self) -> int:
        return self._events.unfinished_tasks

    def fire(self, name: EventName, job: Claim) -> None:
        # Claiming pauses while the backlog is full, which bounds every event but this one.
        if name in self._hooks and (name != "heartbeat" or self.backlog < MOST_BACKLOG):
            claimed, started, ended = map(self._time_of_day, (job.batch.claimed_at, job.began_at, job.ended_at))
            delay = None
            if job.retry_delay is not None and job.outcome:
                # What the handler chose is exact; the database's figure has lost the time that the call took.
                delay = timedelta(seconds=job.retry_delay if job.outcome.delay is None else job.outcome.delay)
            self._events.put(Event(name, job, job.error, claimed, started, ended, delay))

    def ended(self, job: Claim, status: str) -> None:
        """After an outcome has been recorded, leaving the job in `status`."""
        action = (job.outcome or COMPLETED).action
        if action == "complete":
            self.fire("success", job)
        elif status == "cancelled" or job.stop_request == "cancelled":
            self.fire("cancellation", job)
        elif action == "reschedule":
            self.fire("success", job)
        elif action == "fail":
            self.fire("failure", job)
            if status:
                self.fire("death" if status == "dead" else "retry", job)

    def run(self) -> None:
        while event := self._events.get():
            for hook in self._hooks[event.name]:
                try:
                    if inspect.isawaitable(returned := hook(event)):
                        returned = await_on(self._loop, returned)
                    check_has_run(returned)
                except BaseException as error:
                    log.error("A %s hook failed for %r. %s", event.name, event.job, codec.describe_exception(error))
            self._events.task_done()

    def stop(self) -> None:
        self._events.put(None)

    def _time_of_day(self, moment: float) -> datetime | None:
        # The offset is kept until the clock is set, so that all of a job's events give the same times.
        if abs((offset := time.time() - time.monotonic()) - self._clock_offset) > 0.5:
            self._clock_offset = offset
        return datetime.fromtimestamp(moment + self._clock_offset, UTC) if moment else None
