"""A span around the handler of a job that was enqueued under a trace, by OpenTelemetry's messaging conventions.

OpenTelemetry loads with the first such job.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from drydock.db.dsn import effective_settings
from drydock.queue import codec
from drydock.queue.job import Extra
from drydock.queue.worker.claim import Claim
from drydock.queue.worker.settings import Identity


class Tracer:
    def __init__(self, identity: Identity, dsn: str) -> None:
        self._identity, self._dsn = identity, dsn

    @contextmanager
    def span(self, job: Claim, extra: Extra) -> Iterator[None]:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        carrier = {"traceparent": extra.traceparent or "", "tracestate": extra.tracestate or ""}
        attributes: dict[str, str | int] = {
            **self._worker_attributes,
            "messaging.destination.name": job.queue,
            "messaging.message.id": str(job.id),
            "messaging.drydock.job.kind": job.kind,
            "messaging.drydock.job.attempt": job.attempt,
        }
        parent = TraceContextTextMapPropagator().extract(carrier)
        links = [trace.Link(trace.get_current_span(parent).get_span_context())]
        raised = None
        # The library would record the exception with its secrets intact.
        with trace.get_tracer("drydock").start_as_current_span(
            f"process {job.kind}", parent, trace.SpanKind.CONSUMER, attributes, links,
            record_exception=False, set_status_on_exception=False,
        ) as current:  # fmt: skip
            try:
                yield
            except BaseException as error:
                raised = error
                raise
            finally:
                if failure := _failure(job, raised):
                    current.set_attribute("error.type", failure[0])
                    current.set_status(trace.StatusCode.ERROR, failure[1].partition("\n")[0])

    @functools.cached_property
    def _worker_attributes(self) -> dict[str, str | int]:
        attributes: dict[str, str | int] = {
            "messaging.system": "drydock",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.consumer.group.name": self._identity.function,
            "messaging.client.id": str(self._identity.id),
        }
        settings = effective_settings(self._dsn)
        host, port = settings.get("host") or settings.get("hostaddr"), settings.get("port") or "5432"
        if host and "," not in host and port.isdigit():
            attributes |= {"server.address": host, "server.port": int(port)}
        return attributes


def _failure(job: Claim, raised: BaseException | None) -> tuple[str, str] | None:
    """Its type and its words. A handler that was interrupted has not failed."""
    if job.stop_request == "timeout":
        return "TimeoutError", "The handler outlasted its timeout."
    if raised is not None:
        return None if job.stop_request else (_type_name(raised), codec.describe_exception(raised))
    if job.outcome and job.outcome.action == "fail":
        return "_OTHER" if job.error is None else _type_name(job.error), job.outcome.text or ""
    return None


def _type_name(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
