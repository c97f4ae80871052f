"""Which schema a history is about. The same files under another search path build other tables."""

import re
import shlex

import psycopg
from psycopg import sql

from drydock.db.connect import Connection
from drydock.db.errors import InvalidInputError
from drydock.migrate.ledger.entries import Ledger
from drydock.migrate.ledger.plan import MigrationPlan
from drydock.migrate.reading.folder import Migration
from drydock.migrate.reading.layouts import find, find_all
from drydock.migrate.reading.lexer import Statement, split

_CREATES = r"""^[ \t]*create\s+(?:unlogged\s+)?table\s+(?:if\s+not\s+exists\s+)?("[^"]+"|\w+)\s*(?:\(|as\b)"""
_HOLDERS = """
    select nspname from pg_catalog.pg_class c join pg_catalog.pg_namespace n on n.oid = relnamespace
    where relname = any(%s) and relkind in ('r', 'p') and relpersistence <> 't'
    group by 1 order by nspname = %s desc, count(*) desc, 1 limit 1
"""
_IS_EMPTY = """
    select from pg_catalog.pg_namespace n where nspname = pg_catalog.current_schema()
        and not exists (select from pg_catalog.pg_class where relnamespace = n.oid and relkind in ('r', 'p'))
"""
_MOVES_TABLES = r"search_path|\bset\s+schema\b"
_OWNER = """
    select current_user::text::regrole::text, nspowner::regrole::text, pg_has_role(session_user, nspowner, 'member'), (
        select min(oid::regrole::text) from pg_catalog.pg_roles shared
        where pg_has_role(session_user, shared.oid, 'member') and rolname !~ '^pg_'
            and exists (select from pg_catalog.pg_auth_members where roleid = shared.oid and member = nspowner))
    from pg_catalog.pg_namespace where nspname = 'drydock_ops'
"""


def current_schema(conn: Connection) -> str | None:
    """Where a table goes whose name has no schema."""
    [(schema,)] = conn.execute("select pg_catalog.current_schema()")
    return schema and str(schema)


def history_name(conn: Connection, series: str, schema: str | None, migrations: list[Migration]) -> str:
    """The ledger's series for this schema. The plain one belongs to the schema to which it was first applied."""
    plain, here = Ledger(conn, series), schema or current_schema(conn)
    own = Ledger(conn, f"{series}@{here}")
    try:
        if own.entries() or own.repeated():
            return own.series
    except psycopg.errors.InsufficientPrivilege:
        raise _denied(conn) from None
    entries, home = plain.entries(), plain.home()
    if not entries and not home:
        return own.series if schema else series
    home = home or _where_its_tables_are(conn, [each for each in migrations if each.version in entries], here)
    if home == here or (home is None and schema in (None, "public")):
        return series
    if schema:
        return own.series
    raise InvalidInputError(
        f"This folder's history is about the schema {home}, and this connection's search_path"
        f" starts with {here or 'a schema that does not exist'}.",
        f"To give each schema a history of its own, add --schema {shlex.quote(here or 'NAME')}."
        " If the files build the same tables under either path: drydock migrate baseline DIR --accept-schema",
    )


def claim_history(conn: Connection, series: str, schema: str | None, migrations: list[Migration]) -> str:
    """As `history_name`, and records whose the plain one is. Call under the runners' lock."""
    name = history_name(conn, series, schema, migrations)
    if name == series:
        Ledger(conn, series).set_home(current_schema(conn))
    return name


def refuse_emptied_schema(plan: MigrationPlan) -> None:
    """The ledger outlives a schema that is dropped and made again, where other tools' histories go with it."""
    conn = plan.ledger.conn
    applied = [plan.migrations[v].up for v, state in plan.states.items() if state == "applied" and v in plan.migrations]
    if not applied or not conn.execute(_IS_EMPTY).rowcount:
        return
    text = "\n".join(each.text for each in applied)
    if find(rf"{_MOVES_TABLES}|\bset\s+(local\s+)?role\b|\bdrop\s+(schema|owned)\b", text):
        return
    removals = " ".join(found[0] for found in find_all(r"\bdrop\s+table\b[^;]*|\S+\s+rename\s+to\b", text)).lower()
    for piece in (piece for each in applied if find(_CREATES, each.text) for piece in split(each.file, each.text)):
        if not isinstance(piece, Statement) or not (made := re.match(_CREATES, piece.sql, re.IGNORECASE)):
            continue
        name = made[1].strip('"')
        if find(rf"\b{re.escape(name)}\b", removals):
            continue
        if conn.execute("select where pg_catalog.to_regclass(%s) is null", [made[1]]).rowcount:
            series = sql.quote(plan.ledger.series)
            tables = ["migrations", *(["repeatable_migrations"] if plan.repeated else [])]
            raise InvalidInputError(
                f"The schema {current_schema(conn)} has no tables, though {piece.file} is applied and made {made[1]}.",
                "If it was emptied on purpose and should be built again, first run: "
                + " ".join(f"delete from drydock_ops.{table} where series = {series};" for table in tables),
            )
        return


def _denied(conn: Connection) -> InvalidInputError:
    [(user, owner, is_member, shared)] = conn.execute(_OWNER)
    if is_member:
        remedy = f"Add --role {owner}."
    elif shared:
        remedy = (
            f"Both are in the role {shared}, so give it what {owner} owns, and add --role {shared} from then on."
            f" As {owner}, run: reassign owned by {owner} to {shared};"
        )
    else:
        remedy = f"Connect as {owner}, or add --role {owner} once an administrator has run: grant {owner} to {user};"
    return InvalidInputError(f"The ledger belongs to the role {owner}, and {user} may not use it.", remedy)


def _where_its_tables_are(conn: Connection, applied: list[Migration], here: str | None) -> str | None:
    """For a history that does not say. None if the files choose their schemas themselves."""
    if any(find(_MOVES_TABLES, each.up.text) for each in applied):
        return None
    written = [found[1] for each in applied for found in find_all(_CREATES, each.up.text)]
    names = [re.sub('"', "", name) if name.startswith('"') else name.lower() for name in written]
    row = conn.execute(_HOLDERS, [names, here]).fetchone()
    return row[0] if row else None
