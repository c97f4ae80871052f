"""The supervisor's processes, and how to tell which registered workers they are."""

import os
import secrets
import shutil
import signal
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, Protocol

import psutil

from drydock.db.errors import ConfigurationError
from drydock.processes.launch import Launch, folder_as_named
from drydock.processes.tree import ProcessTree, find_process, has_variable, is_running, send
from drydock.queue.worker.settings import LAUNCH_VARIABLE

_WRAPPER_PATIENCE = 3.0
"""Seconds that a wrapper gets to report its worker's crash, or to start another."""


class Process(Protocol):
    """As much of subprocess.Popen as the supervisor needs."""

    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...


Start = Callable[[Mapping[str, str]], Process]
"""Starts one worker, with these variables added to its environment."""


def starter_of(command: Sequence[str]) -> Start:
    if not command:
        raise ConfigurationError(
            "There is no command to start.", "Put it after --, as in: -- drydock worker app:app ..."
        )
    if not shutil.which(command[0]):
        raise ConfigurationError(
            f"{command[0]} is not a program that can be run here.",
            "Give the command as separate words after --. For a shell line, use: -- sh -c '...'",
        )
    folder = folder_as_named()

    def start(added: Mapping[str, str]) -> Launch:
        launch = Launch(command, {**os.environ, **added}, folder)
        launch.begin()
        return launch

    return start


class WorkerRow(NamedTuple):
    id: uuid.UUID
    state: str
    present: bool
    host: str | None
    pid: int | None
    lease: timedelta
    deprecated: bool
    function: str


class Child:
    """One start of the command: a worker, any wrappers around it, and whatever its handlers start."""

    def __init__(self, start: Start, environment: Mapping[str, str]) -> None:
        self.launch = secrets.token_hex(6)
        """The first digits of the id of any worker that this process starts."""
        self.process = start({**environment, LAUNCH_VARIABLE: self.launch})
        self.started_at = self._seen_at = time.monotonic()
        self.exit_code: int | None = None
        self.registration: WorkerRow | None = None
        self.written_off = False
        self.has_crashed = False
        """Its worker has ended without saying so, though a wrapper may linger."""
        self.survivors: list[psutil.Process] | None = None
        """None until it has been cleared up."""
        keeper = self.process.keeper if isinstance(self.process, Launch) else None
        self._tree = ProcessTree(find_process(self.process.pid), has_variable(LAUNCH_VARIABLE, self.launch), keeper)
        self._workers: list[psutil.Process] = []
        self._has_had_workers = False
        self._bereft_at: float | None = None
        self._helpers: list[psutil.Process] = []
        """What ran beside the worker when it was found: its wrappers, and whatever they had started for it."""
        self._looked_for: set[uuid.UUID] = set()
        self._asked: list[psutil.Process] | None = None

    def find_workers(self, registrations: Sequence[WorkerRow]) -> None:
        """A pid is believed only inside the tree: one from a container could be anyone's."""
        fresh = [each for each in registrations if each.id not in self._looked_for and each.state != "stopped"]
        if pids := {each.pid for each in fresh if each.host == socket.gethostname()}:
            self._workers = [*self.workers, *(process for process in self._tree.running() if process.pid in pids)]
            self._helpers = self._tree.running(apart_from=self._workers) if self.workers else []
            # One may have died unseen. A container counts its pids from 1, so its own are below the command's.
            has_missed_one = any(pid and pid > self.process.pid and not _is_alive(pid) for pid in pids)
            self._has_had_workers |= bool(self._workers) or has_missed_one
        self._looked_for.update(each.id for each in fresh)

    @property
    def workers(self) -> list[psutil.Process]:
        return [process for process in self._workers if is_running(process)]

    @property
    def has_lost_its_workers(self) -> bool:
        return (bereft_at := self._bereft_at) is not None and time.monotonic() - bereft_at > _WRAPPER_PATIENCE

    def end_orphans(self, patience: float) -> None:
        """Once its workers have gone, end what they left. The wrapper goes on, and may start another."""
        if self.workers or not self._has_had_workers:
            self._bereft_at = None
        elif self._bereft_at is None:
            if orphans := self._tree.running(apart_from=[*filter(None, [self._tree.leader]), *self._helpers]):
                ProcessTree(mark=orphans.__contains__).stop(patience)
            self._bereft_at = time.monotonic()

    def observe(self, registration: WorkerRow | None) -> None:
        self.registration = registration or self.registration
        if registration is None or registration.present:
            self._seen_at = time.monotonic()

    def excuse_silence(self) -> None:
        self._seen_at = time.monotonic()

    @property
    def counts(self) -> bool:
        """It is starting, however slowly, or is a worker that may claim."""
        if self.exit_code is not None:
            return False
        if self.registration is None:
            return True
        silent_for = time.monotonic() - self._seen_at
        return self.registration.state in ("active", "fenced") and silent_for < self.registration.lease.total_seconds()

    @property
    def is_over(self) -> bool:
        """Its worker has come and gone. A wrapper may end and leave the worker running."""
        return self.has_crashed or (self.exit_code is not None and self.registration is not None and not self.workers)

    def clear_up(self, patience: float) -> None:
        """End all that is left. It may be doing a job that is about to be run again."""
        self.survivors = self._tree.stop(patience)

    @property
    def dead_worker(self) -> uuid.UUID | None:
        """Its worker, if that has certainly ended without saying so, and nothing of it is left."""
        worker = self.registration
        if self.survivors != [] or worker is None or worker.state == "stopped" or worker.pid is None:
            return None
        has_namesake = worker.pid != self.process.pid and _is_alive(worker.pid)
        return worker.id if worker.host == socket.gethostname() and not has_namesake else None

    def ask_to_stop(self, number: signal.Signals) -> None:
        """Workers, and their wrappers, which may not pass it on. Only where no worker is known does everything get it.

        So a handler's subprocess is left to finish, and so is whatever reads the worker's log.
        """
        everything = self._tree.running()
        line = set(self.workers)
        for process in reversed(everything):
            with suppress(psutil.Error):
                if process in line and (parent := process.parent()):
                    line.add(parent)
        self._asked = [process for process in everything if process in line] or everything
        send(self._asked, number)
        send(everything, signal.SIGCONT)

    @property
    def was_asked(self) -> bool:
        return self._asked is not None

    @property
    def has_stopped(self) -> bool:
        return self._asked is not None and self.exit_code is not None and not any(map(is_running, self._asked))


def _is_alive(pid: int) -> bool:
    return bool((process := find_process(pid)) and is_running(process))
