"""What stands in the way of a rollout, before it and after it. These need the whole fleet, not only its functions."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from drydock.db.errors import InvalidInputError
from drydock.durations import format_duration
from drydock.systems.pgflow.snapshot import Fleet
from drydock.targets.model import Check, Verdict
from drydock.wording import count, listing, suggest


def functions_of_flow(fleet: Fleet, slug: str) -> list[str]:
    flow = next((known for known in sorted(fleet.flows.values()) if known.lower() == slug.lower()), None)
    if not flow:
        raise InvalidInputError(f"There is no flow named {slug}.", suggest(slug, set(fleet.flows.values()), "flow"))
    functions = sorted({name for queue in fleet.queues_in(flow) for name in fleet.functions_on(queue)})
    if not functions:
        raise InvalidInputError(f"No worker function serves flow {flow}.", "A function is known once it has started.")
    return functions


def leaks(fleet: Fleet, functions: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each way in which code would go on running behind a fence on these functions, with its remedy."""
    for name in functions:
        if fleet.functions[name].bounds.is_process and any(map(fleet.may_claim, fleet.workers_of(name))):
            yield (
                f"{name} runs as a process, which pgflow cannot fence: its manager would restart the old code.",
                "Stop its workers with their manager, which lets them finish, and have the deploy start the new ones.",
            )
    for queue in sorted({queue for name in functions for queue in fleet.queues_of(name)}):
        if others := [name for name in fleet.functions_on(queue) if name not in functions and _runs(fleet, name)]:
            yield (
                f"Queue {queue} is also served by {listing(others)}, which would go on running old code.",
                f"Include every function of the queue, as in: -p function={','.join((*functions, *others))}",
            )


def cautions(fleet: Fleet, functions: Sequence[str]) -> Iterator[str]:
    for name in functions:
        bounds = fleet.functions[name].bounds
        if bounds.is_process:
            yield f"{name} runs as a process: only workers that start after the deploy has ended count as new code."
        if bounds.scale < 1:
            yield (
                f"The debounce of {name}, {format_duration(bounds.debounce)}, is shorter than the "
                "5s between the heartbeats of pgflow's worker. Waits are scaled down to it."
            )
    for flow in sorted({flow for name in functions for flow in fleet.flows_of(name)}):
        serving = {queue: fleet.functions_on(queue) for queue in fleet.queues_in(flow)}
        if others := sorted({name for names in serving.values() for name in names if name not in functions}):
            yield f"Flow {flow} is also served by {listing(others)}. To include all, use: -p function=flow:{flow}"
        if unserved := [queue for queue, names in serving.items() if not names]:
            yield f"Flow {flow} has no function for queue {listing(unserved)}. The run cannot end until it has."


def check_confirmed(fleet: Fleet, function: str, heard_since: datetime) -> Check:
    """Without labels, new means not deprecated."""
    row = fleet.functions[function]
    present = [worker for worker in fleet.workers_of(function) if fleet.may_claim(worker)]
    if not present:
        error = (f"its last invocation failed: {row.invocation_error}",) if row.invocation_error else ()
        is_overdue = fleet.spent_worker(function) and fleet.now > heard_since + row.bounds.round_trip
        hint = " Unless it has just been deployed, its old instance may be taking the requests." if is_overdue else ""
        return Check(Verdict.FAIL, f"{function} has no live worker.{hint}", error)
    proven = [
        worker
        for worker in present
        if fleet.is_heard(worker)
        and worker.heard_at >= heard_since
        and worker.heard_at > worker.started_at
        and fleet.now >= worker.started_at + row.bounds.survival
    ]
    if not proven:
        return Check(Verdict.UNKNOWN, f"{function} has a worker, which has yet to show that it keeps running.")
    flows = {fleet.flows[worker.queue] for worker in proven if worker.queue in fleet.flows}
    if unserved := unserved_queues(fleet, flows):
        return Check(Verdict.FAIL, f"{function} is up, but its flow has no live worker on queue {listing(unserved)}.")
    return Check(Verdict.PASS, f"{function} has {count(len(proven), 'live worker')}.")


def unserved_queues(fleet: Fleet, flows: Collection[str]) -> list[str]:
    """The flows' queues that have no live worker, but for those whose functions someone has disabled."""
    served = {worker.queue for worker in fleet.workers if fleet.is_alive(worker)}
    idle = {
        queue: fleet.functions_on(queue) for flow in flows for queue in fleet.queues_in(flow) if queue not in served
    }
    return sorted(q for q, names in idle.items() if not names or any(fleet.functions[name].enabled for name in names))


def _runs(fleet: Fleet, name: str) -> bool:
    function = fleet.functions[name]
    polling = any(fleet.is_present(worker) and not worker.has_answered for worker in fleet.workers_of(name))
    return polling or (function.enabled and not function.bounds.is_process)
