"""Adding jobs, each time by the quickest SQL function that can take them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

import msgspec

from drydock.db.errors import DrydockError, InvalidLimitError
from drydock.queue import codec
from drydock.queue.client.call import AnyConnection, Call, Rows, SelfCheckingOperation, Statement, value
from drydock.queue.client.operations.specs import (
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
_SHARED_BY_A_BATCH = _PLAIN | {"run_at", "delay"}
_MOST_VARIANTS = 100
_CHECKED_IN_FULL = _PLAIN | {"delay", "backoff", "retention", "dedup_key", "group_key", "concurrency_key", "rate_key"}
# A null for each other argument spares the server reading the function's defaults, twice a call.
_ENQUEUE = f"select drydock.enqueue($1, $2::text, $3, $4, null, $5{', null' * 14})"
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
    @SelfCheckingOperation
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

    @SelfCheckingOperation
    def enqueue_many(
        self, jobs: Iterable[NewJob | Mapping[str, Any]], *, conn: AnyConnection | None = None
    ) -> Call[list[Enqueued]]:
        """Add all of the jobs or none, and answer in the same order. Each is a dict of `enqueue`'s arguments."""
        given = as_list(jobs, "jobs")
        if statement := _plain_jobs(given):
            return Call(statement, lambda rows: list(map(Enqueued, value(rows))), conn)
        specs = read_forest(given, "jobs")
        return Call(_any_jobs(specs), lambda rows: _answers(specs, rows), conn)


def _plain_jobs(jobs: list[Any]) -> Statement | None:
    """The statement for plain jobs that have only a few shapes between them, if that is what these are."""
    places: dict[object, int] = {}
    variants: list[dict[str, object]] = []
    choices, payloads = [], []
    try:
        for job in jobs:
            shape = {**job}
            payloads.append(codec.encode(shape.pop("payload", NO_PAYLOAD)))
            # The two occurrences of a time that the clocks repeat are equal to Python.
            key = (*shape.items(), "run_at" in shape and getattr(shape["run_at"], "fold", 0))
            choices.append(places.setdefault(key, len(places)))
            if len(variants) < len(places):
                if len(places) > _MOST_VARIANTS or not shape.keys() <= _SHARED_BY_A_BATCH:
                    return None
                variants.append(shape)
        specs = read_forest(variants, None)
    except (TypeError, DrydockError):
        # The careful way names the job.
        return None
    chosen = f"{{{msgspec.json.encode(choices)[1:-1].decode()}}}" if len(specs) > 1 else None
    params = (msgspec.json.encode(specs).decode(), chosen, _bounded(b"[%b]" % b",".join(payloads)))
    return Statement("select drydock.enqueue_variants($1, $2, $3)", params) if specs else None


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
