"""Claims jobs whenever there is room for them. The fence is in the claim itself; nothing here is trusted with it."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.queue.link import RetryPacer, is_too_slow
from drydock.queue.worker.claim import Batch, Claim, ids_and_tokens, unpack_claims
from drydock.queue.worker.claiming.finalizers import Finalizers
from drydock.queue.worker.claiming.suspects import Isolation
from drydock.queue.worker.running.hooks import MOST_BACKLOG
from drydock.queue.worker.shared import Shared

_CLAIM = "call drydock.claim_packed_and_commit($1, $2, $3, null, null, null, null, null, null)"
_BETWEEN_PAYLOADS = "\x1e"
_RELEASE = "select drydock.release_unheld(%s, %s::bigint[], %s::timestamptz, %s::bigint[]), clock_timestamp()"
_ANY_NUMBER = 2**31


class Claimer:
    def __init__(self, shared: Shared, on_state: Callable[[str], None]) -> None:
        self._shared, self._link, self._on_state = shared, shared.claim_link, on_state
        self._stopped = threading.Event()
        self._cursor: str | None = None
        self._job_bytes = 0.0
        self._undeclared = list(shared.app.declarations.values())
        self._failing_since = math.inf
        self._finalizers, self._isolation = Finalizers(shared), Isolation(shared, self._stopped.is_set)
        self._most = _ANY_NUMBER
        """It drops to one after a suspect, since they come in runs, and after a claim that took too long."""
        self._in_doubt = False
        """A claim may have committed without its reply arriving."""

    def run(self) -> None:
        shared = self._shared
        trouble = RetryPacer("claim", longest_pause=min(shared.settings.poll_interval, 1))
        while not self._stopped.is_set():
            try:
                pause = self._step()
            except DrydockError as error:
                if self._undeclared and isinstance(error, InvalidInputError):
                    raise
                if is_too_slow(error):
                    self._most = 1
                self._give_up_if_hopeless(error)
                self._stopped.wait(trouble.pause_after(error))
                continue
            trouble.over()
            self._failing_since = math.inf
            if pause and not self._finalizers:
                shared.claim_now.wait(pause)
        self._finalizers.give_back()
        while self._in_doubt:
            try:
                self._release_unheld()
            except DrydockError as error:
                if shared.closed.wait(trouble.pause_after(error)):
                    return

    def stop(self) -> None:
        self._stopped.set()
        self._shared.claim_now.ring()

    def _give_up_if_hopeless(self, error: DrydockError) -> None:
        """A worker that heartbeats but cannot claim would pass for a healthy one. In an outage it does neither."""
        settings, now = self._shared.settings, monotonic()
        is_outage = now - self._shared.beat_at > settings.heartbeat_interval + settings.heartbeat_timeout
        self._failing_since = now if is_outage else min(self._failing_since, now)
        if now - self._failing_since > 3 * settings.call_timeout + 2 * settings.heartbeat_interval:
            raise DrydockError(f"The database answers, but this worker cannot claim. {error.message}", error.remedy)

    def _step(self) -> float:
        """Returns how long to wait, unless woken, before the next step."""
        shared, poll_interval = self._shared, self._shared.settings.poll_interval
        self._finalizers.read_on()
        if self._in_doubt:
            self._release_unheld()
        if self._undeclared:
            return self._declare()
        if shared.trouble or shared.back_at == math.inf:
            # Work that cannot be recorded, or whose lease cannot be renewed, would only be done twice.
            return min(poll_interval, 0.05)
        if shared.hooks.backlog > MOST_BACKLOG:
            return 0.01
        if len(shared.recorder.pending) > shared.recorder.batch_size:
            return poll_interval
        # A finalizer that is being read has its slot kept.
        if (room := shared.runner.room(self._job_bytes) - len(self._finalizers)) <= 0:
            return poll_interval
        return min(self._claim(min(room, shared.recorder.batch_size, self._most)), poll_interval)

    def _declare(self) -> float:
        """Only a worker that may serve declares, so that old code restarting behind the fence overwrites nothing."""
        state, *_, wait = self._link.call_procedure(_CLAIM, (self._shared.identity.id, 0, None))
        self._on_state(state)
        while state == "active" and self._undeclared:
            self._link.call(*self._undeclared[0])
            del self._undeclared[0]
        return 0 if state == "active" else float(wait or 0) or self._shared.settings.poll_interval

    def _claim(self, wanted: int) -> float:
        shared = self._shared
        epoch, asked_at = shared.runner.epoch, monotonic()
        if shared.shutdown.reason:
            return math.inf
        self._in_doubt = True
        state, token, columns, payloads, cursor, wait = self._link.call_procedure(
            _CLAIM, (shared.identity.id, wanted, self._cursor)
        )
        self._cursor = cursor or None
        self._most = min(self._most * 4, _ANY_NUMBER)
        texts = payloads.split(_BETWEEN_PAYLOADS)
        size = len(payloads) / len(texts)
        batch = Batch(int(token or 0), monotonic(), epoch, shared.beat_now.ring, shared.open_transaction, size)
        jobs = unpack_claims(columns, texts, batch) if columns else []
        shared.held.update(jobs)
        self._in_doubt = False
        self._on_state(state)
        if batch.claimed_at - asked_at > shared.settings.lease:
            # This process was frozen, or the reply was; the jobs may be someone else's by now.
            shared.recorder.give_back(*jobs)
        elif jobs:
            self._job_bytes = size
            suspect = next((job for job in jobs if job.extra and job.extra.alone), None)
            if suspect and (seconds := self._allowance(suspect, jobs)):
                self._run_alone(suspect, jobs, seconds)
            else:
                self._start(jobs)
        return float(wait) if wait else math.inf

    def _start(self, jobs: list[Claim]) -> None:
        self._shared.runner.accept(self._finalizers.set_aside(jobs))

    def _allowance(self, suspect: Claim, jobs: list[Claim]) -> float:
        try:
            return self._isolation.allowance(suspect)
        except DrydockError:
            self._shared.recorder.give_back(*jobs)
            raise

    def _run_alone(self, suspect: Claim, jobs: list[Claim], seconds: float) -> None:
        """Keep other jobs out of the process, so that a further crash counts against the suspect only."""
        runner, recorder, self._most = self._shared.runner, self._shared.recorder, 1
        recorder.give_back(*(job for job in jobs if job is not suspect))
        if suspect.batch.epoch != runner.epoch:
            recorder.give_back(suspect)
            return
        self._finalizers.give_back()
        runner.give_back_unstarted()
        epoch = suspect.batch.epoch + 1

        def start() -> None:
            suspect.batch = replace(suspect.batch, claimed_at=monotonic(), epoch=epoch)
            self._start([suspect])
            while self._finalizers:
                self._finalizers.read_on()

        self._isolation.run(suspect, seconds, start, is_pointless=lambda: runner.epoch != epoch)

    def _release_unheld(self) -> None:
        """The first call only waits for the lost claim. Its time keeps the second harmless, however late it arrives."""
        worker, (ids, tokens) = self._shared.identity.id, ids_and_tokens(list(self._shared.held.copy()))
        [(_, now)] = self._link.call(_RELEASE, (worker, ids, "-infinity", tokens))
        self._link.call(_RELEASE, (worker, ids, now, tokens))
        self._in_doubt = False
