"""An abort stops no worker, so it says when it leaves other versions at work than the run found."""

from collections.abc import Collection, Iterator

from drydock.engine.journal.writing import Journal
from drydock.targets.base import Target
from drydock.targets.model import Feature, Worker, function_subject
from drydock.wording import listing


def remember_versions(target: Target, subjects: Collection[str]) -> dict[str, object]:
    """For the run's starting facts."""
    if Feature.VERSIONS not in target.features or not subjects:
        return {}
    functions = [each.name for each in target.functions() if function_subject(each.name) in subjects]
    workers = target.workers(functions) if functions else []
    return {"live_versions": {name: _versions(_alive(workers, name)) for name in functions}}


def describe_other_versions(journal: Journal) -> Iterator[str]:
    target = journal.session.target
    found = journal.session.history.starting_facts(journal.run_id).get("live_versions", {})
    workers = target.workers(list(found)) if found else []
    for name, before in found.items():
        if not (alive := _alive(workers, name)) or _versions(alive) == before:
            continue
        claims = any(each.state == "active" for each in alive)
        doing = "taking jobs" if claims else "which will take jobs once it is enabled"
        yield (
            f"{function_subject(name)} has live workers of {listing(_versions(alive))}, {doing} "
            f"(the run found {listing(before) or 'none'})"
        )
        # Workers that cannot be told to exit have to be restarted by a command.
        restart = () if Feature.DEPRECATING in target.features else ("-p", "command=YOUR_RESTART_COMMAND")
        command = target.command("run", "restart-workers", "-p", f"function={name}", *restart)
        yield f"To replace them, put the code that you want in place, then type: {command}"


def _alive(workers: list[Worker], function: str) -> list[Worker]:
    return [each for each in workers if each.function == function and each.alive]


def _versions(workers: list[Worker]) -> list[str]:
    return sorted({each.version or "no version" for each in workers})
