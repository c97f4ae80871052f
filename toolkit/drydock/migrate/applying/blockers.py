"""Sees, from a second connection, who a migration is waiting for."""

import contextlib
import math
import threading
import time
from dataclasses import dataclass
from datetime import datetime

import psycopg

from drydock.db.connect import Connection, connect
from drydock.db.errors import DrydockError
from drydock.durations import format_duration
from drydock.migrate.errors import without_passwords
from drydock.migrate.observer import Observer
from drydock.polling import looks
from drydock.wording import listing

_REMIND_EVERY = 10.0
_STALLED_AFTER = 2.0

# Without pg_read_all_stats another role's session shows little, but only autovacuum has no role at all.
_SESSION = """
    a.pid, a.pid is not null and a.usesysid is null, a.usename, a.application_name, a.state,
    extract(epoch from clock_timestamp() - a.xact_start)::float8, left(a.query, 1000)
"""
_IS_WAITING = "select from pg_catalog.pg_stat_get_activity(%s) where wait_event_type = 'Lock'"
# A concurrent index build waits for every snapshot, and so for the very query that looks at it.
_BLOCKING = f"""
    select l.waitstart, extract(epoch from clock_timestamp() - l.waitstart)::float8,
        c.relnamespace::regnamespace || '.' || quote_ident(c.relname), {_SESSION}
    from pg_locks l
    left join pg_class c on c.oid = coalesce((select oid from pg_class where reltoastrelid = l.relation), l.relation)
    cross join unnest(pg_blocking_pids(l.pid)) blocker (pid)
    left join pg_stat_activity a on a.pid = blocker.pid
    where l.pid = %(pid)s and not l.granted and blocker.pid <> pg_backend_pid()
        and a.application_name is distinct from 'drydock migrate watcher'
    order by a.xact_start
"""
_HOLDING = f"""
    select null, {_SESSION} from pg_locks l join pg_stat_activity a using (pid)
    where l.locktype = 'advisory' and l.granted and (l.classid, l.objid, l.objsubid) = (%s, %s, 2)
        and l.database = (select oid from pg_database where datname = current_database())
"""


@dataclass(frozen=True)
class Blocker:
    table: str | None
    pid: int | None
    is_autovacuum: bool
    role: str | None
    application: str | None
    state: str | None
    seconds: float | None
    query: str | None

    def __str__(self) -> str:
        if self.pid is None:
            return "a prepared transaction, or a session that has just ended"
        age = None if self.seconds is None else f"transaction open for {format_duration(self.seconds)}"
        facts = ", ".join(filter(None, ("autovacuum" if self.is_autovacuum else self.role, self.application, age)))
        query = " ".join(without_passwords(self.query or "").split())[:100]
        return f"pid {self.pid} ({facts}{f'; {self.state}: {query}' if self.state else ''})"


@dataclass
class Wait:
    """One wait for a lock. It is only sampled, so its length is known to lie between two bounds."""

    began: float
    at_least: float
    ended_by: float | None = None

    @property
    def at_most(self) -> float:
        return (self.ended_by or time.monotonic()) - self.began


def describe(blockers: list[Blocker]) -> str:
    table = next((each.table for each in blockers if each.table), None)
    return f"a lock{f' on {table}' if table else ''} held by {listing(blockers, most=3) or 'another session'}"


def advisory_holders(conn: Connection, key: tuple[int, int]) -> list[Blocker]:
    return [Blocker(*row) for row in conn.execute(_HOLDING, key)]


class Watcher:
    """A lock wait is over before it fails, so the blocker has to be seen while it lasts."""

    def __init__(self, dsn: str | None, observer: Observer, lock_timeout: float) -> None:
        self.pid: int | None = None
        """The backend to watch; None between statements."""
        self.place = ""
        self.blockers: list[Blocker] = []
        self.waits: dict[datetime, Wait] = {}
        """Those of the current statement, by when they began."""
        self._usual_timeout = lock_timeout
        self._timeouts = {lock_timeout}
        self._dsn = dsn
        self._observer = observer
        self._told: tuple[object, float] = (None, 0.0)
        self._watched = (math.inf, -math.inf)
        """From when to when its looks have been answered without a break."""
        self._closing = False
        self._stirred = threading.Event()
        self._thread: threading.Thread | None = None
        # Connected beforehand, or the first wait could be over by then. A server with no connection to spare must
        # still get its migration.
        with contextlib.suppress(DrydockError):
            self._thread = threading.Thread(target=self._watch, args=[self._connect()], daemon=True)
            self._thread.start()

    @property
    def is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    @property
    def shortest_timeout(self) -> float:
        return min(self._timeouts)

    def has_watched_since(self, began: float, patience: float = 0) -> bool:
        """`patience` is for a look that is only slow. One that a pooler holds back is not answered at all."""
        lately = max(began, time.monotonic() - _STALLED_AFTER)
        for _ in looks(patience, 0.01):
            if self._watched[0] > began or self._watched[1] >= lately:
                break
        return self._watched[0] <= began and self._watched[1] >= lately

    def start_afresh(self) -> None:
        self._timeouts, self._told = {self._usual_timeout}, (None, 0.0)

    def close(self) -> None:
        self._closing = True
        self._stirred.set()
        if self._thread:
            self._thread.join(timeout=2)

    def keep_pace_with(self, lock_timeout: float) -> None:
        """And with the earlier ones, since the end of a transaction can bring any of them back."""
        self._timeouts = self._timeouts | {lock_timeout}
        self._stirred.set()

    def tell(self, message: str, about: object) -> None:
        """Say it when it is news, and again now and then."""
        quiet_for = time.monotonic() - self._told[1]
        if quiet_for >= (_REMIND_EVERY if about == self._told[0] else 1):
            self._told = (about, time.monotonic())
            self._observer.waiting(message)

    def _connect(self) -> Connection:
        conn = connect(self._dsn, purpose="migrate watcher")
        self._watched = (time.monotonic(), -math.inf)
        return conn

    def _watch(self, conn: Connection) -> None:
        with contextlib.suppress(psycopg.Error, DrydockError):
            while self._watch_until_lost(conn) and not self._closing:
                conn = self._connect()

    def _watch_until_lost(self, conn: Connection) -> bool:
        """Whether it ended because the connection broke."""
        with contextlib.closing(conn):
            try:
                while not self._closing:
                    asked_at = time.monotonic()
                    self._look(conn)
                    now = time.monotonic()
                    self._watched = (now if now - asked_at > _STALLED_AFTER else self._watched[0], asked_at)
                    if self._stirred.wait(self._pause()):
                        self._stirred.clear()
            except psycopg.Error:
                self._watched = (math.inf, -math.inf)
                return conn.broken
        return False

    def _look(self, conn: Connection) -> None:
        if (pid := self.pid) is None:
            conn.execute("select")  # An idle connection may be closed, and that has to show before it is needed.
        else:
            self._sample(conn, pid)

    def _pause(self) -> float:
        """A look just before a wait would run out tells one that was granted late from one that timed out."""
        usual, now = min(max(self.shortest_timeout / 3, 0.002), 0.1), time.monotonic()
        last_looks = (wait.began + timeout * 0.95 - now for wait in self.waits.values() for timeout in self._timeouts)
        return min([usual, *(pause for pause in last_looks if pause > 0)])

    def _sample(self, conn: Connection, pid: int) -> None:
        place, waits = self.place, self.waits
        # Planning the whole question takes longer than many a statement does.
        is_waiting = conn.execute(_IS_WAITING, [pid]).rowcount
        asked_at = time.monotonic()
        rows = conn.execute(_BLOCKING, {"pid": pid}).fetchall() if is_waiting else []
        since, age = rows[0][:2] if rows else (None, None)
        for wait in waits.values():
            wait.ended_by = wait.ended_by or time.monotonic()
        if since:
            waits[since] = Wait(asked_at - age, age)
        if found := [Blocker(*row[2:]) for row in rows]:
            self.blockers = found
            self.tell(f"{place} is waiting for {describe(found)}", about=found[0].pid)
