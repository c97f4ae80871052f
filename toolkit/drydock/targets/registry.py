"""Finds a target by name. Drydock's own are registered like any other package's."""

from importlib.metadata import entry_points

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.targets.base import DEFAULT_TARGET as DEFAULT_TARGET
from drydock.targets.base import Target
from drydock.wording import suggest


def find_target(name: str) -> type[Target]:
    registered = entry_points(group="drydock.targets")
    if name not in registered.names:
        raise InvalidInputError(f"There is no target named {name}.", suggest(name, registered.names, "target"))
    target: type[Target] = registered[name].load()
    return target


def targets_present(conn: Connection) -> list[type[Target]]:
    targets: list[type[Target]] = [entry.load() for entry in entry_points(group="drydock.targets")]
    return [target for target in targets if target.is_present(conn)]
