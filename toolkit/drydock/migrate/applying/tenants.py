"""In which schema and as which role a folder is applied."""

import re
from collections.abc import Sequence
from datetime import datetime
from fnmatch import fnmatchcase

from psycopg import sql
from psycopg.conninfo import make_conninfo

from drydock.db.connect import connect, resolve_dsn
from drydock.db.errors import ConfigurationError, InvalidInputError, UnreachableError
from drydock.migrate.reading.placeholders import Values
from drydock.wording import suggest

_SCHEMAS = """
    select nspname from pg_catalog.pg_namespace
    where nspname !~ '^pg_' and nspname not in ('information_schema', 'drydock', 'drydock_ops') order by 1
"""
# Extensions must stay within reach. Another schema's tables must not, or a tenant's DROP TABLE IF EXISTS finds them.
_REST_OF_PATH = """
    select name from pg_catalog.unnest(pg_catalog.current_schemas(false)) with ordinality path (name, n)
    where (select source = 'client' from pg_catalog.pg_settings s where s.name = 'search_path') or not exists (
        select from pg_catalog.pg_class c join pg_catalog.pg_namespace s on s.oid = relnamespace
        where nspname = name and relkind in ('r', 'p', 'v', 'm', 'f') and not exists (
            select from pg_catalog.pg_depend where classid = c.tableoid and objid = c.oid and deptype = 'e'))
    order by n
"""
_ROLES = "select rolname, pg_catalog.pg_has_role(session_user, oid, 'member') from pg_catalog.pg_roles"


def matching_schemas(dsn: str | None, patterns: Sequence[str]) -> list[str | None]:
    """In the order given, and by name within a pattern. With no pattern, None stands for the connection's own."""
    if not patterns:
        return [None]
    with connect(dsn, purpose="migrate") as conn:
        known = [name for (name,) in conn.execute(_SCHEMAS)]
    chosen: list[str | None] = []
    for pattern in patterns:
        if not (found := [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]):
            raise InvalidInputError(
                f"No schema matches {pattern}.",
                f"{suggest(pattern, known, 'schema')} Create a new one first. In a pattern, * stands for any text.",
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def narrowed_dsn(dsn: str | None, schema: str | None, role: str | None) -> str:
    """As options of the connection itself, so that a file's RESET ALL or RESET ROLE comes back to them."""
    settings = {}
    with connect(dsn, purpose="migrate") as conn:
        options = conn.info.options
        if role is not None:
            roles: dict[str, bool] = dict(conn.execute(_ROLES).fetchall())
            if role not in roles:
                own = [name for name, is_member in roles.items() if is_member and not name.startswith("pg_")]
                raise InvalidInputError(f"There is no role {role}.", suggest(role, own, "role"))
            if not roles[role]:
                grant = sql.SQL("grant {} to {};").format(sql.Identifier(role), sql.Identifier(conn.info.user))
                raise InvalidInputError(
                    f"{conn.info.user} is no member of {role}.", f"Have this run: {grant.as_string()}"
                )
            settings["role"] = role
        if schema is not None:
            path = dict.fromkeys([schema, *(name for (name,) in conn.execute(_REST_OF_PATH))])
            settings["search_path"] = ",".join(sql.Identifier(name).as_string() for name in path)
    for name, value in settings.items():
        options += f" -c {name}=" + re.sub(r"([\\\s])", r"\\\1", value)
    narrowed = make_conninfo(resolve_dsn(dsn), options=options.strip())
    _require_effect(narrowed, schema, role)
    return narrowed


def _require_effect(dsn: str, schema: str | None, role: str | None) -> None:
    """A pooler refuses a connection's options, or drops them without a word."""
    dropped = ConfigurationError(
        "--schema and --role do not reach the server through this pooler.", "Connect straight to the server with --dsn."
    )
    try:
        conn = connect(dsn, purpose="migrate")
    except UnreachableError as error:
        raise (dropped if "startup parameter" in error.message else error) from None
    with conn:
        query = "select current_user, current_schema(), has_schema_privilege(quote_ident(%s)::regnamespace, 'usage')"
        [(user, current, is_usable)] = conn.execute(query, [schema])
    if role not in (None, user):
        raise dropped
    if schema is not None and not is_usable:
        raise InvalidInputError(
            f"{user} may not use the schema {schema}.", "Give its owner with --role, or grant USAGE and CREATE on it."
        )
    if schema not in (None, current):
        raise dropped


def flyway_values(dsn: str | None) -> Values:
    """The placeholders that Flyway fills in by itself."""
    with connect(dsn, purpose="migrate") as conn:
        [(schema, user, database)] = conn.execute("select current_schema(), current_user, current_database()")
    now = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S}"
    own = {"defaultSchema": schema, "user": user, "database": database, "timestamp": now}
    return Values.of({f"flyway:{name}": value for name, value in own.items() if value})
