"""The state of a database at one moment, as an operator wants to see it."""

from dataclasses import dataclass
from datetime import datetime

from drydock.engine.journal.reading import Run
from drydock.engine.journal.session import Session
from drydock.targets.base import Target
from drydock.targets.health import Health, queue_health
from drydock.targets.model import Function, Queue, Stall, Version, Worker


@dataclass(frozen=True)
class Overview:
    database: str
    target: str
    at: datetime
    functions: list[Function]
    versions: list[Version]
    workers: list[Worker]
    queues: list[Queue]
    open_runs: list[Run]
    stalls: list[Stall]
    health: dict[str, Health]
    """By queue."""
    counts_jobs: bool
    """Whether the target reports its queues, so that having none means having no jobs."""

    @property
    def unattended_runs(self) -> list[Run]:
        """Open, with nobody executing them. They keep their subjects and fences until someone acts."""
        return [run for run in self.open_runs if not run.executor]

    @property
    def needs_attention(self) -> bool:
        return bool(self.unattended_runs or self.stalls)


def take_overview(session: Session, parts: int = 0) -> Overview:
    """With `parts`, each queue's recent activity has a course."""
    with session.reading():
        target = session.target
        now, workers, queues = session.now(), target.workers(), target.queues()
        return Overview(
            session.database,
            target.name,
            now,
            target.functions(),
            target.versions(),
            workers,
            queues,
            session.history.runs(only_open=True),
            target.stalls(),
            queue_health(target, queues, workers, now, parts),
            type(target).queues is not Target.queues,
        )
