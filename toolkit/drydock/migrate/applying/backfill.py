"""Runs one UPDATE or DELETE as many short transactions, walking the table's primary key."""

from dataclasses import replace

from psycopg import sql

from drydock.db.errors import InvalidInputError
from drydock.migrate.applying.session import MigrationSession
from drydock.migrate.ledger.entries import Cursor
from drydock.migrate.reading.lexer import Statement
from drydock.migrate.reading.syntax import assigned_columns, outermost, parsed, quoted, relation_name

_KEY = """
    select a.attname, pg_catalog.format_type(a.atttypid, a.atttypmod)
    from pg_catalog.pg_index i
    cross join unnest(i.indkey) with ordinality k (number, position)
    join pg_catalog.pg_attribute a on a.attrelid = i.indrelid and a.attnum = k.number
    where i.indrelid = pg_catalog.to_regclass(%s) and i.indisprimary and k.position <= i.indnkeyatts
    order by k.position
"""


class Backfill:
    """Covers the rows that exist when it starts, each exactly once."""

    def __init__(self, session: MigrationSession, statement: Statement) -> None:
        self.session = session
        self.statement = statement
        session.retrying(lambda: session.execute(replace(statement, sql=f"explain {statement.sql}")))
        tree = parsed(statement)
        if tree is None:
            raise self._refusal("its syntax is newer than Drydock's parser")
        self._table = relation_name(tree.relation)
        self._alias = quoted(tree.relation.alias.aliasname or tree.relation.relname)
        self._key: dict[str, str] = dict(session.conn.execute(_KEY, [self._table]).fetchall())
        if not self._key:
            raise self._refusal(f"{self._table} has no primary key to walk")
        if assigned_columns(statement) & {name.lower() for name in self._key}:
            raise self._refusal("it changes the primary key, and so would meet rows twice")
        self._columns = [f"{self._alias}.{quoted(name)}" for name in self._key]
        self._head, self._condition = _around_where(statement)

    def start(self) -> Cursor | None:
        """None for an empty table."""
        last = self._last_key(f"{self._table} {self._alias}")
        return Cursor(end=last) if last else None

    def estimate(self) -> int:
        plan = self._row(f"explain (format json) select from {self._table}")
        return int(plan[0][0]["Plan"]["Plan Rows"])  # type: ignore[index]

    def run_batch(self, cursor: Cursor, size: int) -> Cursor:
        """Call in the transaction that also stores the cursor. It is finished when `after` equals `end`."""
        columns = ", ".join(self._columns)
        within = self._between(cursor.after, cursor.end)
        batch = f"(select {columns} from {self._table} {self._alias} where {within} order by {columns} limit {size})"
        *last, seen = self._last_key(f"{batch} {self._alias}", "count(*) over ()") or [*cursor.end, "0"]
        upto = last if int(seen) == size else cursor.end
        bounded = f"{self._head} where {self._between(cursor.after, upto)} and ({self._condition}\n)"
        changed = self.session.execute(replace(self.statement, sql=bounded)).rowcount
        return Cursor(cursor.end, upto, cursor.seen + int(seen), cursor.changed + changed)

    def _last_key(self, source: str, *more: str) -> list[str]:
        # JSON spells dates and numbers the same under every session's settings.
        texts = ", ".join(f"pg_catalog.to_jsonb({column}) #>> '{{}}'" for column in (*self._columns, *more))
        descending = ", ".join(f"{column} desc" for column in self._columns)
        return [str(value) for value in self._row(f"select {texts} from {source} order by {descending} limit 1")]

    def _between(self, after: list[str] | None, upto: list[str]) -> str:
        def compared(operator: str, key: list[str]) -> str:
            values = (f"{sql.quote(value)}::{kind}" for value, kind in zip(key, self._key.values(), strict=True))
            return f"({', '.join(self._columns)}) {operator} ({', '.join(values)})"

        return f"{compared('>', after)} and {compared('<=', upto)}" if after else compared("<=", upto)

    def _row(self, query: str) -> tuple[object, ...]:
        return self.session.execute(replace(self.statement, sql=query)).fetchone() or ()

    def _refusal(self, reason: str) -> InvalidInputError:
        return InvalidInputError(
            f"{self.statement.place}: this cannot run as a backfill: {reason}.", "Remove its drydock:backfill line."
        )


def _around_where(statement: Statement) -> tuple[str, str]:
    """The text before the statement's own WHERE, and its condition. RETURNING has no reader, and is dropped."""
    source = statement.sql.encode()
    keywords = {token.word: token for token in outermost(source)}
    end = keywords["returning"].start if "returning" in keywords else len(source)
    if where := keywords.get("where"):
        return source[: where.start].decode(), source[where.end : end].decode()
    return source[:end].decode(), "true"
