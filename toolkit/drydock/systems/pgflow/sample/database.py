"""Installs pgflow's migrations into a throwaway database."""

import re
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, distribution
from importlib.resources import files
from pathlib import Path

import psycopg

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError, translate

_STOOD_IN_FOR = re.compile(r'^create extension if not exists "?(pgmq|pg_net|pg_cron)\b.*', re.MULTILINE | re.IGNORECASE)


def without_extensions(migration: str) -> str:
    return _STOOD_IN_FOR.sub("", migration)


def migrations_in(folder: Path | None) -> list[Path]:
    """A Supabase project keeps pgflow's among its own, and all of pgflow's have its name in theirs."""
    remedy = "Give --migrations DIR: your supabase/migrations, or dist/supabase/migrations of npm's @pgflow/core."
    if not folder:
        raise InvalidInputError("A rehearsal on pgflow needs pgflow's migrations.", remedy)
    if not (found := sorted(folder.glob("*_pgflow_*.sql"))):
        raise InvalidInputError(f"{folder} has none of pgflow's migrations (*_pgflow_*.sql).", remedy)
    return found


def install_stand_ins(dsn: str) -> None:
    """What the migrations expect to find. pgmq's Python package carries its SQL, which needs no extension."""
    try:
        pgmq = Path(str(distribution("pgmq").locate_file("pgmq/sql/pgmq.sql"))).read_bytes()
    except PackageNotFoundError:
        remedy = "Run: pip install 'pg-drydock[pgflow]'"
        raise InvalidInputError("A rehearsal on pgflow needs the package pgmq.", remedy) from None
    with connect(dsn, purpose="rehearsal") as conn:
        conn.execute(files(__package__).joinpath("supabase.sql").read_bytes())
        conn.execute(pgmq)


def install_migrations(dsn: str, migrations: Iterable[Path]) -> None:
    with connect(dsn, purpose="rehearsal", deadline=120) as conn:
        for path in migrations:
            try:
                conn.execute(without_extensions(path.read_text(encoding="utf-8-sig")).encode())
            except (OSError, UnicodeError) as error:
                raise InvalidInputError(f"Cannot read {path}: {error}.") from None
            except psycopg.Error as error:
                remedy = "Give all of pgflow's migrations, from the first."
                raise InvalidInputError(f"{path} does not apply. {translate(error).message}", remedy) from None
