"""Jobs as callers describe them, checked and turned into what SQL reads."""

import sys
from collections.abc import Iterable, Mapping, Sequence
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


class Spec(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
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


class _Child(Spec):
    parent: int | None = None


def read_spec(job: Mapping[str, object], path: str = "") -> Spec:
    """`path`, such as `jobs[3].`, starts the name of whatever is refused."""
    try:
        spec = msgspec.convert(job, Spec)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _refusal(job, path, error) from None
    for name in job:
        given = getattr(spec, name)
        if name == "payload":
            spec.payload = msgspec.Raw(codec.encode(given, f"{path}payload"))
        elif given is None:
            continue
        elif name in ("delay", "backoff", "retention"):
            setattr(spec, name, f"{to_seconds(given, path + name):f} seconds")
        elif isinstance(given, str):
            codec.check_text(given, path + name)
    for tag in spec.tags or ():
        codec.check_text(tag, f"{path}tags")
    if spec.run_at:
        aware(spec.run_at, f"{path}run_at")
    return spec


def read_forest(jobs: Iterable[Mapping[str, object]], path: str | None) -> list[Spec]:
    """Each job followed by its descendants, which name their parent by its place. Without `path` there is one root."""
    specs: list[Spec] = []
    trace = current_trace()

    def add(job: Mapping[str, object], at: str, parent: int | None, depth: int) -> None:
        spec = read_spec(job, at)
        children, spec.children, place = spec.children, None, len(specs)
        if trace and spec.traceparent is None:
            spec.traceparent, spec.tracestate = trace["traceparent"], trace.get("tracestate")
        specs.append(spec if parent is None else _Child(**msgspec.structs.asdict(spec), parent=parent))
        if children is None:
            return
        if depth == _DEEPEST_TREE:
            raise InvalidLimitError(f"The tree of jobs is more than {_DEEPEST_TREE} deep, or contains itself.")
        for index, child in enumerate(as_list(children, f"{at}children")):
            add(child, f"{at}children[{index}].", place, depth + 1)

    for index, job in enumerate(jobs):
        add(job, f"{path}[{index}]." if path else "", None, 1)
    return specs


def lone_job(job: Mapping[str, object], *, traced: bool) -> str:
    """The JSON of a job for a shard or a schedule."""
    if job.get("children"):
        raise InvalidInputError(
            "The job of a shard or a schedule cannot have children.", "Let its handler enqueue them."
        )
    job = {**job, "children": None}
    return msgspec.json.encode(read_forest([job], None)[0] if traced else read_spec(job)).decode()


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
    for name, given in job.items():
        if name not in Spec.__struct_fields__:
            remedy = suggest(str(name), Spec.__struct_fields__, "option")
            return InvalidInputError(f"{subject} has the unknown option {name!r}.", remedy)
        if isinstance(given, str) and name != "payload":
            codec.check_text(given, path + name)
    problem, _, field = str(error).partition(" - at `$.")
    return InvalidInputError(
        f"{path + field.rstrip('`') if field else subject} is refused: {problem[:1].lower()}{problem[1:]}.",
        "Correct it and try again; nothing was added.",
    )
