"""A warm process that forks others in milliseconds, and ends them all when its owner ends, however that happens.

Only this process ever forks, and it has no threads or connections for a child to inherit.
"""

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from drydock.db.errors import DrydockError

_START, _END = b"+", b"-"


class FleetError(DrydockError):
    """The sample fleet did not do its own part."""


class Forked:
    """A process of the fork server. What it is given as `ForkServer.parent` is the other end of `channel`."""

    def __init__(self, status: Connection, channel: Connection) -> None:
        self.channel = channel
        self.pid: int = status.recv()
        self._status = status
        self._code: int | None = None
        self._polling = threading.Lock()

    def poll(self, timeout: float | None = 0) -> int | None:
        """The exit code, negative for a signal."""
        with self._polling:
            if self._code is None and self._status.poll(timeout):
                try:
                    self._code = self._status.recv()
                except EOFError:
                    self._code = -signal.SIGKILL
            return self._code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """A handle, which every forked process has too."""

    parent: Connection
    """In a forked process, the channel to whoever asked for it."""

    def __init__(self, requests: socket.socket, folder: Path) -> None:
        self._requests = requests
        self.folder = folder
        """Private, and removed with the fork server."""

    def start(self, group: str, function: Callable[..., object], *arguments: object) -> Forked:
        """Call `function(fork_server, *arguments)` in a new process. Its output goes to the group's log."""
        (status, their_status), (channel, their_channel) = Pipe(), Pipe()
        with _answering():
            with their_status, their_channel:
                self._ask(_START, group, their_status, their_channel)
            channel.send((Path.cwd(), function, arguments))
            return Forked(status, channel)

    def end(self, group: str) -> None:
        """Kill the group's processes, and start no more of it. Returns once they are gone."""
        done, their_done = Pipe()
        with done, contextlib.suppress(EOFError, OSError):
            with their_done:
                self._ask(_END, group, their_done)
            done.recv()

    def log_path(self, group: str) -> Path:
        return self.folder / f"{group}.log"

    def failure(self, group: str, what: str) -> FleetError:
        log = self.log_path(group)
        return FleetError(what, log.read_text(errors="replace")[-3000:].strip() if log.exists() else "")

    def _ask(self, verb: bytes, group: str, *ends: Connection) -> None:
        socket.send_fds(self._requests, [verb + group.encode()], [end.fileno() for end in ends])


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise FleetError("No sample process could be started, because their parent has ended.") from None


@contextlib.contextmanager
def open_fork_server(preload: Sequence[str] = ()) -> Iterator[ForkServer]:
    """`preload` names modules to import once for all. No process in it inherits a way to the configured database."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PG", "DRYDOCK_")) and name != "DATABASE_URL"
    } | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    descriptors = (theirs.fileno(), ours.fileno())
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve(*{descriptors}, {list(preload)})"]
    with ours, theirs, subprocess.Popen(
        command, env=environment, pass_fds=descriptors, start_new_session=True,
        stdin=subprocess.PIPE, stdout=subprocess.PIPE,
    ) as process:  # fmt: skip
        assert process.stdout
        theirs.close()
        if not (folder := process.stdout.read()):
            raise FleetError("The parent of the sample processes did not start.")
        yield ForkServer(ours, Path(os.fsdecode(folder)))


def serve(inbox: int, outbox: int, preload: Sequence[str]) -> None:
    """Until standard input closes."""
    folder = Path(tempfile.mkdtemp(prefix="drydock-fleet-"))
    server = _Server(socket.socket(fileno=inbox), ForkServer(socket.socket(fileno=outbox), folder))
    try:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, os.fsencode(folder))
        os.dup2(2, 1)
        for module in preload:
            importlib.import_module(module)
        gc.freeze()
        server.run()
    finally:
        server.kill()
        shutil.rmtree(folder, ignore_errors=True)


class _Server:
    def __init__(self, inbox: socket.socket, fork_server: ForkServer) -> None:
        self._inbox, self._fork_server = inbox, fork_server
        self._children: dict[int, tuple[str, Connection]] = {}
        self._ended: set[str] = set()
        self._alarm, self._bell = socket.socketpair()

    def run(self) -> None:
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while sys.stdin not in (ready := select.select([sys.stdin, self._inbox, self._alarm], [], [])[0]):
            if self._alarm in ready:
                self._alarm.recv(4096)
                for pid in list(self._children):
                    self._reap(pid, os.WNOHANG)
            if self._inbox in ready:
                self._answer()

    def kill(self, group: str | None = None) -> None:
        doomed = [pid for pid, (its_group, _) in self._children.items() if group in (None, its_group)]
        for pid in doomed:
            for send in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    send(pid, signal.SIGKILL)
        for pid in doomed:
            self._reap(pid, 0)

    def _answer(self) -> None:
        request, descriptors, _, _ = socket.recv_fds(self._inbox, 1024, 2)
        group, ends = request[1:].decode(), [Connection(descriptor) for descriptor in descriptors]
        if request.startswith(_END):
            self._ended.add(group)
            self.kill(group)
        elif group not in self._ended:
            status = ends.pop(0)
            if (pid := os.fork()) == 0:
                self._become(group, status, ends[0])
            self._children[pid] = group, status
            _tell(status, pid)
        for end in ends:
            end.close()

    def _reap(self, pid: int, flags: int) -> None:
        ended, how = os.waitpid(pid, flags)
        if ended:
            with self._children.pop(pid)[1] as status:
                _tell(status, os.waitstatus_to_exitcode(how))

    def _become(self, group: str, status: Connection, channel: Connection) -> NoReturn:
        code = 1
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for listening in (self._inbox, self._alarm, self._bell):
                listening.close()
            for inherited in (status, *(other for _, other in self._children.values())):
                inherited.close()
            with Path(os.devnull).open() as nothing, self._fork_server.log_path(group).open("a") as log:
                for descriptor, file in enumerate((nothing, log, log)):
                    os.dup2(file.fileno(), descriptor)
            folder, function, arguments = channel.recv()
            os.chdir(folder)
            self._fork_server.parent = channel
            function(self._fork_server, *arguments)
            code = 0
        except DrydockError as error:
            print(error, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _tell(status: Connection, news: Any) -> None:
    with contextlib.suppress(OSError):
        status.send(news)
