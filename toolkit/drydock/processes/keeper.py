"""The keeper: a small program that is the parent of a command. It runs on the standard library alone; see `launch`.

It adopts the command's orphans, so that they can be found, and exits when the last has ended. It can also copy their
output from a pipe to a file: a file alone is truncated by `> /dev/stderr`, and a pipe alone kills a daemon that writes
after its reader has gone.
"""

import ctypes
import os
import select
import signal
import stat
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_MOST_IN_A_PIPE = 1024 * 1024
_LAST_WORDS = 0.1
"""Seconds for what the command printed through a helper, as with `exec > >(tee log)`, to arrive after its exit."""
_LAST_WORDS_OF_A_FAILURE = 1.0


def keep(command: list[bytes], environment: dict[bytes, bytes], gate: int, report: int, output: int | None) -> None:
    """Writes the command's pid to `report`, and later its exit code. The command starts once `gate` has a byte."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for descriptor in filter(None, (gate, report, output)):
        os.set_inheritable(descriptor, False)
    pipe, its_end = os.pipe()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if (pid := os.fork()) == 0:
        os.close(report)
        _become(command, environment, gate, its_end if output else None)
    os.close(its_end)
    os.close(gate)
    os.chdir("/")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _tell(report, pid)
    relay = _Relay(pipe, output, report)
    with suppress(ChildProcessError):
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == pid:
                code = os.waitstatus_to_exitcode(status)
                relay.catch_up(_LAST_WORDS_OF_A_FAILURE if code > 0 else _LAST_WORDS)
                _tell(report, code)
                pid = -1
            elif not ended and woken in relay.copy(None, woken):
                os.read(woken, 4096)
    # Something that is no descendant may hold the pipe. It gets a reader, while this process's end says that all ended.
    relay.copy(0)
    if relay.is_open and os.fork() == 0:
        while relay.is_open:
            relay.copy(None)


def _become(command: list[bytes], environment: dict[bytes, bytes], gate: int, output: int | None) -> None:
    try:
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if output:
            os.dup2(output, 1)
            os.dup2(output, 2)
        if os.read(gate, 1):
            os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        print(f"Cannot start {os.fsdecode(command[0])}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _tell(report: int, number: int) -> None:
    with suppress(OSError):
        os.write(report, b"%d\n" % number)


class _Relay:
    """Once nobody will read the file, it goes on emptying the pipe and keeps nothing."""

    def __init__(self, pipe: int, file: int | None, report: int) -> None:
        self._pipe, self._file, self._report = pipe, file, report
        self.is_open = True

    def copy(self, timeout: float | None, *others: int) -> list[int]:
        """Wait for output, or for one of `others` to be readable. Returns what was."""
        watching = select.poll()
        for descriptor in (*others, self._pipe) if self.is_open else others:
            watching.register(descriptor, select.POLLIN)
        if self._file:
            watching.register(self._report, 0)  # Reports an error when its reader has gone.
        ready = [descriptor for descriptor, _ in watching.poll(None if timeout is None else timeout * 1000)]
        if self._report in ready:
            self._close_file()
        if self._pipe in ready:
            data = os.read(self._pipe, _MOST_IN_A_PIPE)
            self.is_open = bool(data)
            self._write(data)
        return ready

    def catch_up(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        self.copy(0)
        while self.is_open and (left := deadline - time.monotonic()) > 0:
            self.copy(left)

    def _write(self, data: bytes) -> None:
        """A full disk must not stop the command. It has no room for a word either, so the file's mode says it."""
        while data and self._file:
            try:
                data = data[os.write(self._file, data) :]
            except OSError:
                with suppress(OSError):
                    os.fchmod(self._file, stat.S_IRUSR)
                self._close_file()

    def _close_file(self) -> None:
        if self._file:
            os.close(self._file)
            self._file = None
