"""A worker's life: register, serve until there is a reason to leave, wind down."""

import contextlib
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import NoReturn, Unpack

from drydock.db.connect import resolve_dsn
from drydock.db.errors import ConfigurationError, DrydockError
from drydock.durations import format_duration
from drydock.phrases import count, listing
from drydock.queue import codec
from drydock.queue.app import App
from drydock.queue.link import log
from drydock.queue.listener import Listener
from drydock.queue.threads import start_thread, stop_signals
from drydock.queue.worker.claimer import Claimer
from drydock.queue.worker.heartbeat import Heartbeat, Identity
from drydock.queue.worker.loop import run_loop
from drydock.queue.worker.parts import Parts
from drydock.queue.worker.settings import Settings, Tuning, check_label, fresh_id, worker_name
from drydock.queue.worker.upkeep import keep_up

_TICK = 0.05
_LAST_WORDS = 1.5
"""Seconds for each closing step once the time is up: handlers to stop, outcomes to be written, the goodbye."""

_NEWS = {
    "active": "Claiming jobs.",
    "fenced": "{function} is disabled: claiming nothing until it is enabled.",
    "retired, fenced": "Version {version} is retired: claiming nothing, and exiting once {function} is enabled.",
}
_REASONS_TO_LEAVE = {
    "deprecated": "this worker is deprecated",
    "retired": "version {version} of {function} is retired, so it may not claim",
    "stopped": "the database has this worker as stopped",
}


class Worker:
    """One instance of a worker function. `run()` serves until SIGTERM, `stop()`, deprecation or retirement."""

    def __init__(
        self,
        app: App,
        *,
        function: str,
        version: str,
        queues: Sequence[str] = ("default",),
        name: str | None = None,
        dsn: str | None = None,
        listen_dsn: str | None = None,
        **tuning: Unpack[Tuning],
    ) -> None:
        if not app.handlers:
            raise ConfigurationError("The app has no handlers.", 'Add one with @app.job("kind").')
        served = [
            codec.check_text(queue, "A queue's name") for queue in ([queues] if isinstance(queues, str) else queues)
        ]
        self._app, self._settings, self._dsn = app, Settings.of(tuning), resolve_dsn(dsn)
        self._identity = Identity(
            worker_name(name), check_label(function, "function name"), check_label(version, "version label"), served
        )
        direct = listen_dsn or os.environ.get("DRYDOCK_LISTEN_DSN")
        self._listen_dsn = resolve_dsn(direct) if direct else None
        self._parts: Parts | None = None
        self._state = ""
        self._reason_to_leave = ""
        self._grace_ends = math.inf
        self._error: Exception | None = None
        self._started = self._signed_off = False
        self.id = fresh_id()

    def stop(self, reason: str = "it was asked to stop") -> None:
        """What SIGTERM does. Returns at once; safe from any thread and from a signal handler."""
        self._grace_ends = min(self._grace_ends, monotonic() + self._settings.grace)
        self._leave(reason)

    def run(self) -> None:
        """Serve, once. Raises DrydockError if it cannot start, or leaves for a reason that is a fault.

        Only the end of the process stops a `def` handler. So if one outlasts the grace period, this ends the process
        when called on the main thread; on any other it waits, and keeps the handler's lease.
        """
        if self._parts:
            raise ConfigurationError("This worker has already run.", "Make a new Worker.")
        parts = self._parts = Parts(self.id, self._app, self._dsn, self._settings, self._fail)
        self._heartbeat = Heartbeat(parts, self._identity, self._on_state)
        self._claimer = Claimer(parts, parts.claim_link, self._on_claim_state)
        self._listener = Listener(
            self._dsn, self._listen_dsn, ["drydock"], self._on_notify, self._on_listening, self._settings.call_timeout
        )
        self._loop_thread = start_thread(
            "loop", lambda: run_loop(parts.loop, parts.closed, parts.pools.close_async), self._fail
        )
        with stop_signals(self._on_signal) as owns_process:
            try:
                self._serve(parts, owns_process)
            finally:
                self._close(parts)
        if self._error:
            raise self._error

    def _serve(self, parts: Parts, owns_process: bool) -> None:
        starting = start_thread("start", self._register, self._fail)
        self._wait(parts, lambda: self._started or bool(self._reason_to_leave))
        busy = [starting] if self._reason_to_leave else [self._start_threads(parts)]
        self._wait(parts, lambda: bool(self._reason_to_leave))
        parts.leaving = True
        self._claimer.stop()
        parts.runner.give_back_unstarted()
        self._finish_handlers(parts, owns_process)
        abandoned = parts.runner.abandon(delay=3 * _LAST_WORDS)
        self._sign_off(parts, busy, deadline=monotonic() + _LAST_WORDS if abandoned else None)
        if abandoned:
            log.warning("Ending the process to stop %s.", listing(map(repr, abandoned)))
            _end_process(self._error)

    def _register(self) -> None:
        assert self._parts
        self._parts.claim_link.try_out(list(self._app.declarations.values()))
        self._heartbeat.register()
        who = self._identity
        log.info(
            "Worker %s (pid %d) is version %s of %s. Queues: %s. Kinds: %s.",
            who.name, os.getpid(), who.version, who.function, listing(who.queues), listing(self._app.handlers),
        )  # fmt: skip
        self._heartbeat.beat()
        self._started = True
        self._parts.look_now.ring()

    def _start_threads(self, parts: Parts) -> threading.Thread:
        """Returns the claimer's."""

        def leases_are_fresh() -> bool:
            return not parts.held or monotonic() - self._heartbeat.beat_at < self._settings.lease / 2

        start_thread("heartbeat", self._heartbeat.run, self._fail)
        start_thread("recorder", parts.recorder.run, self._fail)
        claiming = start_thread("claimer", self._claimer.run, self._fail)
        start_thread("listener", self._listener.run, self._fail)
        start_thread("upkeep", lambda: keep_up(parts, leases_are_fresh), self._fail)
        if parts.hooks.in_use:
            start_thread("hooks", parts.hooks.run, self._fail)
        return claiming

    def _finish_handlers(self, parts: Parts, owns_process: bool) -> None:
        runner = parts.runner

        def stopped() -> bool:
            return runner.runaways.issuperset(runner.running)

        if self._started:
            finishing = f" Finishing {count(len(runner.running), 'job')} first." if runner.running else ""
            log.info("Stopping: %s.%s", self._reason_to_leave, finishing)
        if not self._wait(parts, stopped, lambda: self._grace_ends):
            log.warning("The grace period is over: interrupting %s.", count(len(runner.running), "job"))
            runner.tell(runner.running, "shutdown")
            deadline = monotonic() + _LAST_WORDS
            self._wait(parts, stopped, lambda: deadline)
        if not owns_process:
            self._wait(parts, lambda: not runner.running)

    def _sign_off(self, parts: Parts, busy: list[threading.Thread], deadline: float | None) -> None:
        """Finished work is worth the rest of the grace period to record; a claim that may be under way is not."""
        soon = monotonic() + _LAST_WORDS

        def time_is_up() -> float:
            if deadline or self._grace_ends == math.inf:
                return deadline or math.inf
            return max(self._grace_ends, soon) if parts.held or parts.hooks.backlog else soon

        def settled() -> bool:
            return not (any(thread.is_alive() for thread in busy) or parts.held or parts.hooks.backlog)

        self._wait(parts, settled, time_is_up, tick=0.002)
        if parts.held:
            self._error = self._error or DrydockError(
                f"Exiting with the outcome of {count(len(parts.held), 'job')} not recorded.",
                f"They will run again once their lease ({format_duration(self._settings.lease)}) has run out.",
            )
        if self._started or not busy[0].is_alive():
            start_thread("goodbye", self._say_goodbye, self._fail).join(_LAST_WORDS)

    def _say_goodbye(self) -> None:
        assert self._parts
        self._signed_off = True
        # The first try may only discover that the connection has been lost.
        for _ in range(2 if self._started or not self._error else 0):
            with contextlib.suppress(DrydockError):
                self._parts.heartbeat_link.call("select drydock.stop_worker(%s)", (self.id,))
                return

    def _wait(
        self,
        parts: Parts,
        done: Callable[[], bool],
        deadline: Callable[[], float] = lambda: math.inf,
        tick: float = _TICK,
    ) -> bool:
        while not done():
            if (now := monotonic()) >= deadline():
                return False
            parts.runner.watch(now)
            if parts.runner.runaways and not self._error:
                self._fail(DrydockError("A handler ignored its timeout, so its job is dead and this worker has left."))
                continue
            parts.look_now.wait(tick)
        return True

    def _close(self, parts: Parts) -> None:
        parts.leaving = True
        parts.closed.set()
        parts.beat_now.ring()
        for part in (self._claimer, self._listener, parts.recorder, parts.runner, parts.hooks):
            part.stop()
        for closable in (parts.claim_link, parts.outcome_link, parts.heartbeat_link, parts.pools):
            closable.close()
        with contextlib.suppress(RuntimeError):  # The loop's thread may have seen `closed` first.
            parts.loop.call_soon_threadsafe(parts.loop.stop)
        self._loop_thread.join(_LAST_WORDS)

    def _leave(self, reason: str) -> None:
        self._reason_to_leave = self._reason_to_leave or reason
        if self._parts:
            self._parts.look_now.ring()

    def _fail(self, error: Exception) -> None:
        if self._parts and not self._parts.closed.is_set():
            self._error = self._error or error
            self.stop("it cannot go on")

    def _on_signal(self, number: signal.Signals) -> None:
        # Only a second Ctrl-C hurries: a wrapper that forwards SIGTERM often makes it arrive twice.
        if number == signal.SIGINT and self._grace_ends != math.inf:
            self._grace_ends = monotonic()
        self.stop(f"it received {number.name}")

    def _on_notify(self, _channel: str, payload: str) -> None:
        assert self._parts
        scope, _, subject = payload.partition(":")
        if scope == "q" and self._state == "active" and subject in self._identity.queues:
            self._parts.claim_now.ring()
        elif scope == "f" and subject == self._identity.function:
            self._parts.runner.give_back_unstarted()
            self._parts.claim_now.ring()
            self._parts.beat_now.ring()
        elif scope == "c" and subject == str(self.id):
            self._parts.beat_now.ring()

    def _on_listening(self) -> None:
        assert self._parts
        self._heartbeat.listening = self._listener.listening
        self._parts.claim_now.ring()
        self._parts.beat_now.ring()

    def _on_claim_state(self, state: str) -> None:
        """Only the heartbeat knows enough to act on these two."""
        assert self._parts
        if state not in ("retired", "unknown"):
            self._on_state(state)
        elif not self._state.startswith(state):
            self._parts.beat_now.ring()

    def _on_state(self, state: str) -> None:
        assert self._parts
        if state == self._state or self._signed_off:
            return
        self._state = state
        if state == "active":
            self._parts.claim_now.ring()
        else:
            self._parts.runner.give_back_unstarted()
        if state in _REASONS_TO_LEAVE:
            self._leave(_REASONS_TO_LEAVE[state].format_map(vars(self._identity)))
        elif not self._reason_to_leave:
            log.info("%s", _NEWS.get(state, state).format_map(vars(self._identity)))


def _end_process(error: Exception | None) -> NoReturn:
    """At once: a handler's job has been given back, and the usual exit could wait for threads that it started."""
    try:
        if error:
            log.error("%s", error)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        os._exit(1 if error else 0)
