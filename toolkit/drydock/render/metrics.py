"""An overview in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator

from drydock.db.redaction import redact
from drydock.engine.journal.overview import Overview

Sample = tuple[dict[str, object], float]

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
_ALWAYS_COUNTED = ("ready", "running")


def as_prometheus(overview: Overview) -> str:
    lines = []
    for name, about, samples in _gauges(overview):
        lines += [f"# HELP drydock_{name} {about}", f"# TYPE drydock_{name} gauge"]
        for labels, value in samples:
            pairs = ",".join(f'{key}="{redact(str(label)).translate(_ESCAPES)}"' for key, label in labels.items())
            lines.append(f"drydock_{name}{pairs and f'{{{pairs}}}'} {round(value, 6)}")
    return "\n".join(lines) + "\n"


def _gauges(overview: Overview) -> Iterator[tuple[str, str, Iterable[Sample]]]:
    functions, queues, now = overview.functions, overview.queues, overview.at
    alive = Counter(worker.function for worker in overview.workers if worker.alive)
    workers = Counter((worker.function, worker.version or "", worker.state) for worker in overview.workers)
    yield "function_enabled", "0 while fenced or disabled.", (({"function": f.name}, f.enabled) for f in functions)
    yield (
        "function_disabled_seconds",
        "How long the function has been disabled.",
        (
            ({"function": f.name}, (now - f.changed_at).total_seconds())
            for f in functions
            if f.changed_at and not f.enabled
        ),
    )
    yield (
        "function_alive_workers",
        "Workers that claim, or would if the function were enabled.",
        (({"function": function.name}, alive[function.name]) for function in functions),
    )
    yield (
        "workers",
        "Workers that have not stopped.",
        (({"function": name, "version": label, "state": state}, n) for (name, label, state), n in workers.items()),
    )
    yield (
        "function_stuck_workers",
        "Workers that are alive, and do no work while jobs wait.",
        (
            ({"function": f.name}, sum(len(s.workers) for s in overview.stalls if s.function == f.name))
            for f in functions
        ),
    )
    yield (
        "version_claim_share",
        "A canary's fraction of claims.",
        (({"function": v.function, "version": v.label}, v.share) for v in overview.versions if v.share is not None),
    )
    yield "queue_paused", "1 while the queue is paused.", (({"queue": queue.name}, queue.paused) for queue in queues)
    yield (
        "jobs",
        "Unfinished and dead jobs.",
        (
            ({"queue": queue.name, "status": status}, jobs)
            for queue in queues
            for status, jobs in (dict.fromkeys(_ALWAYS_COUNTED, 0) | queue.counts).items()
        ),
    )
    yield "open_runs", "Runs that are not over.", [({}, len(overview.open_runs))]
    yield "unattended_runs", "Open runs that nobody is executing.", [({}, len(overview.unattended_runs))]
    yield (
        "run_age_seconds",
        "The age of each open run.",
        (
            ({"run": run.id, "runbook": run.runbook, "status": run.status}, (now - run.started_at).total_seconds())
            for run in overview.open_runs
        ),
    )
