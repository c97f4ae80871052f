"""Installs pgflow's migrations into a throwaway database."""

import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import psycopg

from drydock.db.connect import connect
from drydock.db.errors import InvalidInputError, translate

_STOOD_IN_FOR = re.compile(r'^create extension if not exists "?(pgmq|pg_net|pg_cron)\b.*', re.MULTILINE | re.IGNORECASE)


def without_extensions(migration: str) -> str:
    return _STOOD_IN_FOR.sub("", migration)


def install_stand_ins(dsn: str, pgmq: Path) -> None:
    """What the migrations expect to find. `pgmq` is its SQL-only install."""
    with connect(dsn, purpose="rehearsal") as conn:
        conn.execute(files(__package__).joinpath("supabase.sql").read_bytes())
        conn.execute(pgmq.read_bytes())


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
