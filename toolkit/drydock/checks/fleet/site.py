"""What a fleet consists of, and the files that its processes share."""

import hashlib
import os
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from drydock.checks.fleet.record import JobId, Record
from drydock.targets.model import SampleData

_HOLD_POLL = 0.01
_LIBPQ_VARIABLES = {
    "host": "PGHOST",
    "port": "PGPORT",
    "user": "PGUSER",
    "password": "PGPASSWORD",
    "dbname": "PGDATABASE",
}


@dataclass(frozen=True)
class Shape:
    """Every function serves every queue, with a kind of job of its own."""

    functions: tuple[str, ...] = ("emails",)
    queues: tuple[str, ...] = ("default",)
    old: str = "v1"
    """The version that runs at the start."""
    new: str = "v2"
    app: str | None = None
    """MODULE:APP, whose handlers the workers have beside the sample's."""
    sample_data: frozenset[SampleData] = frozenset()
    """What the runbook's actions need, to have something to do."""


@dataclass(frozen=True)
class Pace:
    workers: int = 1
    """For each function, under its supervisor."""
    concurrency: int = 8
    lease: float = 120.0
    """Long, so that a busy machine never looks like a dead worker."""
    jobs_per_second: float = 20
    """For each function and queue."""
    longest_job: float = 0.0
    commands: bool = False
    """Whether each worker is the `drydock worker` command. Otherwise it is a fork that runs the same class."""


@dataclass(frozen=True)
class Site:
    """All that a process needs to take part in a fleet."""

    dsn: str
    folder: Path
    shape: Shape = field(default_factory=Shape)
    pace: Pace = field(default_factory=Pace)

    @property
    def group(self) -> str:
        """Of the fleet's processes, in the fork server."""
        return self.folder.name

    @cached_property
    def record(self) -> Record:
        return Record(self.folder / "record")

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "record"}

    def deployed(self, function: str) -> str:
        """The version that a worker started now would run."""
        path = self._release_file(function)
        return path.read_text().strip() if path.exists() else self.shape.old

    def deploy(self, function: str, version: str) -> None:
        staged = self.folder / "staged"
        staged.write_text(version)
        staged.replace(self._release_file(function))

    def write_ship_script(self) -> Path:
        """A real deploy command: `sh SCRIPT VERSION`. Each run leaves the mark `deploy` in the record."""
        lines = [
            f"set -e; cd {shlex.quote(str(self.folder))}",
            """echo '{"what":"mark","name":"deploy"}' >> record""",
            *(f'echo "$1" > staged$$; mv staged$$ {self._release_file(name).name}' for name in self.shape.functions),
            'echo "Shipped $1."',
        ]
        script = self.folder / "ship.sh"
        script.write_text("\n".join(lines) + "\n")
        return script

    def work(
        self, job: JobId, claim: int, function: str, version: str, payload: object, stop: Callable[[], bool]
    ) -> None:
        """The sample handler. A payload may give `seconds` to take, and `hold`: a file that must go first."""
        asked = payload if isinstance(payload, dict) else {}
        with self.record.handling(job, claim, function, version):
            time.sleep(asked.get("seconds", 0))
            while "hold" in asked and (self.folder / asked["hold"]).exists():
                if stop():
                    raise InterruptedError("The handler was told to stop.")
                time.sleep(_HOLD_POLL)

    def _release_file(self, function: str) -> Path:
        return self.folder / f"release-{hashlib.sha256(function.encode()).hexdigest()[:16]}"


def point_environment_at(dsn: str) -> None:
    """A user's own code must find the throwaway database, however it looks for one."""
    settings = conninfo_to_dict(dsn)
    os.environ.update({variable: str(settings[key]) for key, variable in _LIBPQ_VARIABLES.items() if key in settings})
    os.environ.update(DRYDOCK_DSN=dsn, DATABASE_URL=dsn)
