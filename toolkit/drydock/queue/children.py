"""The supervisor's processes, and how to tell which registered workers they are."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple, Protocol

import psutil

from drydock.db.errors import ConfigurationError
from drydock.queue.worker.settings import LAUNCH_VARIABLE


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
    # A session of its own keeps Ctrl-C from reaching a worker twice, and marks what a wrapper script starts.
    return lambda added: subprocess.Popen(
        command, env={**os.environ, **added}, stdin=subprocess.DEVNULL, start_new_session=True
    )


class Registration(NamedTuple):
    id: uuid.UUID
    state: str
    present: bool
    host: str | None
    pid: int | None
    lease: timedelta
    deprecated: bool


class Child:
    def __init__(self, start: Start, environment: Mapping[str, str]) -> None:
        self.launch = secrets.token_hex(6)
        """The first digits of the id of any worker that this process starts."""
        self.process = start({**environment, LAUNCH_VARIABLE: self.launch})
        self.started_at = self._seen_at = time.monotonic()
        self.exit_code: int | None = None
        self.registration: Registration | None = None
        self.written_off = False

    def observe(self, registration: Registration | None) -> None:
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
    def dead_worker(self) -> uuid.UUID | None:
        """Its worker, if that has certainly ended without saying so. A wrapper may end and leave the worker running."""
        worker = self.registration
        if self.exit_code is None or worker is None or worker.state == "stopped" or worker.pid is None:
            return None
        is_here = worker.host == socket.gethostname()
        return worker.id if is_here and (worker.pid == self.process.pid or not _is_running(worker.pid)) else None

    def send(self, number: signal.Signals) -> None:
        """A worker is left to wind down what its handlers have started; a wrapper may not pass a signal on."""
        pid = self.process.pid
        is_worker = self.registration is not None and self.registration.pid == pid
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.exit_code is None and (os.getpgid(pid) != pid or (is_worker and number != signal.SIGKILL)):
                os.kill(pid, number)
            elif self.exit_code is None or self.has_survivors():
                os.killpg(pid, number)

    def has_survivors(self) -> bool:
        """Whether a wrapper has left a process behind in its group."""
        if self.registration and self.registration.pid == self.process.pid:
            return False
        return any(_group_of(pid) == self.process.pid and _is_running(pid) for pid in psutil.pids())


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return None


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
