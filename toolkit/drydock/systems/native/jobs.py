"""The native queue's operations on jobs, shards and versions that run side by side."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.targets.jobs import Backlog, Capability, ClaimShares, DeadJobs, JobOperations, Retries, Shard, Trial
from drydock.targets.model import Check, Verdict

_LONGEST_NAME = 128
_CAPABILITIES = """
    select function_name, version, queues, kinds, bool_or(alive), bool_or(alive and state = 'active') from (
        select function_name, version, queues, kinds, alive, state from drydock.workers
        union all
        select function_name, version, queues, kinds, false, null from drydock.function_versions
        where last_started_at is not null
    ) as registered
    group by 1, 2, 3, 4 order by 1, 2, 3, 4
"""
_BACKLOG = """
    select queue, kind, status, count(*), max(id), max(run_at) from drydock.jobs
    where {} group by 1, 2, 3 order by 1, 2, 3
"""
_IN_QUEUES = "(%(queues)s::text[] = '{}' or queue = any(%(queues)s))"
_TO_MOVE = """
    queue = %(queue)s and shard_id is null and (%(kinds)s::text[] is null or kind = any(%(kinds)s))
    and (%(up_to)s::bigint is null or id <= %(up_to)s)
"""
_MOVE = """
    select moved, coalesce(last_id, 0) from drydock.settings,
        drydock.move_jobs(%(queue)s, %(to)s, %(kinds)s, %(after)s, least(%(most)s, max_maintenance_batch), %(up_to)s)
"""
_DEAD = """
    finished and status = 'dead' and queue = %(queue)s and (%(kind)s::text is null or kind = %(kind)s)
    and (%(error_contains)s::text is null or drydock.find_in_error(last_error, %(error_contains)s) is not null)
    and (%(died_after)s::timestamptz is null or finished_at >= %(died_after)s) and finished_at < %(died_before)s
"""
_REVIVE = """
    select id, outcome = 'applied' from drydock.retry_dead_jobs(
        %(queue)s, %(kind)s, %(error_contains)s, %(died_after)s, %(died_before)s, %(after)s,
        least(%(most)s, (select max_maintenance_batch from drydock.settings))::integer)
"""
_RETRIES = """
    select revived.id, first.outcome is null and exists (select from drydock.live_job where id = revived.id),
        case when first.outcome in ('failed', 'capped', 'crashed') then coalesce(first.detail, first.outcome) end
    from unnest(%s::bigint[]) as revived (id) left join lateral (
        select outcome, detail from drydock.past_claim
        where job_id = revived.id and ended_at >= %s and outcome not in ('released', 'interrupted')
        order by claim_number limit 1
    ) as first on true
    order by revived.id
"""
_LONG_RUNNING = f"from drydock.live_job where state = 'running' and claimed_at < %(before)s and {_IN_QUEUES}"
# A worker that has not heard of it within its lease has given the job up anyway.
_TAKE_BACK = f"""
    with stuck as materialized (
        select id, token, worker_id {_LONG_RUNNING} order by claimed_at limit 500
    )
    select stuck.id from stuck left join drydock.worker on worker.id = stuck.worker_id
    where drydock.release(array[stuck.id], array[stuck.token], true, coalesce(worker.lease, '0')) = '{{applied}}'
"""


class NativeJobs(JobOperations, ClaimShares):
    conn: Connection

    def capabilities(self) -> list[Capability]:
        return [Capability(*row) for row in self.conn.execute(_CAPABILITIES)]

    def backlog(self, queues: Sequence[str]) -> list[Backlog]:
        return self._count(f"not finished and {_IN_QUEUES}", {"queues": list(queues)})

    def movable(self, queue: str, kinds: Sequence[str], up_to: int | None = None) -> list[Backlog]:
        return self._count(f"not finished and {_TO_MOVE}", _to_move(queue, kinds, up_to))

    def require_queue_name(self, queue: str) -> None:
        if len(queue) > _LONGEST_NAME:
            raise InvalidInputError(f"A queue's name has at most {_LONGEST_NAME} characters.", "Choose a shorter one.")

    def move(self, queue: str, to: str, kinds: Sequence[str], after: int, up_to: int, most: int) -> tuple[int, int]:
        params = _to_move(queue, kinds, up_to) | {"to": to, "after": after, "most": most}
        moved, last_id = self.conn.execute(_MOVE, params).fetchall()[0]
        return moved, last_id

    def finished_since(self, queue: str, kinds: Sequence[str], since: datetime, up_to: int) -> int:
        condition = f"finished and finished_at >= %(since)s and {_TO_MOVE}"
        return sum(each.jobs for each in self._count(condition, _to_move(queue, kinds, up_to) | {"since": since}))

    def rescue(self) -> int:
        query = "select drydock.rescue(least(1000, max_maintenance_batch)), drydock.settle() from drydock.settings"
        return int(self.conn.execute(query).fetchall()[0][0])

    def long_running(self, queues: Sequence[str], claimed_before: datetime) -> list[int]:
        query = f"select id {_LONG_RUNNING} order by claimed_at, id"
        return [job for (job,) in self.conn.execute(query, {"queues": list(queues), "before": claimed_before})]

    def take_back(self, queues: Sequence[str], claimed_before: datetime) -> list[int]:
        return [job for (job,) in self.conn.execute(_TAKE_BACK, {"queues": list(queues), "before": claimed_before})]

    def dead(self, which: DeadJobs) -> list[Backlog]:
        return self._count(_DEAD, asdict(which))

    def dead_examples(self, which: DeadJobs, most: int) -> list[tuple[int, str]]:
        query = f"""
            select id, coalesce(drydock.find_in_error(last_error, %(error_contains)s), 'no error')
            from (select id, last_error from drydock.jobs where {_DEAD} order by id limit %(most)s) as first order by id
        """
        return self.conn.execute(query, asdict(which) | {"most": most}).fetchall()

    def revive(self, which: DeadJobs, after: int, most: int) -> dict[int, bool]:
        return dict(self.conn.execute(_REVIVE, asdict(which) | {"after": after, "most": most}).fetchall())

    def retries(self, ids: Sequence[int], since: datetime) -> Retries:
        rows = self.conn.execute(_RETRIES, [list(ids), since]).fetchall()
        return Retries(sum(row[1] for row in rows), [(job, error) for job, _, error in rows if error is not None])

    def shard(self, shard: int) -> Shard | None:
        query = "select queue, closed_at is not null from drydock.shard where id = %s"
        row = self.conn.execute(query, [shard]).fetchone()
        return Shard(*row) if row else None

    def shard_backlog(self, shard: int) -> list[Backlog]:
        return self._count("not finished and shard_id = %(shard)s", {"shard": shard})

    def close_shard(self, shard: int) -> None:
        self.conn.execute("select drydock.close_shard(%s)", [shard])

    def judge(self, trial: Trial, *, is_last_look: bool) -> Check:
        query = """
            select verdict, summary from drydock.judge_version(
                %(function)s, %(version)s, %(since)s, %(watch)s, %(samples)s::integer, %(tolerance)s, %(is_last_look)s)
        """
        verdict, summary = self.conn.execute(query, asdict(trial) | {"is_last_look": is_last_look}).fetchall()[0]
        return Check(Verdict(verdict), summary, final=verdict == "fail")

    def deprecate_one(self, function: str, worker: str) -> None:
        self.conn.execute("select drydock.deprecate_workers(%s, ids => array[%s::uuid])", [function, worker])

    def _count(self, condition: str, params: dict[str, Any]) -> list[Backlog]:
        return [Backlog(*row) for row in self.conn.execute(_BACKLOG.format(condition), params)]


def _to_move(queue: str, kinds: Sequence[str], up_to: int | None) -> dict[str, Any]:
    return {"queue": queue, "kinds": list(kinds) or None, "up_to": up_to}
