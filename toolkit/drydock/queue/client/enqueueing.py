"""Adding jobs, each time by the quickest SQL function that can take them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

import msgspec

from drydock.db.errors import DrydockError, InvalidLimitError
from drydock.queue import codec
from drydock.queue.client.call import AnyConnection, Call, Operation, Rows, Statement, invoke, value
from drydock.queue.client.specs import (
    NO_PAYLOAD,
    JobOptions,
    NewJob,
    Spec,
    as_list,
    current_trace,
    read_forest,
    read_spec,
)

MAX_BATCH_BYTES = 256 * 1024 * 1024

_PLAIN = frozenset({"kind", "payload", "queue", "priority", "max_attempts"})
_SHARED_BY_A_BATCH = _PLAIN | {"run_at"}
_CHECKED_IN_FULL = _PLAIN | {"delay", "backoff", "retention", "dedup_key", "group_key", "concurrency_key", "rate_key"}
_ENQUEUE = "select drydock.enqueue($1, $2::text, $3, $4, null, $5)"
_ENQUEUE_MANY = """
    select * from (
        select array_agg(e.id order by e.ordinality) as ids, array_agg(e.outcome order by e.ordinality) as outcomes
        from drydock.enqueue_many($1) with ordinality e) answers"""


class Enqueued(msgspec.Struct, frozen=True):
    id: int
    """The new job's, or else its twin's."""
    outcome: Literal["inserted", "ignored", "replaced", "refused"] = "inserted"
    """Refused means that the twin to be replaced is running."""
    children: "tuple[Enqueued, ...]" = ()


class Enqueueing:
    @Operation
    def enqueue(
        self,
        kind: str,
        payload: object = NO_PAYLOAD,
        *,
        conn: AnyConnection | None = None,
        **options: Unpack[JobOptions],
    ) -> Call[Enqueued]:
        """Add one job, or one tree. With `conn` it joins that connection's transaction, which survives a refusal."""
        job = {"kind": kind, "payload": payload} | {name: given for name, given in options.items() if given is not None}
        if job.keys() <= _PLAIN and not current_trace():
            spec = read_spec(job)
            params = (spec.kind, str(spec.payload, "utf-8"), spec.queue or "default", spec.priority, spec.max_attempts)
            return Call(Statement(_ENQUEUE, params, "id"), lambda rows: Enqueued(value(rows)), conn, len(spec.payload))
        specs = read_forest([job], None)
        size = len(specs[0].payload) if job.keys() <= _CHECKED_IN_FULL else None
        return Call(_any_jobs(specs), lambda rows: _answers(specs, rows)[0], conn, size)

    @Operation
    def enqueue_many(
        self, jobs: Iterable[NewJob | Mapping[str, Any]], *, conn: AnyConnection | None = None
    ) -> Call[list[Enqueued]]:
        """Add all of the jobs or none, and answer in the same order. Each is a dict of `enqueue`'s arguments."""
        given = as_list(jobs, "jobs")
        if statement := _jobs_alike(given):
            return Call(statement, lambda rows: list(map(Enqueued, value(rows))), conn)
        specs = read_forest(given, "jobs")
        return Call(_any_jobs(specs), lambda rows: _answers(specs, rows), conn)


def _jobs_alike(jobs: list[Any]) -> Statement | None:
    """The statement for plain jobs that differ only in payload, if that is what these are."""
    if not jobs or not isinstance(jobs[0], dict) or not jobs[0].keys() <= _SHARED_BY_A_BATCH or current_trace():
        return None
    template = {**jobs[0], "payload": None}
    payloads = []
    try:
        for job in jobs:
            payload = template["payload"] = job.get("payload", NO_PAYLOAD)
            if job != template and {**job, "payload": payload} != template:
                return None
            payloads.append(codec.encode(payload))
    except (AttributeError, DrydockError):
        # The careful way names the job.
        return None
    first = read_spec(jobs[0], "jobs[0].")
    shared = {name: getattr(first, name) for name in ("kind", "queue", "priority", "run_at", "max_attempts")}
    text, params, _ = invoke("enqueue_batch", payloads=None, **shared)
    return Statement(text, (_bounded(b"[%b]" % b",".join(payloads)), *params[1:]))


def _any_jobs(specs: list[Spec]) -> Statement:
    return Statement(_ENQUEUE_MANY, (_bounded(msgspec.json.encode(specs)),))


def _bounded(batch: bytes) -> str:
    if len(batch) > MAX_BATCH_BYTES:
        raise InvalidLimitError(
            f"The batch is {len(batch):,} bytes of JSON; the limit is {MAX_BATCH_BYTES:,}.",
            "Split it, and pass conn= to keep the parts in one transaction.",
        )
    return batch.decode()


def _answers(specs: list[Spec], rows: Rows) -> list[Enqueued]:
    """One for each root. Going backwards meets every child before its parent."""
    ids, outcomes = rows[0]["ids"], rows[0]["outcomes"]
    below: dict[int | None, list[Enqueued]] = {}
    for place in reversed(range(len(specs))):
        answer = Enqueued(ids[place], outcomes[place], tuple(reversed(below.pop(place, ()))))
        below.setdefault(getattr(specs[place], "parent", None), []).append(answer)
    return below.get(None, [])[::-1]
