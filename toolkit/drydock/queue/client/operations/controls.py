"""The queue as a whole: pauses, counts, maintenance, settings and access."""

from datetime import datetime, timedelta
from typing import Literal

import msgspec

from drydock.db.errors import InvalidInputError
from drydock.db.identity import current_actor
from drydock.queue.client.call import Call, Operation, column, each, interval, invoke, nothing, one, query, value
from drydock.queue.job import Duration
from drydock.wording import suggest

Access = Literal["producer", "worker", "operator"]

_QUEUES = """
    select c.*, q.changed_by, q.changed_at, q.reason
    from drydock.queue_counts($1) c left join drydock.queues q on q.queue = c.queue order by c.queue"""


class QueueSummary(msgspec.Struct, frozen=True):
    queue: str
    paused: bool
    ready: int
    scheduled: int
    running: int
    backoff: int
    throttled: int
    suspended: int
    dead: int
    completed: int
    """Only the recent ones."""
    oldest_ready_at: datetime | None
    changed_by: str | None
    changed_at: datetime | None
    reason: str | None


class Maintenance(msgspec.Struct, frozen=True):
    rescued: int
    pruned: int
    more: bool


class Settings(msgspec.Struct, frozen=True):
    """The one row of `drydock.settings`."""

    notify: bool
    max_enqueue_batch: int
    max_claim_batch: int
    max_claim_bytes: int
    max_page: int
    max_maintenance_batch: int
    max_payload_bytes: int
    max_result_bytes: int
    max_error_chars: int
    max_history: int
    max_crashes: int
    default_max_attempts: int
    default_backoff: timedelta
    max_backoff: timedelta
    claim_cap: timedelta
    completed_retention: timedelta
    cancelled_retention: timedelta
    dead_retention: timedelta | None
    worker_retention: timedelta
    queue_max_attempts: dict[str, int]
    """By queue, what takes the place of `default_max_attempts`."""


class Controls:
    @Operation
    def list_queues(self, *, completed_within: Duration = "1m") -> Call[list[QueueSummary]]:
        """Jobs by status, for each queue that has any or has ever been paused."""
        return Call(query(_QUEUES, completed_within=interval(completed_within, "completed_within")), each(QueueSummary))

    @Operation
    def pause_queue(self, queue: str, *, reason: str | None = None) -> Call[int]:
        """Once this returns, no job of the queue is claimed. Enqueueing goes on. Returns the new revision."""
        return _set_paused(queue, True, reason)

    @Operation
    def resume_queue(self, queue: str, *, reason: str | None = None) -> Call[int]:
        """Returns the new revision."""
        return _set_paused(queue, False, reason)

    @Operation
    def set_queue_max_attempts(self, queue: str, max_attempts: int | None) -> Call[None]:
        """The limit of the queue's new jobs that give none. None goes back to `default_max_attempts`."""
        return Call(invoke("set_queue_max_attempts", queue=queue, max_attempts=max_attempts), nothing)

    @Operation
    def rescue(self, *, limit: int | None = None) -> Call[int]:
        """End a batch of the claims whose lease or absolute cap has run out, and count them."""
        return Call(invoke("rescue", max_jobs=limit), value)

    @Operation
    def rescue_jobs(self, *, limit: int | None = None) -> Call[list[int]]:
        """`rescue`, answering with the ids."""
        return Call(invoke("rescue_jobs", max_jobs=limit), column)

    @Operation
    def prune_expired(self, *, limit: int | None = None) -> Call[int]:
        """Delete a batch of the finished jobs whose retention has run out, and count them."""
        return Call(invoke("prune_expired", max_jobs=limit), value)

    @Operation
    def maintain(self) -> Call[Maintenance]:
        """Rescue and prune, if that is due. Workers call it every second."""
        return Call(invoke("maintain"), one(Maintenance))

    @Operation
    def settle(self) -> Call[bool]:
        """Advance groups, trees and limits, as every claim does, and say whether more remains."""
        return Call(invoke("settle"), value)

    @Operation
    def settings(self) -> Call[Settings]:
        """The bounds and defaults, which all clients and workers share."""
        return Call(query("select * from drydock.settings"), one(Settings))

    @Operation
    def configure(self, /, **changes: bool | Duration | None) -> Call[Settings]:
        """Change settings, all or none, and return them."""
        stored = {name: _setting(name, given) for name, given in changes.items()}
        assignments = ", ".join(f"{name} = ${place}" for place, name in enumerate(stored, start=1))
        text = f"update drydock.settings set {assignments or 'notify = notify'} returning *"
        return Call(query(text, **stored), one(Settings))

    @Operation
    def grant_access(self, role: str, access: Access) -> Call[None]:
        """For the schema's owner: let an existing role act as a producer, a worker or an operator."""
        return Call(invoke("grant_access", role=role, access=access), nothing)


def _set_paused(queue: str, paused: bool, reason: str | None) -> Call[int]:
    return Call(invoke("set_queue_paused", queue=queue, paused=paused, actor=current_actor(), reason=reason), value)


def _setting(name: str, given: bool | Duration | None) -> object:
    kind = Settings.__annotations__.get(name)
    if kind is None:
        raise InvalidInputError(f"There is no setting {name!r}.", suggest(name, Settings.__struct_fields__, "setting"))
    if name == "queue_max_attempts":
        raise InvalidInputError(
            f"{name} is set for one queue at a time.",
            "Run: drydock queue attempts QUEUE N. A client has set_queue_max_attempts.",
        )
    try:
        stored = msgspec.convert(given if kind in (bool, int) else interval(given, name), kind, strict=False)
        if (kind is int and stored < 1) or (name in ("claim_cap", "worker_retention") and not stored):
            raise InvalidInputError(f"{name} must be more than 0.", "Nothing was changed.")
    except msgspec.ValidationError:
        wanted = "true or false" if kind is bool else "a whole number" if kind is int else "a duration"
        raise InvalidInputError(f"{name} is {given!r}, but must be {wanted}.", "Nothing was changed.") from None
    return stored
