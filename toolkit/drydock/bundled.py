"""Where the SQL and the shipped runbooks are: inside the package in a wheel, at the top level in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parents[1]

SQL = _ROOT / "sql"
PROCEDURES = _ROOT / "runbooks" / "procedures"
