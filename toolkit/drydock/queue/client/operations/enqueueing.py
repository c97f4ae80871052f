"""Adding jobs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

import msgspec

from drydock.db.errors import InvalidLimitError
from drydock.queue.client.call import AnyConnection, Call, Rows, SelfCheckingOperation, Statement, value
from drydock.queue.client.operations.specs import NO_PAYLOAD, Batch, JobOptions, NewJob, as_list, read_jobs
from drydock.queue.wire import int_array

MAX_BATCH_BYTES = 256 * 1024 * 1024

_CHECKED_IN_FULL = frozenset(
    {"queue", "priority", "max_attempts", "delay", "backoff", "retention"}
    | {"dedup_key", "group_key", "concurrency_key", "rate_key"}
)
# As text the answers are the same from every driver, and quicker to make and to read than columns.
_ENQUEUE = "select drydock.enqueue_job(pg_catalog.json_populate_record(null::drydock.job_spec, $1), $2)::text"
_ENQUEUE_MANY = "select drydock.enqueue_lines($1, $2, $3)::text"
_ARRAY = re.compile(r"\{([^}]*)")


class Enqueued(msgspec.Struct, frozen=True, gc=False):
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
        given = {name: option for name, option in options.items() if option is not None}
        batch = read_jobs([{"kind": kind, "payload": payload, **given}], None)
        if batch.parents:
            return Call(_many(batch), lambda rows: _answers(batch, rows)[0], conn)
        [shape], [encoded] = batch.shapes, batch.payloads
        size = len(encoded) if given.keys() <= _CHECKED_IN_FULL else None
        return Call(Statement(_ENQUEUE, (shape.decode(), encoded.decode()), "text"), _answer, conn, size)

    @SelfCheckingOperation
    def enqueue_many(
        self, jobs: Iterable[NewJob | Mapping[str, Any]], *, conn: AnyConnection | None = None
    ) -> Call[list[Enqueued]]:
        """Add all of the jobs or none, and answer in the same order. Each is a dict of `enqueue`'s arguments."""
        batch = read_jobs(as_list(jobs, "jobs"), "jobs")
        return Call(_many(batch), lambda rows: _answers(batch, rows), conn)


def _many(batch: Batch) -> Statement:
    """Jobs with the same options share a variant, which SQL reads and checks once."""
    variants = {shape: place for place, shape in enumerate(dict.fromkeys(batch.shapes))}
    choices = None if len(variants) == 1 else int_array([variants[shape] for shape in batch.shapes])
    shapes, payloads = b"[%b]" % b",".join(variants), b"\n".join(batch.payloads)
    if (size := len(shapes) + len(payloads)) > MAX_BATCH_BYTES:
        raise InvalidLimitError(
            f"The batch is {size:,} bytes of JSON; the limit is {MAX_BATCH_BYTES:,}.",
            "Split it, and pass conn= to keep the parts in one transaction.",
        )
    return Statement(_ENQUEUE_MANY, (shapes.decode(), choices, payloads.decode()), "text")


def _answer(rows: Rows) -> Enqueued:
    id, outcome = value(rows)[1:-1].split(",")
    return Enqueued(int(id), outcome)


def _answers(batch: Batch, rows: Rows) -> list[Enqueued]:
    """One for each root. Going backwards meets every child before its parent."""
    listed, *keyed = _ARRAY.findall(value(rows))
    ids = msgspec.json.decode(f"[{listed}]")
    answers = list(map(Enqueued, ids, keyed[0].split(",")) if keyed else map(Enqueued, ids))
    if not batch.parents:
        return answers
    below: dict[int | None, list[Enqueued]] = {}
    for place in reversed(range(len(answers))):
        answer = msgspec.structs.replace(answers[place], children=tuple(reversed(below.pop(place, ()))))
        below.setdefault(batch.parents.get(place), []).append(answer)
    return below[None][::-1]
