"""The SQL that writes each kind of outcome. Every statement gives one row for each job: the answer, the new status
and, if it was not completed or given back, the seconds until its next claim.
"""

import functools
import itertools
import re
from typing import Any, LiteralString

import msgspec

from drydock.queue.client import call
from drydock.queue.job import COMPLETED, Action
from drydock.queue.worker.claim import Claim, ids_and_tokens

Statement = tuple[LiteralString, tuple[object, ...]]

NOT_APPLIED = "DD003"
_ENDINGS: dict[Action, str] = {
    "fail": "failed",
    "defer": "deferred",
    "retry_later": "retry_later",
    "suspend": "suspended",
    "reschedule": "rescheduled",
}
_COMPLETE = "select unnest(drydock.complete_many(%s::bigint[], %s::bigint[])) as outcome, 'completed' as status"
_COMPLETE_WITH = """
    select unnest(drydock.complete_many(
        %s::bigint[], %s::bigint[], array(select json_array_elements_text(%s::json)::json)
    )) as outcome, 'completed' as status"""
_RELEASE = """
    select unnest(drydock.release(%s::bigint[], %s::bigint[], %s, make_interval(secs => %s))) as outcome,
        'ready' as status"""
_END = """
    select outcome, status, date_part('epoch', retry_delay) as retry_delay
    from drydock.end_claims(%s, %s::bigint[], %s::bigint[], array(select json_array_elements_text(%s::json)), array(
        select coalesce(at, clock_timestamp() + make_interval(secs => delay))
        from unnest(%s::float8[], %s::timestamptz[]) given (delay, at)
    ), %s::boolean[])"""


def completion_or_error(job: Claim) -> str:
    """Only numbers are written into the text. A result is not, since the server logs the text of a failed statement."""
    return f"select drydock.complete_or_raise({job.id:d}, {job.batch.token:d})"


def for_any_driver(job: Claim, commit_within: float | None = None) -> call.Statement:
    """The job's outcome, for the application's own connection."""
    query, params = statement((job.outcome or COMPLETED).action, [job])
    if commit_within:
        # The outcome locks the job, and no sweep takes a locked job. If the commit never comes, the server must end it.
        query = query.replace("select", "select set_config('idle_in_transaction_session_timeout', %s, true),", 1)
        params = (f"{commit_within * 1000:.0f}", *params)
    # All but a result, an error or a reason is ASCII, so all may be spelled as those are.
    texts = tuple(call.as_text(param, "result") for param in params)
    return call.Statement(_numbered(query), texts, names=("result",) * len(texts))


@functools.cache
def _numbered(query: str) -> str:
    places = itertools.count(1)
    return re.sub("%s", lambda _: f"${next(places)}", query)


def statement(action: Action, jobs: list[Claim]) -> Statement:
    """For jobs whose outcomes all have this action."""
    keys = ids_and_tokens(jobs)
    outcomes = [job.outcome or COMPLETED for job in jobs]
    texts = [outcome.text for outcome in outcomes]
    if action == "complete":
        return (_COMPLETE_WITH, (*keys, _as_json(texts))) if any(texts) else (_COMPLETE, keys)
    if action in ("give_back", "interrupt"):
        delay = max(filter(None, (outcome.delay for outcome in outcomes)), default=None)
        return _RELEASE, (*keys, action == "interrupt", delay)
    delays, times = [outcome.delay for outcome in outcomes], [outcome.at for outcome in outcomes]
    columns: list[list[Any]] = [delays, times, [outcome.retry and None for outcome in outcomes]]
    # unnest fills a missing array with nulls, which a handler's connection with array_nulls off could not send.
    given = (None if set(column) == {None} else column for column in columns)
    return _END, (_ENDINGS[action], *keys, _as_json(texts), *given)


def _as_json(texts: list[str | None]) -> str:
    """Many times quicker to make than the driver's array."""
    return msgspec.json.encode(texts).decode()
