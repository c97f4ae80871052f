"""Starts handlers as slots come free: `async def` on one event loop, `def` on threads."""

import asyncio
import contextvars
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic

from drydock.queue.app import Handler
from drydock.queue.job import StopReason
from drydock.queue.link import log
from drydock.queue.threads import start_thread
from drydock.queue.worker.claim import GIVEN_BACK, Claim
from drydock.queue.worker.claiming.prefetch import HORIZON, LONGEST_WAIT, Prefetch
from drydock.queue.worker.running import verdict
from drydock.queue.worker.running.deputy import Deputy
from drydock.queue.worker.running.event_loop import await_on
from drydock.queue.worker.running.hooks import Hooks
from drydock.queue.worker.running.tracing import Tracer
from drydock.queue.worker.settings import Settings


class Runner:
    def __init__(
        self,
        handlers: dict[str, Handler],
        settings: Settings,
        loop: asyncio.AbstractEventLoop,
        hooks: Hooks,
        tracer: Tracer,
        deputy: Deputy,
        *,
        record: Callable[[Claim], None],
        record_failure: Callable[[Claim], None],
        on_room: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._handlers, self._settings, self._loop, self._hooks = handlers, settings, loop, hooks
        self._record, self._on_room, self._on_error = record, on_room, on_error
        self._tracer, self._deputy, self._record_failure = tracer, deputy, record_failure
        self._lock = threading.Lock()
        self._waiting: deque[Claim] = deque()
        self._running: set[Claim] = set()
        self._prefetch = Prefetch(settings.prefetch)
        self._report_room_at = -1
        self._for_threads: queue.SimpleQueue[Claim | None] = queue.SimpleQueue()
        self._threads = self._busy_threads = 0
        # Each job gets a copy, so that nothing one handler sets is seen by the next.
        self._context = contextvars.copy_context()
        self.epoch = 0
        self.runaways: set[Claim] = set()
        """Handlers that ignored their timeout. They keep their slots and leases until the process ends."""
        self.strays: set[Claim] = set()
        """Handlers that ignored the loss of their claims. Their jobs may be running elsewhere."""
        self._lost: dict[Claim, float] = {}
        """The running jobs whose claims are lost, and by when each handler must stop."""

    @property
    def running(self) -> list[Claim]:
        with self._lock:
            return list(self._running)

    @property
    def will_report_room(self) -> bool:
        return self._report_room_at >= 0

    def room(self, job_bytes: float) -> int:
        """How many jobs to claim now. After answering 0, it calls `on_room` when that changes."""
        with self._lock:
            ahead = self._prefetch.ahead(job_bytes)
            # Half at a time, so that the next claim is on its way before the handlers take the interpreter's lock.
            room = self._settings.concurrency - len(self._running) + min(ahead - len(self._waiting), (ahead + 1) // 2)
            # The next claim could bring back the very job that a lost handler is still running.
            if room > 0 and len(self._waiting) <= ahead // 2 and not self._lost:
                return room
            self._report_room_at = ahead // 2
            return 0

    def accept(self, jobs: list[Claim]) -> None:
        with self._lock:
            self._waiting.extend(jobs)
            self._deputy.note_waiting(self._waiting, now := monotonic())
            self._fill(now, on_loop=False)

    def give_back_unstarted(self) -> None:
        """Also covers the jobs of a claim that is on its way, and those in line for the event loop."""
        with self._lock:
            self.epoch += 1
            self._fill(monotonic(), on_loop=False)

    def tell(self, jobs: Iterable[Claim], reason: StopReason) -> None:
        """Ask handlers to stop. Those that have not started never will."""
        for job in jobs:
            if job.stop_request is None or (reason == "timeout" and not job.stop_by):
                job.stop_request = reason
                self._loop.call_soon_threadsafe(_cancel, job)

    def note_claim(self, job: Claim, is_lost: bool) -> None:
        """A claim that was taken for lost during a long outage may turn out to be held."""
        with self._lock:
            if not is_lost:
                self._lost.pop(job, None)
            elif job in self._running:
                self._lost.setdefault(job, monotonic() + self._settings.stop_patience)

    def watch(self, now: float) -> None:
        """Give back what has waited too long for a slot, and give up on handlers that do not stop when they must."""
        with self._lock:
            self._fill(now, on_loop=False)
            for job, stop_by in self._lost.items():
                if not job.started_at or job.in_transaction or self._is_waiting_to_be_told(job):
                    self._lost[job] = now + self._settings.stop_patience
                elif now > stop_by and job not in self.strays:
                    self.strays.add(job)
                    log.error("%r has lost its claim and goes on. Only ending this process can stop it.", job)
        for job in self.running:
            timeout = self._handlers[job.kind].timeout
            if timeout is None or not job.started_at or job.recorded_status or job in self.runaways:
                continue
            if not job.stop_by and now > job.started_at + timeout:
                self.tell([job], "timeout")
                job.stop_by = now + self._settings.stop_patience
            elif job.stop_by and self._is_waiting_to_be_told(job):
                job.stop_by = now + self._settings.stop_patience
            elif job.stop_by and now > job.stop_by:
                self._give_up_on(job)

    def abandon(self, delay: float) -> list[Claim]:
        """Record an outcome for each handler that is still running. The process must end within `delay`."""
        with self._lock:
            abandoned, self._running, self._lost = self._running, set(), {}
        for job in abandoned:
            job.ended_at = monotonic()
            if not job.recorded_status:
                if job in self.runaways:
                    job.outcome = verdict.runaway(job, self._handlers[job.kind], is_running=True)
                else:
                    job.outcome = verdict.unstoppable(delay)
            self._record(job)
        return list(abandoned)

    def stop(self) -> None:
        for _ in range(self._threads):
            self._for_threads.put(None)

    def _is_waiting_to_be_told(self, job: Claim) -> bool:
        """Another handler is blocking the event loop, so this one has not had its chance to stop."""
        return bool(job.task) and not job.was_told and asyncio.current_task(self._loop) is not job.task

    def _give_up_on(self, job: Claim) -> None:
        with self._lock:
            if job in self._running:
                self.runaways.add(job)
                log.error("%r ignores its timeout. Only ending this process can stop it.", job)

    def _fill(self, now: float, on_loop: bool) -> None:
        """Called with the lock held."""
        waiting, running = self._waiting, self._running
        while waiting:
            job = waiting[0]
            must_go_back = job.batch.epoch != self.epoch or now - job.batch.claimed_at > LONGEST_WAIT
            if not must_go_back and len(running) >= self._settings.concurrency:
                break
            waiting.popleft()
            self._deputy.waiting_count[0] = len(waiting)
            if must_go_back:
                job.outcome = GIVEN_BACK
                self._record(job)
            else:
                running.add(job)
                if not self._handlers[job.kind].is_async:
                    self._hand_to_thread(job)
                elif on_loop:
                    self._start_task(job)
                else:
                    self._loop.call_soon_threadsafe(self._start_task, job)
        if len(waiting) <= self._report_room_at and len(running) < self._settings.concurrency + self._report_room_at:
            self._report_room_at = -1
            self._on_room()

    def _start_task(self, job: Claim) -> None:
        self._loop.create_task(self._run_async(job), context=self._context.copy())

    def _hand_to_thread(self, job: Claim) -> None:
        self._for_threads.put(job)
        self._busy_threads += 1
        if self._busy_threads > self._threads:
            self._threads += 1
            start_thread("handler", self._serve, self._on_error)

    def _serve(self) -> None:
        while job := self._for_threads.get():
            self._context.copy().run(self._run_sync, job)

    def _prepare(self, job: Claim, handler: Handler) -> bool:
        """The last look before the handler starts. If it must not, this sets the outcome."""
        # A process that was frozen meanwhile may have lost the job, and a deploy may have followed.
        is_stale = monotonic() - job.batch.claimed_at > self._settings.lease
        if job.stop_request or job.batch.epoch != self.epoch or is_stale:
            job.outcome = GIVEN_BACK
            return False
        try:
            job.payload = handler.decode(job.payload)
        except BaseException as error:
            job.outcome = verdict.refuse_payload(job, error)
            return False
        job.started_at = monotonic()
        if handler.timeout:
            self._deputy.start_timer(job, handler.timeout)
        if self._hooks.in_use:
            job.began_at = job.started_at
            self._hooks.fire("claim", job)
        return True

    async def _run_async(self, job: Claim) -> None:
        handler = self._handlers[job.kind]
        result = error = None
        if self._prepare(job, handler):
            job.task = asyncio.current_task()
            try:
                if job.extra and job.extra.traceparent:
                    with self._tracer.span(job, job.extra):
                        result = await handler.start(job)
                else:
                    result = await handler.start(job)
            except BaseException as raised:
                error = raised
            job.task = None
        self._finish(job, handler, result, error, on_loop=True)

    def _run_sync(self, job: Claim) -> None:
        handler = self._handlers[job.kind]
        result = error = None
        if self._prepare(job, handler):
            try:
                if job.extra and job.extra.traceparent:
                    with self._tracer.span(job, job.extra):
                        result = handler.run(job, self._wait)
                else:
                    result = handler.run(job, self._wait)
            except BaseException as raised:
                error = raised
        self._finish(job, handler, result, error, on_loop=False)

    def _wait(self, job: Claim, call: Awaitable[object]) -> object:
        return await_on(self._loop, _cancellably(job, call))

    def _finish(self, job: Claim, handler: Handler, result: object, error: BaseException | None, on_loop: bool) -> None:
        job.ended_at = now = monotonic()
        has_failed = False
        if job.started_at and handler.timeout:
            self._deputy.stop_timer(job)
            if now > job.started_at + handler.timeout:
                job.stop_request = "timeout"
        if job.started_at and (result is not None or error is not None or job.outcome or job.stop_request):
            job.outcome = verdict.decide(job, handler, result, error)
            has_failed = bool(job.outcome and job.outcome.action == "fail" and not job.stop_request)
        with self._lock:
            self._busy_threads -= not handler.is_async
            if job not in self._running:
                return
            self._running.remove(job)
            if self._lost:
                self._lost.pop(job, None)
            if self.runaways and job in self.runaways and not job.recorded_status:
                job.outcome = verdict.runaway(job, handler, is_running=False)
            self._prefetch.quick_jobs += now - job.started_at < HORIZON
            (self._record_failure if has_failed and not job.recorded_status else self._record)(job)
            self._fill(now, on_loop)


def _cancel(job: Claim) -> None:
    if job.task:
        job.was_told = True
        job.task.cancel()


async def _cancellably(job: Claim, call: Awaitable[object]) -> object:
    job.task = asyncio.current_task()
    try:
        return await call
    finally:
        job.task = None
