"""Whether anyone still needs what a contract file takes away."""

from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any, ClassVar, Protocol

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.migrate.errors import ContractError
from drydock.migrate.reading.directives import Contract
from drydock.migrate.reading.script import ParsedFile
from drydock.migrate.reading.syntax import created_table, tables_losing_a_name

_MOST_LISTED = 20


class QueueSystem(Protocol):
    """What a contract asks of a target."""

    name: ClassVar[str]

    def holdouts(self, contract: Contract) -> list[str] | None: ...

    def versions(self) -> Sequence[Any]: ...


OwnTarget = Callable[[Connection], QueueSystem] | None
"""The class of a run's target, which is asked even if it cannot tell that it is present."""


class UnknownHoldoutsError(ContractError):
    """Waiting does not help."""


def holdouts(conn: Connection, script: ParsedFile, own: OwnTarget = None) -> list[str]:
    """A line for each worker, and each kind and status of job, that stands in the file's way."""
    lines = []
    for system in _queue_systems(conn, script, own):
        for contract in script.contracts:
            if (found := system.holdouts(contract)) is None:
                raise UnknownHoldoutsError(
                    f"{script.file} is a contract, but the target {system.name} does not report versions and kinds of "
                    "job to migrations, so there is no telling who still needs what it removes.",
                    "Make sure yourself that the old workers and jobs are gone. Then take the drydock:contract line "
                    "out of the file, and apply it with drydock migrate up.",
                )
            lines += found
    return lines


def require_contract(conn: Connection, script: ParsedFile, own: OwnTarget = None) -> None:
    if lines := holdouts(conn, script, own):
        more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
        raise ContractError(
            "\n  ".join(
                [f"{script.file} is a contract, and these still need what it removes:", *lines[:_MOST_LISTED], *more]
            ),
            "Replace the workers (drydock run update-workers), let the jobs finish or cancel them, and run this again.",
        )


def unknown_names(conn: Connection, script: ParsedFile, own: OwnTarget = None) -> list[str]:
    """Names that no worker here has ever had: right in a young database, a slip of the finger in an old one."""
    versions = [each for system in _queue_systems(conn, script, own) for each in system.versions()]
    known = {name.lower() for each in versions for name in (each.function, each.label, *each.kinds)}
    named = [name for each in script.contracts for name in (*each.functions, *each.versions, *each.kinds)]
    return [name for name in named if known and name.lower() not in known]


def _queue_systems(conn: Connection, script: ParsedFile, own: OwnTarget) -> list[QueueSystem]:
    if not script.contracts:
        return []
    registered = (entry.load() for entry in entry_points(group="drydock.targets"))
    from_files = (
        each for entry in entry_points(group="drydock.target_files") for each in entry.load().installed_in(conn)
    )
    present = [*(target for target in registered if target.is_present(conn)), *from_files]
    return list({system.name: system for system in (target(conn) for target in (*present, own) if target)}.values())


def refuse_kept_version(script: ParsedFile, keep: str | None) -> None:
    if keep and keep.lower() in {version.lower() for contract in script.contracts for version in contract.versions}:
        raise InvalidInputError(
            f"{script.file} waits for version {keep} to be gone, which is the one being rolled out.",
            "Name only the old versions there.",
        )


def refuse_unmarked_removal(script: ParsedFile) -> None:
    """For the phases that run while the old code does."""
    own = set()
    for statement in script.statements:
        own.add(created_table(statement))
        if tables_losing_a_name(statement) - own:
            raise InvalidInputError(
                f"{statement.place} takes away what running code may need, but is not marked as a contract.\n"
                f"  statement: {statement.summary}",
                "Put `-- drydock:contract versions=OLD` in its file, or apply it by itself with --to.",
            )
