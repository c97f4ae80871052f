"""Drydock: a PostgreSQL job queue, and the runbooks that operate it."""

import importlib
from typing import TYPE_CHECKING

# Names load on first use, because `drydock --help` imports this package and must not wait for the driver.
_HOMES = {
    "App": "queue.app",
    "Event": "queue.app",
    "Job": "queue.job",
    "ChildResult": "queue.job",
    "ClaimLostError": "queue.job",
    "Supervisor": "queue.supervisor",
    "Worker": "queue.worker",
    "DrydockError": "db.errors",
}
__all__ = ["App", "ChildResult", "ClaimLostError", "DrydockError", "Event", "Job", "Supervisor", "Worker"]

if TYPE_CHECKING:
    from drydock.db.errors import DrydockError
    from drydock.queue.app import App, Event
    from drydock.queue.job import ChildResult, ClaimLostError, Job
    from drydock.queue.supervisor import Supervisor
    from drydock.queue.worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'drydock' has no attribute {name!r}")
        return getattr(importlib.import_module(f"drydock.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
