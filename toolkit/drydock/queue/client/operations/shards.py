"""Windows of a queue's scheduled jobs, each with one leased owner."""

from datetime import datetime
from typing import Literal, Unpack
from uuid import UUID

import msgspec

from drydock.queue.client.call import AnyConnection, Call, Operation, Rows, each, invoke, maybe, query, value
from drydock.queue.client.operations.claims import ClaimedJob, claimed_job
from drydock.queue.client.operations.specs import NO_PAYLOAD, JobOptions, lone_job


class Shard(msgspec.Struct, frozen=True):
    id: int
    queue: str
    starts_at: datetime
    ends_at: datetime
    closed_at: datetime | None
    owner: UUID | None
    lease_expires_at: datetime | None
    jobs: int
    """Those that have not finished, the running ones included."""
    running: int


class DueJob(msgspec.Struct, frozen=True):
    id: int
    kind: str
    run_at: datetime
    attempt: int


class ShardAttempt(msgspec.Struct, frozen=True):
    outcome: Literal["applied", "not_found", "ownership_lost", "blocked"]
    """Blocked by a fence, a pause, a limit, or a kind that the owner lacks."""
    job: ClaimedJob | None


def _attempt(rows: Rows) -> ShardAttempt:
    [row] = rows
    return ShardAttempt(row["outcome"], row["job"] and claimed_job(row["job"], row["token"]))


class Shards:
    @Operation
    def create_shard(self, queue: str, starts_at: datetime, ends_at: datetime) -> Call[int]:
        """Make a shard for the jobs due from `starts_at` up to, not including, `ends_at`. Returns its id."""
        return Call(invoke("create_shard", queue=queue, starts_at=starts_at, ends_at=ends_at), value)

    @Operation
    def schedule_in_shard(
        self,
        shard: int,
        kind: str,
        payload: object = NO_PAYLOAD,
        *,
        conn: AnyConnection | None = None,
        **options: Unpack[JobOptions],
    ) -> Call[int | None]:
        """The job's id, or None (not scheduled) if the shard is closed. A time outside its window is an error."""
        job = lone_job({"kind": kind, "payload": payload, **options}, traced=True)
        return Call(invoke("schedule_in_shard", shard=shard, job=job), value, conn)

    @Operation
    def get_shard(self, shard: int) -> Call[Shard | None]:
        """A shard, with its jobs counted."""
        return Call(query("select * from drydock.shards where id = $1", shard=shard), maybe(Shard))

    @Operation
    def list_shards(self, *, queue: str | None = None, after: int | None = None, limit: int = 100) -> Call[list[Shard]]:
        """A page of shards in id order. Pass the last id as `after` for the next."""
        text = """
            select s.* from drydock.list_shards($1, $2, $3) p, json_populate_record(null::drydock.shards, p.shard) s
            order by p.id"""
        return Call(query(text, queue=queue, after=after, limit=limit), each(Shard))

    @Operation
    def close_shard(self, shard: int) -> Call[bool]:
        """Take no more jobs; those it has still run. False if there is no such shard."""
        return Call(invoke("close_shard", shard=shard), value)

    @Operation
    def acquire_shard(self, shard: int, worker: UUID) -> Call[int | None]:
        """Own a shard that is free or whose owner's lease has run out. Returns the ownership token, or None."""
        return Call(invoke("acquire_shard", shard=shard, worker=worker), value)

    @Operation
    def release_shard(self, shard: int, token: int) -> Call[bool]:
        """Give a shard up. False if the token no longer owns it."""
        return Call(invoke("release_shard", shard=shard, token=token), value)

    @Operation
    def due_in_shard(self, shard: int, *, limit: int = 100) -> Call[list[DueJob]]:
        """The jobs that are due and not running, in due order."""
        return Call(invoke("due_in_shard", shard=shard, max_jobs=limit), each(DueJob))

    @Operation
    def start_shard_attempt(self, shard: int, token: int, id: int) -> Call[ShardAttempt]:
        """Claim one due job as the shard's owner. End it like any claim: `complete`, `retry_later` and the rest."""
        return Call(invoke("start_shard_attempt", shard=shard, shard_token=token, id=id), _attempt)

    @Operation
    def remove_from_shard(self, shard: int, id: int) -> Call[bool]:
        """Cancel an unfinished job of the shard. False if it has no such job."""
        return Call(invoke("remove_from_shard", shard=shard, id=id), value)
