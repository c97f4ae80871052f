"""Drydock: a PostgreSQL job queue, and the runbooks that operate it."""

from typing import TYPE_CHECKING

from drydock.lazy import loading_on_first_use

# Names load on first use, because `drydock --help` imports this package and must not wait for the driver.
_NAMES = {
    "db.errors": (
        "ConfigurationError", "ConnectionLostError", "DecodingError", "DriverError", "DrydockError",
        "IncompatibleSchemaError", "InvalidInputError", "InvalidLimitError", "InvalidWorkerNameError", "PoolError",
        "UniqueConflictError", "UnreachableError",
    ),
    "migrate.install": ("install",),
    "queue.app": ("App", "Event"),
    "queue.client": ("AsyncClient", "Client"),
    "queue.client.operations.claims": ("ClaimedJob",),
    "queue.client.operations.enqueueing": ("Enqueued",),
    "queue.client.operations.jobs": ("JobRecord",),
    "queue.client.operations.specs": ("JobOptions", "NewJob"),
    "queue.job": ("ChildResult", "ClaimLostError", "Job"),
    "queue.supervisor": ("Supervisor",),
    "queue.worker": ("Worker",),
}  # fmt: skip
__all__ = [
    "App", "AsyncClient", "ChildResult", "ClaimLostError", "ClaimedJob", "Client", "ConfigurationError",
    "ConnectionLostError", "DecodingError", "DriverError", "DrydockError", "Enqueued", "Event",
    "IncompatibleSchemaError", "InvalidInputError", "InvalidLimitError", "InvalidWorkerNameError", "Job", "JobOptions",
    "JobRecord", "NewJob", "PoolError", "Supervisor", "UniqueConflictError", "UnreachableError", "Worker",
    "install",
]  # fmt: skip

if TYPE_CHECKING:
    from drydock.db.errors import (
        ConfigurationError,
        ConnectionLostError,
        DecodingError,
        DriverError,
        DrydockError,
        IncompatibleSchemaError,
        InvalidInputError,
        InvalidLimitError,
        InvalidWorkerNameError,
        PoolError,
        UniqueConflictError,
        UnreachableError,
    )
    from drydock.migrate.install import install
    from drydock.queue.app import App, Event
    from drydock.queue.client import AsyncClient, Client
    from drydock.queue.client.operations.claims import ClaimedJob
    from drydock.queue.client.operations.enqueueing import Enqueued
    from drydock.queue.client.operations.jobs import JobRecord
    from drydock.queue.client.operations.specs import JobOptions, NewJob
    from drydock.queue.job import ChildResult, ClaimLostError, Job
    from drydock.queue.supervisor import Supervisor
    from drydock.queue.worker import Worker
else:
    __getattr__, __dir__ = loading_on_first_use(__name__, _NAMES)
