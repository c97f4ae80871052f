"""What can go wrong with a migration, said with its place in the file."""

import re

from drydock.db.errors import DrydockError
from drydock.db.redaction import MASK, redact

_SQL_PASSWORD = re.compile(
    r"""(\bpassword(?:\s*=\s*|\s+))(?:
        ''(?:[^'\n]|'''')+''  # inside another string, as for EXECUTE
        | e'(?:[^'\\]|\\.|'')*' | '(?:[^']|'')*' | (\$\w*\$)[^\n]*?\2
    )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class MigrationError(DrydockError):
    """A file failed, or a check that it depends on did."""


class LockDeadlineError(MigrationError):
    """A lock could not be had in time."""


class ContractError(MigrationError):
    """Workers or jobs still need what the file takes away."""


class InDoubtError(MigrationError):
    """A statement was cut off, and the database cannot tell whether it took effect."""


def without_passwords(sql: str) -> str:
    return redact(_SQL_PASSWORD.sub(rf"\1'{MASK}'", sql))
