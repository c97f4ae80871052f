"""Writes outcomes in batches, on a connection of its own so that this overlaps with claiming."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from drydock.db.errors import ConnectionLostError, DrydockError
from drydock.durations import format_duration
from drydock.queue import codec
from drydock.queue.job import COMPLETED, Action, Outcome
from drydock.queue.link import Link, RetryPacer, is_too_slow, is_transient, log
from drydock.queue.threads import Bell
from drydock.queue.worker.claim import GIVEN_BACK, UNCOMMITTED, Claim
from drydock.queue.worker.recording.outcomes import statement
from drydock.queue.worker.running.hooks import Hooks
from drydock.queue.worker.shutdown import Shutdown

_MOST_CHARACTERS = 8_000_000
_MOST_PUT_OFF = 10
"""More slow outcomes than this point to the database and not to their jobs, so claims stop."""
_LONGEST_PUT_OFF = 300.0
_SLOW = 2.0
_LIGHT_PAYLOAD = 300
# A missing privilege, function or table is no fault of a job's, and would meet every other job too.
_BROKEN_SET_UP = ("42501", "42883", "42P01")


class Recorder:
    def __init__(
        self, link: Link, hooks: Hooks, held: set[Claim], shutdown: Shutdown, on_recorded: Callable[[], None]
    ) -> None:
        self._link, self._hooks, self._held, self._shutdown = link, hooks, held, shutdown
        self._on_recorded = on_recorded
        self._bell = Bell()
        self._stopped = threading.Event()
        self.trouble = RetryPacer("record outcomes", longest_pause=1)
        self.pending: deque[Claim] = deque()
        self.batch_size = 1
        self._put_off: dict[Claim, tuple[float, float]] = {}
        """Outcomes that took too long by themselves: when each is tried again, and how long it was put off for."""

    def add(self, job: Claim) -> None:
        if job.recorded_status:
            # Its handler has committed the outcome.
            self._hooks.ended(job, job.recorded_status)
            self._held.discard(job)
            self._on_recorded()
            return
        if job.batch.payload_bytes > _LIGHT_PAYLOAD and not (self._hooks.in_use or (job.extra and job.extra.alone)):
            # A decoded payload that waits here costs memory, and the garbage collector's time. The handler's own
            # job is left whole, in case something still holds it. A suspect stays, since claims pause while it is held.
            whole, job = job, replace(job, payload=None)
            self._held.add(job)
            self._held.discard(whole)
        self.pending.append(job)
        self._bell.ring()

    def give_back(self, *jobs: Claim) -> None:
        """For jobs whose handlers have not started."""
        for job in jobs:
            job.outcome = GIVEN_BACK
            self.add(job)

    def run(self) -> None:
        while not self._stopped.is_set():
            due = self._next_due() if self._put_off else None
            if not (self.pending or due):
                self._bell.wait(0.1 if self._put_off else 60)
                continue
            for action, jobs in self._take().items():
                if action == "fail":
                    # So that a kill leaves no recorded failure without its line.
                    log.catch_up()
                self._record(action, jobs)
                self._held.difference_update(set(jobs).difference(self._put_off) if self._put_off else jobs)
            if due:
                self._try_again(due)
            self._on_recorded()

    def stop(self) -> None:
        self._stopped.set()
        self._bell.ring()

    def _put_off_one(self, job: Claim, pause: float) -> None:
        self._put_off[job] = monotonic() + pause, pause
        log.warning(
            "The outcome of %r cannot be recorded in time. The job stays running, other outcomes go first, and it is "
            "tried again in %s. Look in pg_stat_activity for an open transaction that holds its row, or raise "
            "--call-timeout.",
            job,
            format_duration(pause),
        )
        if len(self._put_off) <= _MOST_PUT_OFF:
            self.trouble.over()

    def _next_due(self) -> Claim | None:
        # A worker that is leaving cannot wait, and at the end there is no other outcome to hold up.
        is_last_chance = self._shutdown.reason and self._held.copy() <= self._put_off.keys()
        return next((job for job, (at, _) in self._put_off.items() if is_last_chance or at <= monotonic()), None)

    def _try_again(self, job: Claim) -> None:
        _, pause = self._put_off.pop(job)
        self._record((job.outcome or COMPLETED).action, [job], in_doubt=True, last_pause=pause)
        if job not in self._put_off:
            self._held.discard(job)

    def _take(self) -> dict[Action, list[Claim]]:
        taken: dict[Action, list[Claim]] = defaultdict(list)
        characters, later = 0, []
        for _ in range(min(len(self.pending), self.batch_size)):
            job = self.pending.popleft()
            outcome = job.outcome or COMPLETED
            if outcome.text:
                if characters and characters + len(outcome.text) > _MOST_CHARACTERS:
                    # Small outcomes go along with this batch, and do not wait behind every large one.
                    later.append(job)
                    continue
                characters += len(outcome.text)
            taken[outcome.action].append(job)
        self.pending.extendleft(reversed(later))
        return taken

    def _record(self, action: Action, jobs: list[Claim], in_doubt: bool = False, last_pause: float = 0) -> None:
        began = monotonic()
        try:
            answers = self._write(action, jobs, in_doubt)
        except DrydockError as refusal:
            if self._stopped.is_set():
                raise
            if len(jobs) > 1:
                # Halving would wait out the timeout again at each step.
                size = 1 if is_too_slow(refusal) else (len(jobs) + 1) // 2
                for start in range(0, len(jobs), size):
                    self._record(action, jobs[start : start + size], in_doubt or is_too_slow(refusal))
            elif is_too_slow(refusal):
                self._put_off_one(jobs[0], min(2 * max(last_pause, monotonic() - began), _LONGEST_PUT_OFF))
            else:
                self._fall_back(jobs[0], refusal)
            return
        for job, (answer, status, *retry_delay) in zip(jobs, answers, strict=True):
            if answer != "applied" and job.joined:
                # The claim is gone because the handler's own transaction has committed.
                job.outcome, status = job.joined
            elif answer == "applied" and action == "fail":
                [job.retry_delay] = retry_delay
                if job.outcome is UNCOMMITTED:
                    log.warning("%r failed. %s", job, UNCOMMITTED.text)
            if answer == "applied" or job.in_transaction:
                if self._hooks.in_use:
                    self._hooks.ended(job, status or "")
            elif action != "give_back":
                log.warning("The outcome of %r was not recorded: the job is no longer this worker's.", job)

    def _write(self, action: Action, jobs: list[Claim], reply_was_lost: bool) -> list[tuple[Any, ...]]:
        """Repeats after a lost reply, which the claim's token makes harmless."""
        query, params = statement(action, jobs)
        slow_tries = 0
        while True:
            began = monotonic()
            try:
                answers = self._link.call(query, params)
            except DrydockError as error:
                if not (is_transient(error) or getattr(error, "sqlstate", None) in _BROKEN_SET_UP):
                    self.trouble.over()
                    raise
                # A connection that was cut fails at once, and deserves a second try. A timeout does not.
                slow_tries += is_too_slow(error) * (2 if monotonic() - began > _SLOW else 1)
                if self._stopped.wait(self.trouble.pause_after(error)):
                    raise
                if slow_tries > 1:
                    # One job may be to blame, by its size or by a lock on its row.
                    raise
                reply_was_lost |= isinstance(error, ConnectionLostError)
                continue
            self.trouble.over()
            if reply_was_lost and all(row[0] != "applied" for row in answers):
                # The first try went through. Taking it so decides only the hooks and the log.
                return [("applied", *row[1:]) for row in answers]
            return answers

    def _fall_back(self, job: Claim, refusal: DrydockError) -> None:
        """The least that keeps a job from sticking. If this fails too, its lease runs out."""
        refused = job.outcome or COMPLETED
        log.error("The outcome of %r was refused. %s", job, refusal.message)
        if job.error is not _REFUSED and refused.action not in ("give_back", "interrupt"):
            text = codec.storable_text(f"The outcome could not be recorded. {refusal.message}", 500)
            # A handler that succeeded would do its work again only to be refused again.
            retry = refused.retry and refused.action != "complete"
            job.outcome, job.error = Outcome("fail", ascii(text)[1:-1], retry=retry), _REFUSED
            self._record("fail", [job])


_REFUSED = DrydockError("The database refused the job's outcome.")
