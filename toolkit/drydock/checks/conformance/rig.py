"""What the conformance suite needs of a queue system."""

from abc import ABC, abstractmethod
from typing import ClassVar

from drydock.db.connect import Connection

FUNCTION = "emails"


class Rig(ABC):
    """The function `emails` and its newest worker, which moves only when it is told to. `conn` is in autocommit."""

    target: ClassVar[str]
    names_writers: ClassVar[bool] = False
    """Whether `read` gives the actor and reason of the last `write`."""

    def __init__(self, conn: Connection) -> None:
        self.conn = conn

    @classmethod
    @abstractmethod
    def install(cls, dsn: str) -> None:
        """Put the queue system, with the function, into an empty database."""

    @abstractmethod
    def start_worker(self, version: str) -> None: ...

    @abstractmethod
    def heartbeat(self) -> None: ...

    @abstractmethod
    def start_job(self) -> None:
        """Enqueue one, and have the worker claim it."""

    @abstractmethod
    def finish_job(self) -> None: ...

    @abstractmethod
    def disable_in_sql(self) -> None:
        """As an operator would without Drydock."""

    def do_routine_writes(self) -> None:
        """Whatever the queue itself writes near the function's settings."""
        self.heartbeat()
