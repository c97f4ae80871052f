"""Reads a live database and says what is inconsistent. It changes nothing."""

from dataclasses import dataclass

import psycopg

from drydock.checks.invariants.common import COMMON
from drydock.checks.invariants.model import Invariant, Severity, Violation
from drydock.db.errors import is_connection_loss, translate
from drydock.engine.journal.session import Session
from drydock.targets.base import Target

NO_INVARIANTS = "queue-invariants"
_STATEMENT_LIMIT = 60.0


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    message: str
    remedy: str
    rows: tuple[str, ...] = ()

    @property
    def fails(self) -> bool:
        """A check that could not be made does not pass."""
        return self.severity != "warning"

    def __str__(self) -> str:
        return "\n".join((self.message, *(f"  {row}" for row in self.rows), self.remedy))


def invariants_for(target: Target) -> list[Invariant]:
    unchecked = Violation(
        f"The target {target.name} supplies no invariants, so its jobs and workers were not checked.",
        "Look at them with drydock status. To have them checked, give the target's class an invariants method.",
    )
    lacking = Invariant(NO_INVARIANTS, "The target checks its own queue.", lambda _: [unchecked], "unknown")
    return [*(target.invariants() or [lacking]), *COMMON]


def verify(session: Session) -> list[Finding]:
    return [finding for invariant in invariants_for(session.target) for finding in _check(session, invariant)]


def _check(session: Session, invariant: Invariant) -> list[Finding]:
    try:
        with session.reading(), session.statement_limit(_STATEMENT_LIMIT):
            session.conn.execute("set local jit = off")
            found = list(invariant.find(session))
    except psycopg.Error as error:
        if is_connection_loss(error):
            raise translate(error) from error
        message = f"This check could not be made. {translate(error).message}"
        return [Finding(invariant.name, "unknown", message, "Mend any schema drift, and connect as an operator.")]
    return [Finding(invariant.name, invariant.severity, each.message, each.remedy, each.rows) for each in found]
