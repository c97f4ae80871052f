"""A span around the handler of a job that was enqueued under a trace. OpenTelemetry loads with the first such job."""

from collections.abc import Iterator
from contextlib import contextmanager

from drydock.queue import codec
from drydock.queue.job import Extra
from drydock.queue.worker.claim import Claim


@contextmanager
def span(job: Claim, extra: Extra) -> Iterator[None]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier = {"traceparent": extra.traceparent or "", "tracestate": extra.tracestate or ""}
    attributes: dict[str, str | int] = {
        "messaging.system": "drydock",
        "messaging.operation.type": "process",
        "messaging.destination.name": job.queue,
        "messaging.message.id": str(job.id),
        "drydock.job.kind": job.kind,
        "drydock.job.attempt": job.attempt,
    }
    parent = TraceContextTextMapPropagator().extract(carrier)
    # The library would record the exception with its secrets intact.
    with trace.get_tracer("drydock").start_as_current_span(
        f"process {job.kind}", parent, trace.SpanKind.CONSUMER, attributes,
        record_exception=False, set_status_on_exception=False,
    ) as current:  # fmt: skip
        try:
            yield
        except BaseException as error:
            current.set_status(trace.StatusCode.ERROR, codec.describe_exception(error).partition("\n")[0])
            raise
        if job.outcome and job.outcome.action == "fail":
            current.set_status(trace.StatusCode.ERROR, (job.outcome.text or "").partition("\n")[0])
