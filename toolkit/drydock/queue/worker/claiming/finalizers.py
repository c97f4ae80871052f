"""Reads claimed finalizers' child results a page at a time, so that large ones hold up no other job."""

from collections import deque
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import msgspec

from drydock.db.errors import DrydockError
from drydock.queue.job import ChildResult
from drydock.queue.link import is_too_slow, is_transient, log
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.shared import Shared

_PAGE = "select child_id, kind, status, result::text, error from drydock.child_results_after(%s, %s::bigint, 1000000)"
_MOST_TRIES = 3


@dataclass
class _Reading:
    job: Claim
    expected: int
    children: list[ChildResult] = field(default_factory=list)
    failed_tries: int = 0


class Finalizers:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._readings: deque[_Reading] = deque()

    def __len__(self) -> int:
        return len(self._readings)

    def set_aside(self, jobs: list[Claim]) -> list[Claim]:
        """Keeps the finalizers, and returns the other jobs."""
        found = [_Reading(job, job.extra.children) for job in jobs if job.extra and job.extra.children]
        self._readings.extend(found)
        return [job for job in jobs if not (job.extra and job.extra.children)] if found else jobs

    def read_on(self) -> None:
        """One page for each finalizer. Those that are then whole go to the runner."""
        for _ in range(len(self._readings)):
            reading = self._readings.popleft()
            if not self._read_page(reading):
                self._readings.append(reading)

    def give_back(self) -> None:
        while self._readings:
            self._shared.recorder.give_back(self._readings.popleft().job)

    def _read_page(self, reading: _Reading) -> bool:
        """Whether the job is no longer waiting here."""
        shared, job, children = self._shared, reading.job, reading.children
        if job.stop_request or job.batch.epoch != shared.runner.epoch or shared.shutdown.reason:
            shared.recorder.give_back(job)
            return True
        try:
            page = shared.claim_link.call(_PAGE, (job.id, children[-1].id if children else None))
        except DrydockError as error:
            return self._note_failure(reading, error)
        children.extend(_child(*row) for row in page)
        reading.failed_tries = 0
        if page and len(children) < reading.expected:
            return False
        if monotonic() - max(shared.beat_at, job.batch.claimed_at) > shared.settings.lease:
            # Its lease may have run out meanwhile.
            shared.recorder.give_back(job)
            return True
        # Its wait for a slot starts here.
        job.children, job.batch = children, replace(job.batch, claimed_at=monotonic())
        shared.runner.accept([job])
        return True

    def _note_failure(self, reading: _Reading, error: DrydockError) -> bool:
        job = reading.job
        if is_transient(error) and not is_too_slow(error):
            self._shared.recorder.give_back(job)
            return True
        reading.failed_tries += 1
        if reading.failed_tries < _MOST_TRIES:
            return False
        job.fail(f"The results of its children could not be read. {error.message}")
        log.error("%r failed. The results of its children could not be read. %s", job, error.message)
        job.error = error
        self._shared.recorder.add(job)
        return True


def _child(child_id: int, kind: str, status: str, encoded: str | None, error: str | None) -> ChildResult:
    result: Any = None
    try:
        result = msgspec.json.decode(encoded or "null")
    except (msgspec.DecodeError, RecursionError) as unreadable:
        error = f"The result cannot be read: {unreadable}"
    return ChildResult(child_id, kind, status, result, error)
