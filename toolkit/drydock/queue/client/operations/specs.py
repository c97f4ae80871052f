"""Jobs as callers describe them, checked and turned into what SQL reads."""

import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

import msgspec

from drydock.db.errors import InvalidInputError, InvalidLimitError
from drydock.queue import codec
from drydock.queue.job import Duration, aware, to_seconds
from drydock.wording import suggest

NO_PAYLOAD: Mapping[str, Any] = {}
_DEEPEST_TREE = 100


class JobOptions(TypedDict, total=False):
    """None, for any of them, is the same as leaving it out."""

    queue: str | None
    priority: int | None
    """Lower runs first. The default is 0."""
    run_at: datetime | None
    delay: Duration | None
    max_attempts: int | None
    backoff: Duration | None
    """The wait after the first failure, which doubles from there."""
    retention: Duration | None
    """How long the job is kept once it has finished."""
    tags: Sequence[str] | None
    dedup_key: str | None
    on_duplicate: Literal["ignore", "replace"] | None
    workflow_run: str | None
    stage: str | None
    group_key: str | None
    concurrency_key: str | None
    rate_key: str | None
    rate_cost: float | None
    traceparent: str | None
    """By default that of the current OpenTelemetry span."""
    tracestate: str | None
    children: "Sequence[NewJob] | None"
    """Jobs that must finish first. This one then runs with their results."""


class NewJob(JobOptions):
    kind: Required[str]
    payload: NotRequired[object]


_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
_Key = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]


class Spec(msgspec.Struct, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """One job of `drydock.enqueue_many`. Rules that span several fields are left to SQL."""

    kind: _Name
    payload: Any = msgspec.field(default_factory=dict)
    queue: _Name | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None = None
    max_attempts: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    run_at: datetime | None = None
    delay: Any = None
    backoff: Any = None
    retention: Any = None
    tags: list[str] | None = None
    dedup_key: _Key | None = None
    on_duplicate: Literal["ignore", "replace"] | None = None
    workflow_run: _Key | None = None
    stage: _Key | None = None
    group_key: _Key | None = None
    concurrency_key: _Key | None = None
    rate_key: _Key | None = None
    rate_cost: Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)] | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    children: Any = None


class Batch(msgspec.Struct):
    """Checked jobs, each followed by its descendants."""

    shapes: list[bytes]
    """The JSON of each job, less its payload."""
    payloads: list[bytes]
    parents: dict[int, int]
    """For the place of each child, that of its parent."""


_encode = msgspec.json.Encoder().encode


def read_jobs(jobs: list[Any], name: str | None, *, traced: bool = True) -> Batch:
    """`name` starts the path of whatever is refused. Without one there is a single root."""
    trace = current_trace() if traced else {}
    with suppress(InvalidInputError):
        batch, has_children = _read(jobs, "", trace)
        if not has_children:
            return batch
    # Only one at a time can a job be given its parent, or be named in a refusal.
    batch = Batch([], [], {})

    def add(job: Any, at: str, parent: int | None, depth: int) -> None:
        place = len(batch.shapes)
        one, has_children = _read([job], at, trace)
        batch.shapes += one.shapes
        batch.payloads += one.payloads
        if parent is not None:
            batch.parents[place] = parent
            batch.shapes[place] = b'%b,"parent":%d}' % (one.shapes[0][:-1], parent)
        if not has_children:
            return
        if depth == _DEEPEST_TREE:
            raise InvalidLimitError(f"The tree of jobs is more than {_DEEPEST_TREE} deep, or contains itself.")
        for index, child in enumerate(as_list(job["children"], f"{at}children")):
            add(child, f"{at}children[{index}].", place, depth + 1)

    for index, job in enumerate(jobs):
        add(job, f"{name}[{index}]." if name else "", None, 1)
    return batch


def _read(jobs: list[Any], path: str, trace: Mapping[str, str]) -> tuple[Batch, bool]:
    """Leaves out children, and says whether there were any. A refusal's words are right only for a single job."""
    try:
        specs = msgspec.convert(jobs, list[Spec])
        payloads, has_children, payload_path = [], False, f"{path}payload"
        for spec in specs:
            payloads.append(codec.encode(spec.payload, payload_path))
            spec.payload = msgspec.UNSET
            if spec.delay is not None:
                spec.delay = _interval(spec.delay, f"{path}delay")
            if spec.backoff is not None:
                spec.backoff = _interval(spec.backoff, f"{path}backoff")
            if spec.retention is not None:
                spec.retention = _interval(spec.retention, f"{path}retention")
            if spec.run_at is not None:
                aware(spec.run_at, f"{path}run_at")
            if spec.children is not None:
                spec.children, has_children = None, True
            if trace and spec.traceparent is None:
                spec.traceparent, spec.tracestate = trace["traceparent"], trace.get("tracestate")
        shapes = list(map(_encode, specs))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _refusal(jobs[0], path, error) from None
    if b"".join(shapes).find(b"\\u0000") >= 0:
        for job in jobs:
            _check_texts(job, path)
    return Batch(shapes, payloads, {}), has_children


def _interval(duration: Duration, name: str) -> str:
    return f"{to_seconds(duration, name):f} seconds"


def _check_texts(job: Mapping[str, object], path: str) -> None:
    for name, given in job.items():
        if isinstance(given, str) and name != "payload":
            codec.check_text(given, path + name)
        elif name == "tags" and isinstance(given, list | tuple | Set):
            for tag in given:
                codec.check_text(str(tag), path + name)


def lone_job(job: Mapping[str, object], *, traced: bool) -> str:
    """The JSON of a job for a shard or a schedule."""
    if job.get("children"):
        raise InvalidInputError(
            "The job of a shard or a schedule cannot have children.", "Let its handler enqueue them."
        )
    batch = read_jobs([{**job, "children": None}], None, traced=traced)
    spec = msgspec.json.decode(batch.shapes[0], type=Spec)
    spec.payload = msgspec.Raw(batch.payloads[0])
    return _encode(spec).decode()


def as_list(jobs: object, name: str) -> list[Any]:
    if isinstance(jobs, Mapping | str | bytes) or not isinstance(jobs, Iterable):
        raise InvalidInputError(f"{name} is of type {type(jobs).__name__}.", "Pass a list with a dict for each job.")
    return list(jobs)


def current_trace() -> dict[str, str]:
    """The W3C headers of the current span. A program that has not loaded OpenTelemetry has none, and pays nothing."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
        if len(headers.get("tracestate", "")) > 2048:
            del headers["tracestate"]
    return headers


def _refusal(job: object, path: str, error: Exception) -> InvalidInputError:
    subject = path.rstrip(".") or "The job"
    if not isinstance(job, Mapping):
        return InvalidInputError(f"{subject} is of type {type(job).__name__}.", 'Pass a dict like {"kind": "mail"}.')
    for name in job:
        if name not in Spec.__struct_fields__:
            remedy = suggest(str(name), Spec.__struct_fields__, "option")
            return InvalidInputError(f"{subject} has the unknown option {name!r}.", remedy)
    _check_texts(job, path)
    problem, _, field = str(error).removesuffix(" - at `$[0]`").partition(" - at `$[0].")
    return InvalidInputError(
        f"{path + field.rstrip('`') if field else subject} is refused: {problem[:1].lower()}{problem[1:]}.",
        "Correct it and try again; nothing was added.",
    )
