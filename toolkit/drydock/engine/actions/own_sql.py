"""A runbook's own SQL: changes, waits and assertions."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from drydock.engine.actions.base import Checking, DatabaseAction
from drydock.engine.actions.outside.lone_statement import LoneStatement
from drydock.engine.actions.statements import OwnCondition, OwnSql, Statements
from drydock.engine.language.sql_text import Sql
from drydock.engine.language.values import as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.model import Check, Verdict
from drydock.wording import count

_LOOK_LIMIT = 60.0
USUAL_TIMEOUTS = {True: timedelta(minutes=1), False: timedelta(hours=1)}
"""Of a statement in a transaction, and of one outside."""
_CONDITION_HELP = "A query whose first column must be true in every row."
_CONDITION_CHECK = "The condition is true. No row, or a null, does not pass."


def check_condition(ctx: Context, condition: Sql, limit: float = _LOOK_LIMIT) -> Check:
    """Only true in every row passes. No row, a null or another type is unknown."""
    with ctx.session.statement_limit(limit):
        found = condition.run(ctx.conn, most_rows=None)
    others = [row for row in found.rows if not row or row[0] is not True]
    if found.rows and not others:
        return Check(Verdict.PASS, "The condition is true.")
    details = tuple(
        ", ".join(f"{column}: {as_text(value)}" for column, value in zip(found.columns[1:], row[1:], strict=True))
        for row in others[:20]
        if len(row) > 1
    )
    if any(row and row[0] is False for row in others):
        return Check(Verdict.FAIL, "The condition is false.", details)
    gave = "no row" if not others else "null" if others[0][:1] in ((), (None,)) else repr(others[0][0])
    return Check(Verdict.UNKNOWN, f"The condition gave {gave}, which is neither true nor false.", details)


def _one_line(sql: Sql) -> str:
    return " ".join(str(sql).split())


@dataclass(frozen=True, kw_only=True)
class RunSql(DatabaseAction):
    """Runs SQL, and commits it in one transaction with the step's journal entry.

    With `transaction: false`, it runs a single statement outside any transaction, such as `CREATE INDEX CONCURRENTLY`.
    The step then has no results.

    Results come from the last statement. `count` is the number of rows returned or changed. `rows` holds the first 100
    rows, each as a mapping. `row` is the first row, and `value` is its first column.
    """

    relies_on_fence = True
    run: Annotated[Sql, "One or more statements."]
    verify_: Annotated[Sql | None, "A condition that must be true afterwards, or the step is rolled back."] = None
    undo_: Annotated[Sql | None, "The SQL that `abort` runs. It can use this step's own results."] = None
    timeout: Annotated[
        timedelta | None, "The timeout of each statement. By default 1m, or 1h outside a transaction."
    ] = None
    transaction: Annotated[bool, "With `false`, the statement and its undo run outside any transaction."] = True
    assume_session: Annotated[
        bool, "Declares that the connection pooler is in session mode, as `transaction: false` needs."
    ] = False
    statements = Statements(language=OwnSql())

    def describe(self) -> str:
        return f"Run SQL{'' if self.transaction else ' outside a transaction'}: {_one_line(self.run)}"

    def describe_check(self) -> str:
        return f"This is true: {_one_line(self.verify_)}" if self.verify_ else "PostgreSQL reports no error."

    def describe_undo(self) -> str:
        return (
            f"Runs SQL: {_one_line(self.undo_)}" if self.undo_ else "What it changes cannot be undone; abort says so."
        )

    @property
    def _limit(self) -> timedelta:
        return USUAL_TIMEOUTS[self.transaction] if self.timeout is None else self.timeout

    def _alone(self, sql: Sql, key: str = "statement") -> LoneStatement:
        return LoneStatement(sql, key, self._limit, self.assume_session)

    def preflight(self, ctx: Context) -> list[str]:
        if not self.transaction:
            self._alone(self.run).require_session(ctx)
        return []

    def execute(self, ctx: StepContext) -> None:
        if self.transaction:
            super().execute(ctx)
            return
        result = Result("The statement ran." if self._alone(self.run).run(ctx) else "The statement had taken effect.")
        with ctx.transaction():
            if not (check := self.verify(ctx, result)).passed:
                raise StepFailure(f"{check.summary} The statement has run, and is not run again.", check.details)
            ctx.finish(result)

    def undo(self, ctx: StepContext) -> None:
        if self.transaction:
            super().undo(ctx)
        elif "undo statement" in ctx.memo or self._alone(self.run).took_effect(ctx) is not False:
            if self.undo_:
                self._alone(self.undo_, "undo statement").run(ctx)
            ctx.finish_undo(self._undone())

    def _undone(self) -> Undone:
        if self.undo_:
            return Undone(f"Ran its undo: {_one_line(self.undo_)}")
        return Undone(f"The SQL has no undo: {_one_line(self.run)}", complete=False)

    def apply(self, ctx: StepContext) -> Result:
        with ctx.settings.adopting(), ctx.session.statement_limit(self._limit.total_seconds()):
            written_before = _rows_written(ctx)
            found = self.run.run(ctx.conn)
            wrote = _rows_written(ctx) > written_before
        ctx.remember(wrote=wrote)
        rows = [dict(zip(found.columns, map(_as_result, row), strict=True)) for row in found.rows]
        first = rows[0] if rows else {}
        output = {"count": found.count, "rows": rows, "row": first, "value": next(iter(first.values()), None)}
        return Result(f"The SQL {'returned' if found.columns else 'changed'} {count(found.count, 'row')}.", output)

    def verify(self, ctx: StepContext, result: Result) -> Check:
        if not self.verify_:
            return Check(Verdict.PASS, "PostgreSQL reported no error.")
        return check_condition(ctx, self.verify_, self._limit.total_seconds())

    def undo_relies_on_fence(self, ctx: StepContext) -> bool:
        return bool(self.undo_) and (ctx.record.status == "done" or bool(ctx.memo.get("statement")))

    def revert(self, ctx: StepContext) -> Undone | None:
        if not self.undo_:
            return self._undone() if ctx.memo["wrote"] else None
        with ctx.settings.adopting(), ctx.session.statement_limit(self._limit.total_seconds()):
            self.undo_.run(ctx.conn)
        return self._undone()


def _as_result(value: object) -> object:
    """Results are kept as JSON, in which these would turn into text that means something else."""
    if isinstance(value, Decimal) and value.is_finite():
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, list):
        return [_as_result(item) for item in value]
    return f"\\x{value.hex()}" if isinstance(value, bytes) else value


def _rows_written(ctx: Context) -> int:
    """In this transaction so far, catalogs included. A select can write too, through a function."""
    query = "select coalesce(sum(n_tup_ins + n_tup_upd + n_tup_del), 0) from pg_catalog.pg_stat_xact_all_tables"
    return int(ctx.conn.execute(query).fetchall()[0][0])


@dataclass(frozen=True, kw_only=True)
class Wait(Checking):
    """Waits until a SQL condition is true.

    If the step times out, it shows the query's other columns, so use them to say what is in the way.
    """

    until: Annotated[Sql, _CONDITION_HELP]
    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=5)
    statements = Statements(language=OwnCondition("until"), patience=("timeout",))

    def describe(self) -> str:
        return f"Wait up to {as_text(self.timeout)} until: {_one_line(self.until)}"

    def describe_check(self) -> str:
        return _CONDITION_CHECK

    def patience(self) -> timedelta:
        return self.timeout

    def check(self, ctx: Context) -> Check:
        return check_condition(ctx, self.until)


@dataclass(frozen=True, kw_only=True)
class Assert(Checking):
    """Stops the run unless a SQL condition is true.

    If the condition is not true, the step shows the query's other columns.
    """

    that: Annotated[Sql, _CONDITION_HELP]
    message: Annotated[str, "What to tell the operator if the condition is not true."] = ""
    statements = Statements(language=OwnCondition("that"))

    def describe(self) -> str:
        return f"Check: {_one_line(self.that)}"

    def describe_check(self) -> str:
        return _CONDITION_CHECK

    def check(self, ctx: Context) -> Check:
        check = check_condition(ctx, self.that)
        return check if check.passed else Check(check.verdict, f"{check.summary} {self.message}".strip(), check.details)
