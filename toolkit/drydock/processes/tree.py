"""Finds and stops a process with everything that descends from it."""

import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from drydock.polling import looks
from drydock.wording import listing

_POLL = 0.02
_TIME_TO_DIE = 5.0

Mark = Callable[[psutil.Process], bool]


class ProcessTree:
    """The leader, its group and session, whatever `mark` accepts, and the descendants of all those.

    A process can shed each of these, but on Linux it cannot leave a keeper (see `launch`), which adopts orphans.
    """

    def __init__(
        self, leader: psutil.Process | None = None, mark: Mark | None = None, keeper: psutil.Process | None = None
    ) -> None:
        self.leader, self.keeper = leader, keeper
        self._mark = mark
        self._known = {leader} if leader else set()

    def running(self, apart_from: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        """Parents come first. Left out are the keeper, the calling process, and `apart_from` with their descendants."""
        if not (self.leader or self.keeper or self._mark):
            return []
        parents: dict[psutil.Process, int] = {}
        children: dict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                parents[process] = process.ppid()
                children[parents[process]].append(process)
        group = self._group(parents)
        roots = [process for process in parents if process == self.keeper or self._belongs(process, group)]
        members = {process.pid: process for process in _with_descendants(roots, children)}
        tops = [process for process in members.values() if parents[process] not in members]
        found = [
            process
            for process in _with_descendants(tops, children)
            if process != self.keeper and process.pid != os.getpid() and is_running(process)
        ]
        # Remembered, because a process that has only its parent to show where it belongs may be about to lose it.
        self._known = set(found)
        spared = set(_with_descendants([process for process in apart_from if process in parents], children))
        return [process for process in found if process not in spared]

    def stop(self, grace: float) -> list[psutil.Process]:
        """Send SIGTERM, and SIGKILL after `grace` seconds or an interruption. Returns those that survive both."""
        try:
            found = self.running()
            send(found, signal.SIGTERM)
            send([*found, *filter(None, [self.keeper])], signal.SIGCONT)
            for _ in looks(grace, _POLL):
                if not self._left():
                    break
        finally:
            survivors = self._kill()
        return survivors

    def _kill(self) -> list[psutil.Process]:
        deadline = math.inf
        while (left := self._left()) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + _TIME_TO_DIE)
            # A signal to a group also reaches a child that is being forked just then.
            if self.leader and any(_is_in(process, self.leader.pid) for process in left):
                with suppress(OSError):
                    os.killpg(self.leader.pid, signal.SIGKILL)
            send((process for process in left if process != self.keeper), signal.SIGKILL)
            send(self._adopted(), signal.SIGKILL)
            time.sleep(_POLL / 4)
        return left

    def _adopted(self) -> list[psutil.Process]:
        """The keeper's children, from one read: quick enough to catch a process that keeps forking and exiting."""
        with suppress(OSError):
            if self.keeper and is_running(self.keeper):
                pids = Path(f"/proc/{self.keeper.pid}/task/{self.keeper.pid}/children").read_text().split()
                return [process for pid in pids if (process := find_process(int(pid)))]
        return []

    def _left(self) -> list[psutil.Process]:
        """A look can miss a process that forks and exits meanwhile. The keeper cannot, and stays until the last."""
        return self.running() or ([self.keeper] if self.keeper and is_running(self.keeper) else [])

    def _group(self, everything: Iterable[psutil.Process]) -> int | None:
        """The leader's id, unless that has passed to another process."""
        if not (leader := self.leader) or any(each.pid == leader.pid and each != leader for each in everything):
            return None
        return leader.pid

    def _belongs(self, process: psutil.Process, group: int | None) -> bool:
        if process in self._known or (group and _is_in(process, group)):
            return True
        with suppress(psutil.Error, OSError):
            return bool(self._mark and self._mark(process))
        return False


def has_variable(name: str, value: str) -> Mark:
    return lambda process: process.environ().get(name) == value


def find_process(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def is_running(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended shows as a zombie while its other threads go on.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def name_processes(processes: Sequence[psutil.Process]) -> str:
    """As "process 12 (sh)". Without their arguments, which may hold a secret."""
    names = []
    for process in processes:
        try:
            names.append(f"{process.pid} ({process.name()})")
        except psutil.Error:
            names.append(str(process.pid))
    return f"{'process' if len(processes) == 1 else 'processes'} {listing(names)}"


def _is_in(process: psutil.Process, group: int) -> bool:
    with suppress(OSError):
        return group in (os.getpgid(process.pid), os.getsid(process.pid))
    return False


def _with_descendants(roots: list[psutil.Process], children: dict[int, list[psutil.Process]]) -> list[psutil.Process]:
    found, seen = list(roots), set(roots)
    for process in found:
        fresh = [child for child in children[process.pid] if child not in seen]
        found += fresh
        seen.update(fresh)
    return found
