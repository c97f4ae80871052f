"""An invariant, and what is found when it does not hold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from drydock.engine.journal.session import Session

ROWS_SHOWN = 20

Severity = Literal["fault", "unknown", "warning"]


@dataclass(frozen=True)
class Violation:
    message: str
    remedy: str
    rows: tuple[str, ...] = ()


@dataclass(frozen=True)
class Invariant:
    name: str
    claim: str
    """What is so when it holds."""
    find: Callable[[Session], Iterable[Violation]]
    """Called in a read-only transaction."""
    severity: Severity = "fault"


def rows_of(query: str, message: str, remedy: str) -> Callable[[Session], Iterable[Violation]]:
    """For a query that gives one line of text for each offender."""

    def find(session: Session) -> Iterable[Violation]:
        counted = f"select line, count(*) over () from ({query}) as offenders (line) limit {ROWS_SHOWN}"
        if rows := session.conn.execute(counted).fetchall():
            more = [f"and {rows[0][1] - len(rows):,} more"] if rows[0][1] > len(rows) else []
            yield Violation(message, remedy, (*(line for line, _ in rows), *more))

    return find
