"""A runner's connection: the lock that keeps runners apart, limits on lock waits, and retries."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.pq import DiagnosticField, TransactionStatus

from drydock.db.connect import DEFAULT_DEADLINE, Connection, connect
from drydock.db.errors import ConfigurationError, InvalidLimitError, UnreachableError
from drydock.db.redaction import redact_pieces
from drydock.db.settings import DURABLE, FOR_MIGRATIONS
from drydock.durations import format_duration
from drydock.migrate.applying.blockers import Watcher, advisory_holders, describe
from drydock.migrate.applying.reuse import Reuse
from drydock.migrate.applying.timeouts import lock_timeout, refuse_a_swallowed_timeout, refuse_unwatched
from drydock.migrate.errors import LockDeadlineError, MigrationError, without_passwords
from drydock.migrate.observer import Observer
from drydock.migrate.reading.lexer import Statement
from drydock.migrate.reading.syntax import passing_on_lock_timeouts
from drydock.polling import looks

T = TypeVar("T")

RUNNER_LOCK = (0x64726B64, 0x6D696772)
_LONGEST_SETTING = 24 * 86400
_WORTH_RETRYING = ("55P03", "40P01", "40001")

# A runner that is killed or frozen must not leave its table locks behind. Some platforms cannot check the socket.
_LOCKS_END_WITH_THE_RUNNER = """
    set local idle_in_transaction_session_timeout = '30s';
    do $$ begin set local client_connection_check_interval = '250ms';
    exception when invalid_parameter_value then null; end $$
"""
_TRY_LOCK = "select case when pg_catalog.pg_try_advisory_{}({}, {}) then pg_catalog.pg_backend_pid() else 0 end"
_DURABLE_COMMIT = f"select pg_catalog.set_config('synchronous_commit', {DURABLE['synchronous_commit']}, true); commit"
# Behind a pooler the server connection goes on to serve others.
_CLEAN_SESSION = """
    close all; reset session authorization; reset role; reset all; set client_encoding = 'utf8';
    discard temp; unlisten *
"""
_OWN_SETTINGS = """
    set local session authorization default; set local role to default; set local client_encoding = 'utf8';
    set local search_path = pg_catalog, pg_temp; set local statement_timeout to default
"""


@dataclass(frozen=True)
class Limits:
    lock_timeout: float = 0.1
    """Seconds for which one attempt may queue for a lock, and so hold up the queries behind it."""
    deadline: float = 300.0
    """Seconds after which to stop trying."""
    assume_session: bool = False
    """Trust that the pooler in between keeps one server connection for the whole session."""

    def __post_init__(self) -> None:
        if not 0.001 <= self.lock_timeout <= _LONGEST_SETTING or self.deadline > _LONGEST_SETTING:
            raise InvalidLimitError("The lock timeout must be at least 1ms, and it and the deadline at most 24d.")


class StatementError(MigrationError):
    """PostgreSQL refused a statement of the file."""

    def __init__(self, statement: Statement, error: psycopg.Error) -> None:
        self.statement = statement
        self.sqlstate = error.sqlstate
        diag = error.diag
        before = passing_on_lock_timeouts(statement)[: int(diag.statement_position or 1) - 1]
        line = statement.line + before.count("\n")
        problem = redact_pieces(diag.message_primary or " ".join(str(error).split()))
        if error.sqlstate == "42601" and before.lower().split()[-1:] == ["password"]:
            problem, statement = "syntax error after PASSWORD", replace(statement, sql=f"{before}...")
        more = {"detail": diag.message_detail, "hint": diag.message_hint, "where": diag.context}
        if error.sqlstate == "42601" and "\xa0" in statement.sql:
            more["hint"] = "The statement has a no-break space (U+00A0), which SQL reads as a letter."
        lines = [
            f"{statement.file}:{line}: {problem}",
            f"  statement: {statement.summary}",
            *(
                f"  {label}: {' '.join(redact_pieces(text[:5000]).split())[:500]}"
                for label, text in more.items()
                if text
            ),
        ]
        super().__init__(without_passwords("\n".join(lines)))


class MigrationSession(contextlib.AbstractContextManager["MigrationSession"]):
    """Use as a context manager. Each file finds it as new, as it would find a new psql."""

    def __init__(self, dsn: str | None, limits: Limits, observer: Observer) -> None:
        self.limits = limits
        self.observer = observer
        self._dsn = dsn
        self._lock_timeout = f"{limits.lock_timeout * 1000:.0f}ms"
        self._guard = f"{_LOCKS_END_WITH_THE_RUNNER}; set local lock_timeout = '{self._lock_timeout}'"
        self._runs_files = False
        """Until `start_afresh` it runs only Drydock's own SQL, which calls nobody's routines."""
        self._stamp: object = None
        self._reuse: Reuse | None
        self._watcher: Watcher
        self._open()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start_afresh(self) -> None:
        """Call before each file. A new connection would cost more than a small file does, so this one may stay."""
        if self._runs_files and not self._reset():
            self.close()
            self._open()
        self._runs_files = True
        # Behind a pooler, DISCARD ALL could reach somebody else's server connection.
        if self._has_own_backend and not self._reuse:
            self._reuse = Reuse(self.conn)

    def _reset(self) -> bool:
        with contextlib.suppress(psycopg.Error):
            if self._reuse and self._watcher.is_running and self._reuse.reset():
                self._holds_session_lock = False
                self._watcher.start_afresh()
                return True
        return False

    def _connect(self) -> Connection:
        """The connection that was closed just now counts against a limit until its backend has gone."""
        for is_last in looks(1, 0.05):
            try:
                conn = connect(self._dsn, purpose="migrate", pin=FOR_MIGRATIONS)
                break
            except UnreachableError as error:
                if is_last or "too many" not in error.message:
                    raise
        return conn

    def _open(self) -> None:
        self.conn = self._connect()
        # Asked before the watcher starts, which could otherwise take a session pooler's only server connection.
        self._pid: int = self.value("select pg_catalog.pg_backend_pid()")
        # A pooler answers the handshake itself, with a process id of its own making.
        self._has_own_backend = self._pid == self.conn.info.backend_pid
        self._reuse = None
        self._watcher = Watcher(self._dsn, self.observer, self.limits.lock_timeout)
        self._holds_session_lock = False

    def close(self) -> None:
        with contextlib.suppress(psycopg.Error):
            if self._holds_session_lock:
                self.conn.execute("select pg_catalog.pg_advisory_unlock_all()")
        self.conn.close()
        self._watcher.close()

    def value(self, query: str | bytes | sql.Composed, *params: object) -> Any:
        row = self.conn.execute(query, params or None).fetchone()
        return row[0] if row else None

    @contextlib.contextmanager
    def transaction(self, opening: str = "begin", closing: str = "") -> Iterator[psycopg.Cursor[Any]]:
        """Runs no query of its own, so the file's SET TRANSACTION may still come.

        The cursor has the results of `opening` and, after the commit, those of `closing`.
        """
        try:
            yield (results := self.conn.execute(opening.encode()))
            with self._unhurried():
                results.execute(f"{closing}; {_DURABLE_COMMIT}".encode())
        finally:
            if self.conn.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with contextlib.suppress(psycopg.Error):
                    self.conn.execute("rollback")

    @contextlib.contextmanager
    def exclusive_transaction(self, stamp: str = "select") -> Iterator[bool]:
        """A transaction during which no other runner works. It leaves nothing in the session, so any pooler will do.

        Gives whether the query `stamp` answers as it did at the end of the last one. That costs no round trip.
        """
        lock = _TRY_LOCK.format("xact_lock", *RUNNER_LOCK)
        opening = f"begin isolation level read committed; {self._guard}; {lock}; {stamp}"
        for _ in self._turns():
            has_lock = False
            try:
                with self.transaction(opening, closing=stamp) as results:
                    if has_lock := self._took_lock(results.set_result(-2)):
                        yield results.set_result(-1).fetchone() == self._stamp
            except psycopg.errors.LockNotAvailable:
                if has_lock:  # Otherwise `stamp` has waited for the runner whose turn it is, such as an upgrade.
                    raise
            if has_lock:
                self._stamp = results.fetchone()
                return

    def clean_up(self) -> None:
        """Inside a file's transaction: undo what the file has done to the session, and limit lock waits again."""
        self.conn.execute(f"{_CLEAN_SESSION}; {self._guard}")

    def require_own_backend(self, need: str) -> None:
        if not self._has_own_backend and not self.limits.assume_session:
            raise ConfigurationError(
                f"{need}. That takes a session of its own, and this connection goes through a pooler.",
                "The file was not started. Connect straight to the server with --dsn,"
                " or add --assume-session if the pooler is in session mode.",
            )

    def lock_session(self) -> None:
        """Keep other runners out until the next file, or until this connection closes."""
        for _ in self._turns():
            if self._try_session_lock():
                break
        self._holds_session_lock = True
        self.conn.execute(_LOCKS_END_WITH_THE_RUNNER.replace("set local", "set"))
        self.limit_lock_waits()

    def confirm_session_lock(self) -> None:
        """A file's DISCARD ALL drops the lock, and a pooler in the wrong mode moves us away from it."""
        if self.value("select pg_catalog.pg_backend_pid()") != self._pid or not self._try_session_lock():
            raise MigrationError(
                "The lock that keeps runners apart was lost.", "Run this again, connected straight to the server."
            )

    def limit_lock_waits(self, unless_set: bool = False) -> None:
        self.conn.execute(
            "select pg_catalog.set_config('lock_timeout', %s, %s)"
            " where not %s or pg_catalog.current_setting('lock_timeout') = '0'",
            [self._lock_timeout, not self._holds_session_lock, unless_set],
        )

    def use_own_settings(self) -> None:
        """For the rest of the transaction, whatever role and path the file chose."""
        self.conn.execute(_OWN_SETTINGS)

    def execute(self, statement: Statement, quiet: bool = False) -> psycopg.Cursor[Any]:
        """Run a statement of the file, for as long as it takes."""

        def relay(notice: psycopg.errors.Diagnostic) -> None:
            if not quiet:
                said = without_passwords(redact_pieces(notice.message_primary or ""))
                self.observer.note(f"{statement.place}: {notice.severity}: {said}")

        self._watcher.place, self._watcher.waits, self._watcher.pid = statement.place, {}, self._pid
        if self._reuse:
            self._reuse.note(statement)
        self.conn.add_notice_handler(relay)
        try:
            began = time.monotonic()
            with self._unhurried():
                cursor = self._send(statement)
            took = time.monotonic() - began
            refuse_a_swallowed_timeout(self.conn, self._watcher, statement)
            if self._runs_files:
                refuse_unwatched(self.conn, self._watcher, statement, began, took)
        except psycopg.Error as error:
            raise StatementError(statement, error) from error
        finally:
            self._watcher.pid = None
            self.conn.remove_notice_handler(relay)
        # A file may choose its own timeout, but pg_dump's `SET lock_timeout = 0` is boilerplate.
        if statement.matches("reset|discard") or (len(statement.sql) < 500 and "lock_timeout" in statement.sql.lower()):
            self.limit_lock_waits(unless_set=True)
            self._watcher.keep_pace_with(lock_timeout(self.conn))
        return cursor

    def check_syntax(self, statement: Statement) -> None:
        """Have the server parse it, and not run it."""
        result = self.conn.pgconn.prepare(b"", statement.sql.encode())
        if result.error_field(DiagnosticField.SQLSTATE) == b"42601":
            raise StatementError(statement, psycopg.errors.error_from_result(result))

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt`, which must leave nothing behind when it fails, for as long as locks are in its way."""
        give_up = time.monotonic() + self.limits.deadline
        pause, attempts = self.limits.lock_timeout, 0
        self._watcher.blockers = []
        while True:
            attempts += 1
            try:
                return attempt()
            except StatementError as error:
                if error.sqlstate not in _WORTH_RETRYING:
                    raise
                if time.monotonic() >= give_up:
                    raise self.deadline_error(error.statement, attempts) from error
            if not self._evict_autovacuum():
                # The pause lets the queries that queued behind the attempt through.
                pause = min(pause * 2, max(1.0, self.limits.lock_timeout * 2))
                time.sleep(max(min(random.uniform(pause / 2, pause), give_up - time.monotonic()), 0))

    def deadline_error(self, statement: Statement, attempts: int = 1) -> LockDeadlineError:
        blockers = self._watcher.blockers
        pid = next((each.pid for each in blockers if each.pid and not each.is_autovacuum), None)
        return LockDeadlineError(
            f"{statement.place}: gave up after {format_duration(self.limits.deadline)}"
            f"{f' and {attempts} attempts' if attempts > 1 else ''}, waiting for {describe(blockers)}.\n"
            f"  statement: {statement.summary}",
            "Wait for it, or allow longer with --deadline."
            + (f" To end that session: select pg_terminate_backend({pid});" if pid else ""),
        )

    def _send(self, statement: Statement) -> psycopg.Cursor[Any]:
        cursor = self.conn.cursor()
        if statement.data is not None:
            with cursor.copy(statement.sql.encode()) as copy:
                copy.write(statement.data)
        elif statement.words[0] == "copy" and statement.has("to", "stdout"):
            with cursor.copy(statement.sql.encode()) as copy:
                while copy.read():
                    pass
        else:
            cursor.execute(passing_on_lock_timeouts(statement).encode())
        return cursor

    def _evict_autovacuum(self) -> bool:
        """Autovacuum yields only to one who has waited for deadlock_timeout, which a short attempt never does.

        So wait that long for the weakest lock that conflicts with it. Reads and writes do not queue behind that one.
        """
        blockers = self._watcher.blockers
        table = next((each.table for each in blockers if each.is_autovacuum), None)
        if not table:
            return False
        self._watcher.blockers = [each for each in blockers if not each.is_autovacuum]
        try:
            with self.transaction(), self._unhurried():
                self.conn.execute(
                    "select set_config('lock_timeout', (setting::int + 1000)::text, true)"
                    " from pg_settings where name = 'deadlock_timeout'"
                )
                # Unlike LOCK TABLE, this also reaches materialized views and TOAST tables. It is rolled back.
                self.conn.execute(f"alter table {table} reset (autovacuum_enabled); rollback and chain".encode())
        except (psycopg.errors.LockNotAvailable, psycopg.ProgrammingError):
            self._watcher.blockers = blockers
            return False
        return True

    def _try_session_lock(self) -> bool:
        return self._took_lock(self.conn.execute(_TRY_LOCK.format("lock", *RUNNER_LOCK)))

    def _took_lock(self, results: psycopg.Cursor[Any]) -> bool:
        [(self._pid,)] = results
        return bool(self._pid)

    def _turns(self) -> Iterator[None]:
        """Poll: a runner that queued for the lock would hold a snapshot, which an index build then waits for."""
        quiet_until = time.monotonic() + 0.2
        for is_last in looks(self.limits.deadline, 0.5):
            yield
            holders = advisory_holders(self.conn, RUNNER_LOCK)
            holder = f"another runner{f', {holders[0]}' if holders else ''}"
            if is_last:
                raise LockDeadlineError(
                    f"Gave up after {format_duration(self.limits.deadline)}, waiting for {holder}.",
                    "Run this again when that one has finished, or allow longer with --deadline.",
                )
            if time.monotonic() > quiet_until:
                self._watcher.tell(f"Waiting for {holder}", about=holders and holders[0].pid)

    @contextlib.contextmanager
    def _unhurried(self) -> Iterator[None]:
        self.conn.deadline = None
        try:
            yield
        finally:
            self.conn.deadline = DEFAULT_DEADLINE
