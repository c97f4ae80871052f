"""Runs a file's steps inside a transaction that the caller commits together with the ledger row."""

from collections.abc import Iterable
from dataclasses import replace

from drydock.migrate.applying.indexes import require_valid_index
from drydock.migrate.applying.session import MigrationSession
from drydock.migrate.errors import MigrationError
from drydock.migrate.reading.lexer import Statement
from drydock.migrate.reading.script import ParsedFile, Step


def run_script(session: MigrationSession, script: ParsedFile, quiet: bool = False) -> None:
    """Afterwards the session is as it was before."""
    run_checks(session, script.requires, "require")
    for step in script.steps:
        run_step(session, step, quiet)
    if script.steps:
        fire_deferred_triggers(session, script.steps[-1])
    run_checks(session, script.verifies, "verify")
    session.clean_up()
    forget_prepared(session, script)


def forget_prepared(session: MigrationSession, script: ParsedFile) -> None:
    if any(statement.matches("prepare") for statement in script.statements):
        session.conn.execute("deallocate all")


def run_step(session: MigrationSession, step: Step, quiet: bool = False) -> None:
    modes = step.modes
    if step.rolls_back:
        session.conn.execute("savepoint drydock_step")
    for statement in step.statements:
        if statement not in modes:
            session.execute(statement, quiet)
        if statement.matches("create (unique )?index if not exists"):
            require_valid_index(session, statement)
    if step.rolls_back:
        session.conn.execute("rollback to drydock_step; release drydock_step")


def fire_deferred_triggers(session: MigrationSession, step: Step) -> None:
    """Now, and not at the commit, so that they run under the file's settings and fail with its name."""
    sql = "set constraints all immediate -- the deferred checks of all statements up to this line"
    session.execute(replace(step.statements[-1], sql=sql, words=("set",), data=None))


def run_checks(session: MigrationSession, queries: Iterable[Statement], directive: str) -> None:
    for query in queries:
        session.conn.execute("savepoint drydock_check; set local transaction_read_only = on")
        cursor = session.execute(query)
        rows = cursor.fetchall() if cursor.description else []
        session.conn.execute("rollback to drydock_check; release drydock_check")
        wrong = [row for row in rows if not row or any(value is not True for value in row)]
        if wrong or not rows:
            found = ", ".join("null" if v is None else str(v).lower() for v in wrong[0])[:200] if wrong else "no row"
            raise MigrationError(
                f"{query.place}: the {directive} query returned {found}, not true.\n  query: {query.summary}"
            )
