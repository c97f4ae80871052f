"""Runs a step's command, streams its output, and finds what is left of it after a crash."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from drydock.db.redaction import MASK, redact
from drydock.engine.context import StepContext
from drydock.engine.events import CommandOutput
from drydock.engine.shell_text import Command

KEPT_OUTPUT = 16_000
_LONGEST_LINE = 64 * 1024
_READ_AT_ONCE = 1024 * 1024
_GRACE = 5.0
_POLL = 0.02


@dataclass(frozen=True)
class Exit:
    code: int | None
    """None if it was stopped for taking too long, and negative if a signal ended it."""
    output: str
    """The end of what it printed, without secrets."""
    masked: bool
    """Whether it printed any."""


def run_command(
    ctx: StepContext, command: Command, timeout: float, started: Callable[[dict[str, Any]], None] | None = None
) -> Exit:
    """`started` gets what `find_leftover` needs. On any exception the command is stopped first."""
    script, variables = command.bind()
    variables |= {"DRYDOCK_RUN": str(ctx.journal.run_id), "DRYDOCK_STEP": ctx.step_id}
    if ctx.session.dsn:
        variables["DRYDOCK_DSN"] = ctx.session.dsn
    # A file, not a pipe: workers that the command starts in the background must outlive us without SIGPIPE.
    with tempfile.TemporaryFile("a+b") as file:
        output = _Output(ctx, file)
        process = subprocess.Popen(
            ["sh", "-c", script],
            cwd=ctx.folder if Path(ctx.folder).is_dir() else None,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            if started:
                started(_identify(process.pid))
            code = _follow(ctx, process, output, timeout)
        finally:
            if process.poll() is None:
                stop_group(psutil.Process(process.pid))
                process.wait()
        return Exit(code, output.finish(), output.masked)


def _follow(ctx: StepContext, process: "subprocess.Popen[bytes]", output: "_Output", timeout: float) -> int | None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL)
        output.read()
        ctx.journal.lease.raise_if_lost()
    return process.poll()


class _Output:
    """Whole lines only, so that a secret is never split between two reads."""

    def __init__(self, ctx: StepContext, file: IO[bytes]) -> None:
        self._ctx = ctx
        self._file = file
        info = ctx.conn.info
        # To mask a password such as postgres wherever it occurs would only give it away.
        self._password = "" if info.password in (info.user, info.dbname) else info.password
        self.masked = False
        self._offset = 0
        self._unfinished = b""
        self._kept = ""

    def read(self) -> None:
        data = os.pread(self._file.fileno(), _READ_AT_ONCE, self._offset)
        self._offset += len(data)
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[: _LONGEST_LINE + 1]
        for line in lines:
            self._emit(line)

    def finish(self) -> str:
        size = os.fstat(self._file.fileno()).st_size
        while self._offset < size:
            self.read()
        if self._unfinished:
            self._emit(self._unfinished)
        return self._kept.rstrip("\n")

    def _emit(self, raw: bytes) -> None:
        too_long = f"(a line of over {_LONGEST_LINE // 1024} KiB is not shown)"
        printed = too_long if len(raw) > _LONGEST_LINE else raw.decode(errors="replace")
        line = redact(printed).replace(self._password, MASK) if self._password else redact(printed)
        self.masked |= line != printed
        # Of a line that was redrawn, such as a progress bar, only the last state is kept.
        line = line.rstrip("\r").rpartition("\r")[2]
        self._kept = f"{self._kept}{line}\n"[-KEPT_OUTPUT:]
        self._ctx.emit(CommandOutput(self._ctx.step_id, line))


def _identify(pid: int) -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": pid, "created": psutil.Process(pid).create_time()}


def find_leftover(identity: Mapping[str, Any] | None) -> psutil.Process | None:
    """The command of a dead executor, if it is still running and on this machine."""
    with suppress(psutil.Error):
        if identity and identity["host"] == socket.gethostname() and _identify(identity["pid"]) == identity:
            process = psutil.Process(identity["pid"])
            return process if is_running(process) else None
    return None


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop_group(leader: psutil.Process) -> None:
    """Ask the command and its children to end, and make them after a grace period."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
        family = [leader, *leader.children(recursive=True)]
        os.killpg(leader.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        try:
            while any(map(is_running, family)) and time.monotonic() < deadline:
                time.sleep(_POLL)
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
