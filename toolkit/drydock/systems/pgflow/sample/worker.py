"""A stand-in for pgflow's worker. It makes the same calls in the same order, one move at a time.

With the handshake it is release 0.18's, and without it 0.14.1's.
"""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from psycopg.types.json import Jsonb

from drydock.db.connect import Connection

_BATCH = 10
_COLUMNS = "select attname from pg_attribute where attrelid = %s::regclass"


@dataclass(frozen=True)
class Flow:
    slug: str
    steps: Mapping[str, Sequence[str]]
    """Each step's dependencies."""
    queue_per_step: bool = False

    def compile(self, conn: Connection) -> list[str]:
        """Create it if it is new. Returns how its shape differs from the database's."""
        unset = {"defined": False}
        usual = {"stepType": "single", "whenUnmet": "skip", "whenExhausted": "fail"}
        usual_patterns = {"requiredInputPattern": unset, "forbiddenInputPattern": unset}
        steps = [{"slug": slug, "dependencies": list(on), **usual, **usual_patterns} for slug, on in self.steps.items()]
        mode = ", 'step'" if self.queue_per_step else ""
        query = f"select pgflow.ensure_flow_compiled(%s, %s{mode}) -> 'differences'"
        return list(conn.execute(query, [self.slug, Jsonb({"steps": steps})]).fetchall()[0][0])


@dataclass(frozen=True)
class Code:
    """What is deployed as a function. Times are in seconds, and suit a debounce of one."""

    version: str
    flow: Flow | None = None
    step: str | None = None
    """The step to serve, of a flow with a queue per step."""
    plain_queue: str = ""
    cold_start: float = 0.0
    heartbeat: float = 0.3
    handler: float = 0.05
    visibility: int = 10
    ignores_handshake: bool = False
    """Be release 0.14.1 on a later schema too."""
    is_process: bool = False

    @property
    def queue(self) -> str:
        return "__".join(filter(None, (self.flow.slug, self.step))).lower() if self.flow else self.plain_queue


@dataclass
class Handling:
    """A handler's own record of one task or message, on the database's clock."""

    function: str
    version: str
    task: tuple[Any, ...]
    """Run, step and index; or queue and message."""
    started_at: datetime
    due: float = field(repr=False)
    finished_at: datetime | None = None


class StandInWorker:
    def __init__(self, conn: Connection, function: str, code: Code) -> None:
        self.conn, self.function, self.code = conn, function, code
        self.id = uuid.uuid4()
        self.polling = False
        self.stopped = False
        self.handled: list[Handling] = []
        self.has_handshake = ("invocation_id",) in conn.execute(_COLUMNS, ["pgflow.worker_functions"])
        self._has_routes = ("queue_name",) in conn.execute(_COLUMNS, ["pgflow.steps"])
        self._next_heartbeat = 0.0
        self._is_early = not code.is_process and (code.ignores_handshake or not self.has_handshake)

    @property
    def running(self) -> list[Handling]:
        return [each for each in self.handled if not each.finished_at]

    @property
    def is_in_batch(self) -> bool:
        """Up to 0.14.1 it neither reports nor polls until its whole batch has ended. Later ones fill free slots."""
        return self._is_early and bool(self.running)

    def start(self, invocation: str | None = None) -> bool:
        """Whether it came up. Without an invocation it is a direct request, or a process."""
        if not self._is_early and not self.code.is_process:
            self.polling = self._shake_hands(invocation)
        else:
            self._track()
            if not (self.code.flow and self.code.flow.compile(self.conn)):
                self.register()
        return self.polling

    def absorbs(self, invocation: str | None) -> bool:
        """Take a request that reaches its running instance. Returns whether that starts no worker."""
        if self._is_early:
            return True  # It answers that it is running, even when it is deprecated.
        reconcile = "select pgflow.reconcile_worker_invocation(%s, %s, %s)"
        return bool(self._value(reconcile, self.function, invocation, self.id if self.polling else None) != "pending")

    def register(self) -> None:
        """The last act of a start without the handshake. Nothing can refuse it."""
        insert = "insert into pgflow.workers (worker_id, function_name, queue_name) values (%s, %s, %s)"
        self.conn.execute(insert, [self.id, self.function, self.code.queue])
        self.polling = True

    def move(self) -> None:
        """One turn of its loop."""
        for handling in self.running:
            if time.monotonic() >= handling.due:
                self.finish(handling)
        if self.is_in_batch:
            return
        if self.polling and time.monotonic() >= self._next_heartbeat:
            self.heartbeat()
        if self.polling:
            self.poll()

    def heartbeat(self) -> None:
        self._next_heartbeat = time.monotonic() + self.code.heartbeat
        query = """
            update pgflow.workers set last_heartbeat_at = clock_timestamp() where worker_id = %s
            returning deprecated_at is null
        """
        self.polling = self._value(query, self.id)

    def poll(self) -> list[Handling]:
        code = self.code
        read = "select msg_id, clock_timestamp() from pgmq.read(%s::text, %s::integer, %s::integer)"
        messages = self.conn.execute(read, [code.queue, code.visibility, _BATCH]).fetchall()
        if messages and code.flow:
            route = [code.queue, code.step] if self._has_routes else []
            start = f"""
                select run_id, step_slug, task_index, clock_timestamp()
                from pgflow.start_tasks(%s, %s::bigint[], %s{", %s" * len(route)})
            """
            claims = self.conn.execute(
                start, [code.flow.slug, [id_ for id_, _ in messages], self.id, *route]
            ).fetchall()
        else:
            claims = [(code.queue, *message) for message in messages]
        due = time.monotonic() + code.handler
        started = [Handling(self.function, code.version, tuple(task), at, due) for *task, at in claims]
        self.handled += started
        return started

    def finish(self, handling: Handling) -> None:
        handling.finished_at = self._value("select clock_timestamp()")
        if self.code.flow:
            self.conn.execute("select from pgflow.complete_task(%s, %s, %s::integer, '{}')", handling.task)
        else:
            self.conn.execute("select pgmq.archive(%s::text, %s::bigint)", handling.task)

    def retry(self, handling: Handling, delay: int) -> None:
        """End a plain queue's handler with an error. The message stays, and is hidden until its next attempt."""
        handling.finished_at = self._value("select clock_timestamp()")
        self.conn.execute("select from pgmq.set_vt(%s::text, %s::bigint, %s::integer)", [*handling.task, delay])

    def stop(self) -> None:
        """The platform ends its instance."""
        self.polling, self.stopped = False, True
        self.conn.execute("select pgflow.mark_worker_stopped(%s)", [self.id])

    def _shake_hands(self, invocation: str | None) -> bool:
        if not invocation:
            add = "insert into pgflow.worker_functions (function_name) values (%s) on conflict do nothing"
            self.conn.execute(add, [self.function])
            invocation = self._value("select pgflow.reserve_worker_invocation(%s)", self.function)
        if self._value("select pgflow.reconcile_worker_invocation(%s, %s)", self.function, invocation) != "pending":
            return False
        if differences := self.code.flow and self.code.flow.compile(self.conn):
            reason = f"Flow shape mismatch: {'; '.join(differences)}"
            self._value("select pgflow.dismiss_worker_invocation(%s, %s, %s)", self.function, invocation, reason)
            return False
        accept = "select count(*) > 0 from pgflow.accept_worker_invocation(%s, %s, %s, %s, '0.18.0')"
        return bool(self._value(accept, self.function, invocation, self.id, self.code.queue))

    def _track(self) -> None:
        mode = ", 'process'" if self.code.is_process else ""
        self.conn.execute(f"select pgflow.track_worker_function(%s{mode})", [self.function])

    def _value(self, query: str, *params: object) -> Any:
        return self.conn.execute(query, params).fetchall()[0][0]
