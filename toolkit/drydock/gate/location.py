"""Finds a queue's tables in the catalogue."""

import re
from dataclasses import dataclass

from drydock.db.connect import Connection
from drydock.db.errors import IncompatibleSchemaError, InvalidInputError
from drydock.gate.description import Claim, Description
from drydock.wording import listing

_TABLES = """
    select nspname, quote_ident(nspname), relname,
        array(select attname::text from pg_catalog.pg_attribute where attrelid = pg_class.oid and attnum > 0)
    from pg_catalog.pg_class join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
    where relkind in ('r', 'p') and not relispartition and relpersistence <> 't' and relname like %s
        and nspname not like 'drydock%%' and nspname = coalesce(%s, nspname)
    order by 1, 3
"""


@dataclass(frozen=True)
class Location:
    schema: str
    quoted_schema: str
    prefix: str
    missing: tuple[str, ...]
    """The columns that it should have, and has not."""

    def table(self, claim: Claim) -> str:
        name = _split(claim.table)[1].replace("{prefix}", self.prefix)
        return f"{self.quoted_schema}.{name if re.fullmatch('[a-z_][a-z0-9_]*', name) else _quoted(name)}"

    def filled(self, sql: str, claim: Claim) -> str:
        places = {"schema": self.quoted_schema, "prefix": self.prefix, "table": self.table(claim), "job": "$1"}
        return re.sub(r"\{(schema|prefix|table|job)\}", lambda found: places[found[1]], sql)


def candidates(conn: Connection, description: Description, schema: str | None = None) -> list[Location]:
    """Tables of that name with most of the columns. Another program's table may have the name, but hardly those."""
    named_schema, name = _split(description.table)
    before, marker, after = name.partition("{prefix}")
    pattern = "%".join(re.sub(r"([\\%_])", r"\\\1", part) for part in ((before, after) if marker else (name,)))
    found = []
    for nspname, quoted, relname, columns in conn.execute(_TABLES, [pattern, schema or named_schema]):
        missing = tuple(column for column in description.columns if column not in columns)
        if 2 * len(missing) <= len(description.columns):
            found.append(
                Location(nspname, quoted, relname[len(before) : len(relname) - len(after)] * bool(marker), missing)
            )
    return found


def locate(conn: Connection, description: Description, schema: str | None) -> Location:
    found = candidates(conn, description, schema)
    fitting, name = [each for each in found if not each.missing], description.name
    if not found:
        table, where = description.table.replace("{prefix}", ""), f"the schema {schema}" if schema else "this database"
        raise IncompatibleSchemaError(
            f"{name} is not installed in {where}: it has no table {table}.",
            "Nothing was changed. Check the connection string, or apply the queue's own migrations first.",
        )
    if not fitting:
        raise IncompatibleSchemaError(
            f"This release of {name} has a shape that Drydock does not know: {found[0].table(description)} "
            f"has no column {listing(found[0].missing)}.",
            "Nothing was changed. The manual names the releases that were tested, and shows how to describe another.",
        )
    if len(fitting) > 1:
        raise InvalidInputError(
            f"{name} is installed more than once: {listing(each.table(description) for each in fitting)}.",
            "Nothing was changed. Choose one with: drydock install --schema NAME. For another, or for two in one "
            "schema, copy the target's file, and give it a name and a table of its own.",
        )
    return fitting[0]


def _split(table: str) -> tuple[str | None, str]:
    """Its schema, if it names one, and its name. As in SQL, letter case counts only inside quotes."""
    parts = re.findall(r'"((?:[^"]|"")+)"|([^."]+)', table) or [("", table)]
    *schema, name = (quoted.replace('""', '"') or bare.lower() for quoted, bare in parts)
    return schema[0] if schema else None, name


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
