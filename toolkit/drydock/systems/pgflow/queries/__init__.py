"""The rules of a rollout, in SQL. A psql script prints these files as they are, so their parameters are psql's."""

import re
from functools import cache
from importlib.resources import files

from psycopg import sql

_PARAMETER = re.compile(r":'dd_(\w+)'|:dd_(\w+)")


@cache
def _text(name: str) -> str:
    return files(__package__).joinpath(f"{name}.sql").read_text(encoding="utf-8")


def compose(*names: str, then: str = "", **values: object) -> sql.Composed:
    """Those files, followed by `then`. As in psql, :'dd_x' is a literal and :dd_x is a piece of SQL."""
    before, *rest = _PARAMETER.split("".join(map(_text, names)) + then)
    parts: list[sql.Composable] = [sql.SQL(before)]
    for literal, piece, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [sql.Literal(values[literal]) if literal else sql.SQL(str(values[piece])), sql.SQL(after)]
    return sql.Composed(parts)
