"""Runs a file that cannot be one transaction: step by step, with the ledger row as its journal."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psycopg
from msgspec.structs import replace

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.migrate.applying.atomic import fire_deferred_triggers, run_checks, run_step
from drydock.migrate.applying.autocommit import AutocommitStatement, autocommit_work
from drydock.migrate.applying.backfill import Backfill
from drydock.migrate.applying.session import MigrationSession, StatementError
from drydock.migrate.errors import InDoubtError, MigrationError, without_passwords
from drydock.migrate.ledger.entries import Cursor, InDoubt, Progress
from drydock.migrate.reading.directives import BackfillPace
from drydock.migrate.reading.lexer import Statement, split
from drydock.migrate.reading.script import ParsedFile, Step, chain, changes_only_the_session
from drydock.migrate.reading.syntax import is_known_syntax
from drydock.wording import count

REFUSED_IN_A_TRANSACTION = ("25001", "2D000")


@dataclass
class Stepwise:
    session: MigrationSession
    script: ParsedFile
    progress: Progress
    store: Callable[[Progress | None], None]
    """Writes the progress to the ledger, or with None, that the file is finished."""

    def run(self, in_doubt: str | None = None) -> None:
        """`in_doubt` is the operator's word, retry or done, on a statement whose fate the database cannot tell."""
        self._restore_session()
        self._proofread()
        if self.progress.doubt:
            self._settle(self.progress.doubt, in_doubt)
        if self.progress.cursor:
            self._check_cursor(self.progress.cursor, in_doubt)
        if self.progress == Progress():
            self._in_transaction(lambda: run_checks(self.session, self.script.requires, "require"))
        for step in self.script.steps[self.progress.steps_done :]:
            if step.pace:
                self._backfill(step, step.pace)
            elif step.needs_autocommit:
                self._run_uncovered(step)
            elif self._run_covered(step):
                return
        self._in_transaction(self._finish)

    def _proofread(self) -> None:
        """A slip in the last line should not leave the file half applied. The server has the last word on syntax."""
        for statement in self.script.statements:
            if not is_known_syntax(statement):
                self.session.check_syntax(statement)
        for step in self.script.steps:
            if not step.opening and step.first.matches("lock|savepoint"):
                raise MigrationError(
                    f"{step.first.place}: this would end at once, since the file runs step by step.\n"
                    f"  statement: {step.first.summary}",
                    "Put BEGIN and COMMIT around it and the statements that rely on it.",
                )

    def _restore_session(self) -> None:
        done = self.script.steps[: self.progress.steps_done]
        if len(done) < self.progress.steps_done or chain("", done) != self.progress.digest:
            raise InvalidInputError(
                f"{self.script.file} is partly applied, and the part that has run was changed since.",
                f"Put back its first {count(self.progress.steps_done, 'step')}. What comes after may be corrected.",
            )
        for step in done:
            for statement in step.statements:
                if changes_only_the_session(statement) and not step.rolls_back:
                    self.session.execute(statement)

    def _run_covered(self, step: Step) -> bool:
        """The last step commits together with the verify queries and the finished row. True if this was it."""
        is_last = step is self.script.steps[-1]

        def work() -> None:
            run_step(self.session, step)
            fire_deferred_triggers(self.session, step)
            self._finish() if is_last else self._write(self._past(step))

        try:
            self._in_transaction(work, _opening(step))
        except StatementError as error:
            if step.opening or error.sqlstate not in REFUSED_IN_A_TRANSACTION:
                raise
            self._run_uncovered(step)
            return False
        self.progress = self._past(step)
        return is_last

    def _run_uncovered(self, step: Step) -> None:
        statement = step.first
        work = autocommit_work(self.session, statement)
        before = work.before()
        self._save(replace(self.progress, doubt=InDoubt(statement.line, without_passwords(statement.sql), before)))
        try:
            with self._outliving_the_runner():
                work.run()
        except StatementError:
            self._tidy_after_failure(work, before)
            raise
        self._save(self._past(step))

    def _tidy_after_failure(self, work: AutocommitStatement, before: list[str]) -> None:
        """An invalid index would slow every write. A routine may have committed a part, and so stays in doubt."""
        with contextlib.suppress(DrydockError, psycopg.Error):
            if not work.took_effect(before) and not work.statement.matches("call|do"):
                self._save(replace(self.progress, doubt=None))

    def _settle(self, doubt: InDoubt, answer: str | None) -> None:
        following = self.script.steps[self.progress.steps_done :][:1]
        is_same = following and without_passwords(following[0].first.sql).split() == doubt.sql.split()
        # If the file was corrected meanwhile, the journal's text counts.
        pieces = [following[0].first] if is_same else split(self.script.file, "\n" * (doubt.line - 1) + doubt.sql)
        old = next(piece for piece in pieces if isinstance(piece, Statement))
        took_effect = autocommit_work(self.session, old).took_effect(doubt.before)
        if took_effect is None and answer is None:
            raise InDoubtError(
                f"{old.place} was cut off, and the database cannot tell how much of it took effect.\n"
                f"  statement: {old.summary}",
                "Look, then add --in-doubt retry to run it again, or --in-doubt done to go on after it.",
            )
        is_done = answer == "done" if took_effect is None else took_effect
        said = "had taken effect" if is_done else "runs again"
        self.session.observer.note(f"{old.place} was cut off last time, and {said}: {old.summary}")
        self._save(self._past(following[0]) if is_done and is_same else replace(self.progress, doubt=None))

    def _check_cursor(self, cursor: Cursor, answer: str | None) -> None:
        """Another statement must not skip rows on the strength of this one's progress."""
        following = self.script.steps[self.progress.steps_done :][:1]
        if chain("", following) == cursor.digest:
            return
        if answer is None:
            raise InDoubtError(
                f"A backfill in {self.script.file} was changed after it had covered {count(cursor.seen, 'row')}.",
                "Add --in-doubt retry to start again from the first row, or --in-doubt done to go on after those.",
            )
        goes_on = answer == "done" and following and following[0].pace
        self._save(replace(self.progress, cursor=cursor if goes_on else None))

    def _backfill(self, step: Step, pace: BackfillPace) -> None:
        session, label = self.session, step.first.place
        backfill = Backfill(session, step.first)
        cursor = self.progress.cursor or session.retrying(backfill.start)
        total = session.retrying(backfill.estimate)

        def batch() -> Progress:
            assert cursor is not None
            with session.transaction():
                moved = replace(backfill.run_batch(cursor, pace.batch), digest=chain("", [step]))
                progress = replace(self.progress, cursor=moved)
                fire_deferred_triggers(session, step)
                self._write(progress)
            return progress

        while cursor and cursor.after != cursor.end:
            session.observer.progress(label, cursor.seen, max(total, cursor.seen + 1))
            if cursor.after:
                time.sleep(pace.pause.total_seconds())
            self.progress = session.retrying(batch)
            cursor = self.progress.cursor
        if cursor:
            session.observer.progress(label, cursor.seen, cursor.seen)
            session.observer.note(f"{label}: changed {cursor.changed:,} of {count(cursor.seen, 'row')}")
        self._save(self._past(step))

    @contextlib.contextmanager
    def _outliving_the_runner(self) -> Iterator[None]:
        """If the runner dies, an index build that goes on to its end is worth more than one that is cancelled."""
        usual = self.session.value("show client_connection_check_interval")
        self.session.conn.execute("set client_connection_check_interval = 0")
        yield
        self.session.value("select pg_catalog.set_config('client_connection_check_interval', %s, false)", usual)

    def _past(self, step: Step) -> Progress:
        return Progress(self.progress.steps_done + 1, chain(self.progress.digest, [step]))

    def _finish(self) -> None:
        run_checks(self.session, self.script.verifies, "verify")
        self._write(None)

    def _save(self, progress: Progress) -> None:
        self._in_transaction(lambda: self._write(progress))
        self.progress = progress

    def _write(self, progress: Progress | None) -> None:
        self.session.use_own_settings()
        self.session.confirm_session_lock()
        self.store(progress)

    def _in_transaction(self, work: Callable[[], None], opening: str = "begin read write") -> None:
        def attempt() -> None:
            with self.session.transaction(opening):
                work()

        self.session.retrying(attempt)


def _opening(step: Step) -> str:
    """The file's own isolation level. The transaction has to stay writable, for the journal."""
    if not step.opening:
        return "begin read write"
    return "; ".join([step.opening.sql, *(each.sql for each in step.modes), "set transaction read write"])
