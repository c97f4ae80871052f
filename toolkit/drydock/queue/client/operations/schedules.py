"""Cron schedules. Workers fire them."""

from datetime import datetime, timedelta
from typing import Any, Unpack

import msgspec

from drydock.db.identity import current_actor
from drydock.queue.client.call import Call, Operation, each, interval, invoke, nothing, query, value
from drydock.queue.client.operations.specs import NO_PAYLOAD, JobOptions, lone_job
from drydock.queue.cron import CatchUp, Cron
from drydock.queue.job import Duration

_SCHEDULES = """
    select name, cron, timezone, job, catch_up, max_catch_up, grace, cursor_at, paused, revision, changed_by,
        changed_at, reason
    from drydock.schedules order by name"""


class Schedule(msgspec.Struct, frozen=True):
    name: str
    cron: str
    timezone: str
    job: dict[str, Any]
    catch_up: CatchUp
    max_catch_up: int
    grace: timedelta
    cursor_at: datetime
    """Every instant up to this one has been fired or skipped."""
    paused: bool
    revision: int
    changed_by: str | None
    changed_at: datetime | None
    reason: str | None

    @property
    def next_at(self) -> datetime | None:
        """The first instant that has not been dealt with. It lies in the past while no worker runs."""
        return None if self.paused else next(Cron(self.cron, self.timezone, stored=True).after(self.cursor_at), None)


class Tick(msgspec.Struct, frozen=True):
    instant: datetime
    job_id: int | None
    skipped: int
    """How many instants up to this one made no job."""


class Schedules:
    @Operation
    def declare_schedule(
        self,
        name: str,
        cron: str,
        kind: str,
        payload: object = NO_PAYLOAD,
        *,
        timezone: str = "UTC",
        catch_up: CatchUp = "latest",
        max_catch_up: int = 100,
        grace: Duration = "15s",
        **options: Unpack[JobOptions],
    ) -> Call[None]:
        """Create or update a schedule that enqueues this job. A paused one stays paused."""
        Cron(cron, timezone)
        job = lone_job({"kind": kind, "payload": payload, **options}, traced=False)
        statement = invoke(
            "declare_schedule", name=name, cron=cron, job=job, timezone=timezone, catch_up=catch_up,
            max_catch_up=max_catch_up, grace=interval(grace, "grace"),
        )  # fmt: skip
        return Call(statement, nothing)

    @Operation
    def list_schedules(self) -> Call[list[Schedule]]:
        """Every schedule, by name."""
        return Call(query(_SCHEDULES), each(Schedule))

    @Operation
    def schedule_ticks(self, name: str) -> Call[list[Tick]]:
        """What a schedule last fired and skipped, newest first. It keeps 1,000 ticks."""
        text = "select * from drydock.schedule_ticks where schedule = $1 order by instant desc"
        return Call(query(text, name=name), each(Tick))

    @Operation
    def pause_schedule(self, name: str, *, reason: str | None = None) -> Call[int]:
        """Instants that pass while it is paused never fire. Returns the new revision."""
        return _set_paused(name, True, reason)

    @Operation
    def resume_schedule(self, name: str, *, reason: str | None = None) -> Call[int]:
        """Go on from now. Returns the new revision."""
        return _set_paused(name, False, reason)

    @Operation
    def delete_schedule(self, name: str) -> Call[bool]:
        """False if there is none. Code that still declares it brings it back."""
        return Call(invoke("delete_schedule", name=name), value)


def _set_paused(name: str, paused: bool, reason: str | None) -> Call[int]:
    return Call(invoke("set_schedule_paused", name=name, paused=paused, actor=current_actor(), reason=reason), value)
