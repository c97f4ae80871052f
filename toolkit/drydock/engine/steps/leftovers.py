"""Finds and stops what is left of an attempt at a command, also from another executor on the same machine."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from drydock.db.dsn import read_dsn
from drydock.db.errors import DrydockError
from drydock.engine.steps.context import StepContext
from drydock.engine.steps.events import Notice
from drydock.processes.launch import Launch
from drydock.processes.tree import Mark, ProcessTree, find_process, has_variable, is_running, name_processes

MARK_VARIABLE = "DRYDOCK_ATTEMPT"
_GRACE = 5.0
_CLOCK_SLACK = 2.0
"""A process's start time, as it is reported, moves when the clock is corrected."""

Attempt = dict[str, Any]
"""In the step's memo under `command` or `undo`: `exit`, null until the end is seen, and what `identify` gives."""


class SurvivorError(DrydockError):
    """Not a StepFailure, so that `on_failure` can neither pass over it nor undo the step."""


def identify(launch: Launch, mark: str) -> Attempt:
    return {"process": _identity(launch.process), "keeper": _identity(launch.keeper), "mark": mark}


def tree_of(ctx: StepContext, purpose: str) -> ProcessTree:
    """Empty on another machine, and after a success: what that leaves is meant to stay."""
    attempt: Attempt = memo if isinstance(memo := ctx.memo.get(purpose), dict) else {}
    process = attempt.get("process")
    if not process or process["host"] != socket.gethostname():
        return ProcessTree()
    mark = has_variable(MARK_VARIABLE, attempt["mark"]) if "mark" in attempt else _mark_by_step(ctx, process)
    return ProcessTree(_find(process), mark, _find(attempt.get("keeper")))


def stop_tree(tree: ProcessTree) -> None:
    if survivors := tree.stop(_GRACE):
        raise SurvivorError(
            f"Part of the command could not be stopped: {name_processes(survivors)} on {socket.gethostname()}.",
            "It may still take effect, so nothing is undone or run again while it runs. Wait for it to end, or end it: "
            f"sudo kill -KILL {' '.join(str(process.pid) for process in survivors)}",
        )


def stop_leftovers(ctx: StepContext, purpose: str) -> None:
    tree = tree_of(ctx, purpose)
    if left := tree.running():
        ctx.emit(Notice(f"Stopping what is left of the {purpose} of {ctx.step_id}: {name_processes(left)}."))
    if left or tree.keeper:
        stop_tree(tree)
        ctx.session.revive()


def describe_leftovers(ctx: StepContext) -> str:
    """A sentence to add to another, or nothing."""
    left = [process for purpose in ("command", "undo") for process in tree_of(ctx, purpose).running()]
    return f" It is still running on {socket.gethostname()}, as {name_processes(left)}." if left else ""


def _identity(process: psutil.Process | None) -> dict[str, Any] | None:
    return {"host": socket.gethostname(), "pid": process.pid, "created": process.create_time()} if process else None


def _find(identity: Mapping[str, Any] | None) -> psutil.Process | None:
    if identity and (process := find_process(identity["pid"])) and is_running(process):
        return process if abs(process.create_time() - identity["created"]) < _CLOCK_SLACK else None
    return None


def _mark_by_step(ctx: StepContext, leader: Mapping[str, Any]) -> Mark:
    """For an attempt that Drydock 0.2 journalled, by its pid alone. Another database may have the same run and step."""

    def is_our_database(dsn: str | None) -> bool:
        with suppress(DrydockError):
            return bool(dsn and read_dsn(dsn) == ctx.session.dsn)
        return False

    def is_marked(process: psutil.Process) -> bool:
        variables = process.environ()
        return (
            (variables.get("DRYDOCK_RUN"), variables.get("DRYDOCK_STEP")) == (str(ctx.journal.run_id), ctx.step_id)
            and process.create_time() >= leader["created"]
            and (os.getsid(process.pid) == leader["pid"] or is_our_database(variables.get("DRYDOCK_DSN")))
        )

    return is_marked
