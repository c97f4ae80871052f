"""Finds a queue's tables in the catalogue, and writes the SQL that puts the gate on them."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psycopg

from drydock.db.connect import Connection
from drydock.db.errors import IncompatibleSchemaError, InvalidInputError, is_connection_loss
from drydock.db.literals import literal
from drydock.gate.description import Claim, Description
from drydock.wording import listing

_HERE = Path(__file__).parent
_TABLES = """
    select nspname, quote_ident(nspname), relname,
        array(select attname::text from pg_catalog.pg_attribute where attrelid = pg_class.oid and attnum > 0)
    from pg_catalog.pg_class join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
    where relkind in ('r', 'p') and not relispartition and relpersistence <> 't' and relname like %s
        and nspname not like 'drydock%%' and nspname = coalesce(%s, nspname)
    order by 1, 3
"""
_PARTS = "select %(table)s::regclass::oid union select relid from pg_partition_tree(%(table)s)"
_QUALIFIED = f"""
    select format('%%I.%%I', nspname, relname)
    from pg_catalog.pg_class join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
    where pg_class.oid in ({_PARTS}) order by 1
"""
_OUT_OF_SIGHT = """
    select row_security_active(%(table)s), (
        select min(relname::text) from pg_catalog.pg_inherits join pg_catalog.pg_class on pg_class.oid = inhrelid
        where inhparent = %(table)s::regclass and not relispartition)
"""
_NOTE_POLLS = """
create or replace trigger <<gate>>_polls before update on <<table>> for each statement when (
    current_setting('<<gate>>.polled', true) is distinct from
        current_setting('application_name') || date_trunc('second', statement_timestamp()))
    execute function <<gate>>.note_poll();
"""
_WAKE = """
-- An idle worker shows itself only when it asks for a job.
do $$ begin perform <<gate>>.wake(); end $$;
"""
_RECORD = """
insert into <<gate>>.installation (name, description, queue_schema, tables, digest, checksum)
select * from (values (<<row>>, <<gate>>.checksum())) as wanted
-- Writing the row again would make the gate skip a claim whose snapshot is older.
except select name, description, queue_schema, tables, digest, checksum from <<gate>>.installation
on conflict (only_row) do update set (name, description, queue_schema, tables, digest, checksum) = (
    excluded.name, excluded.description, excluded.queue_schema, excluded.tables, excluded.digest, excluded.checksum);
"""
_CONDITIONS = ("running", "waiting", "abandoned", "dead")
_IN_TRIGGER = ("claim", "queue", "worker", "expiry")
_TIMES = ("claimed_at", "due_at", "expired_at", "failed_at")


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


def filled(template: str, **values: str) -> str:
    return re.sub(r"<<(\w+)>>", lambda found: values[found[1]], template)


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


def check_shape(conn: Connection, description: Description, location: Location) -> str:
    """Tries each piece of SQL on the tables as they are, and reads no row. Returns the type of a job's id."""
    _require_in_sight(conn, location.table(description))
    values, trials = asdict(description), {}
    for claim in (description, *description.also):
        table = location.table(claim)
        for key in ("claim", "expiry"):
            trials[key, claim] = f"select from {table} as old, {table} as new where ({asdict(claim)[key]}\n)"
        trials |= {
            (key, claim): f"select ({asdict(claim)[key]}\n)::text from {table} as job" for key in ("queue", "worker")
        }
    trials["expiry_log", description] = f"select from ({description.expiry_log}\n) as logged (id, kind, queue, at)"
    casts = (
        dict.fromkeys(_CONDITIONS, " is true")
        | dict.fromkeys(_TIMES, "::timestamptz")
        | {"kind": "", "error": "", "id": ""}
    )
    trials |= {
        (key, description): f"select ({values[key]}\n){cast} from {{table}} as job" for key, cast in casts.items()
    }
    for (key, claim), trial in trials.items():
        # The trigger runs with its owner's rights, and so finds no table by its bare name.
        cursor = _try(conn, description, location, key, f"{trial} limit 0", claim, in_trigger=key in _IN_TRIGGER)
    assert cursor.description
    [(id_type,)] = conn.execute("select format_type(%s, -1)", [cursor.description[0].type_code])
    # A queue's upgrade may widen its ids, and the gate's functions cannot change their types.
    return "bigint" if id_type in ("smallint", "integer") else str(id_type)


def _check_statements(conn: Connection, description: Description, location: Location, id_type: str) -> None:
    """So that a slip does not wait for an incident. Only one plain statement can be tried without running it."""
    _try(conn, description, location, "poll", f"select '' ~* {literal(description.poll)}")
    for key in ("queues", "retry", "requeue", "wake"):
        text = re.sub(r"\{job\}|\$1\b", lambda _: f"(null::{id_type})", asdict(description)[key])
        if re.match(r"(?i)(select|with|update|insert|delete)\b", text) and not re.search(r";|\{gate\}", text):
            _try(conn, description, location, key, f"prepare drydock_trial as {text}\n; deallocate drydock_trial")


def _try(
    conn: Connection,
    description: Description,
    location: Location,
    key: str,
    trial: str,
    claim: Claim | None = None,
    *,
    in_trigger: bool = False,
) -> psycopg.Cursor[Any]:
    claim = claim or description
    try:
        with conn.transaction(force_rollback=True):
            conn.execute("select set_config('search_path', %s, true)", ["" if in_trigger else location.quoted_schema])
            cursor = conn.execute(location.filled(trial, claim).encode(), prepare=False)
    except psycopg.Error as error:
        if is_connection_loss(error):
            raise
        raise IncompatibleSchemaError(
            f"The {key} of target {description.name} does not fit {location.table(claim)}: "
            f"{error.diag.message_primary}.",
            "Nothing was changed. Correct that key in the target's file, or connect as the table's owner.",
        ) from None
    return cursor


def _require_in_sight(conn: Connection, table: str) -> None:
    [(is_filtered, heir)] = conn.execute(_OUT_OF_SIGHT, {"table": table})
    if is_filtered:
        raise IncompatibleSchemaError(
            f"Row-level security on {table} may hide running jobs from this role, so a drain could not be trusted.",
            "Nothing was changed. Connect as a role that it does not apply to, such as one with BYPASSRLS.",
        )
    if heir:
        raise IncompatibleSchemaError(
            f"The table {heir} inherits from {table}, and a claim of its rows would get past the gate.",
            "Nothing was changed. The gate fits a plain table, or one declared with PARTITION BY.",
        )


def digest(description: Description) -> str:
    """Changes with anything that installing again would change."""
    templates = "".join(_template(name) for name in ("schema", "jobs", "trigger"))
    meaning = {key: value for key, value in asdict(description).items() if key not in ("text", "labels")}
    return hashlib.sha256(f"{meaning}{templates}".encode()).hexdigest()


def gate_sql(conn: Connection, description: Description, location: Location, install: str, *, is_new: bool) -> str:
    id_type, claims = check_shape(conn, description, location), (description, *description.also)
    _check_statements(conn, description, location, id_type)
    pieces = {
        key: location.filled(value, description).replace("{gate}", description.gate)
        for key, value in asdict(description).items()
        if isinstance(value, str)
    }
    pieces["queues"] = (
        pieces["queues"] or f"select distinct ({pieces['queue']}\n) from {location.table(description)} as job"
    )
    values = _on_own_lines(pieces) | {
        f"{key}_literal": literal(pieces[key] or "select") for key in ("poll", "wake", "retry", "requeue")
    }
    values["listener_literal"] = literal(description.listener or None)
    values["claims_in_batches"] = literal(description.claims_in_batches)
    values |= {"gate": description.gate, "table": location.table(description), "id_type": id_type}
    values |= {
        "path": f"{location.quoted_schema}, pg_temp",
        "install_literal": literal(f"Put the gate back with: {install}"),
    }
    tables = [location.table(claim) for claim in claims]
    parts = [
        f"create schema {description.gate};\n" * is_new,
        *(filled(_template(name), **values) for name in ("schema", "jobs")),
    ]
    for number, claim in enumerate(claims, 1):
        own = _on_own_lines({key: location.filled(asdict(claim)[key], claim) for key in _IN_TRIGGER})
        own |= {"table": location.table(claim), "number": str(number)}
        own["was_running"] = values["running"] if number == 1 and not description.claims_in_batches else "false"
        parts.append(filled(_template("trigger"), **values | own))
    # A partition gets its parent's row trigger, but a statement that names it fires only its own.
    for (part,) in conn.execute(_QUALIFIED, {"table": tables[0]}):
        parts.append(filled(_NOTE_POLLS, gate=description.gate, table=part))
    row = (description.name, description.text, location.schema, tables, digest(description))
    parts.append(filled(_WAKE, gate=description.gate))
    return "\n".join((*parts, filled(_RECORD, gate=description.gate, row=", ".join(map(literal, row)))))


def _on_own_lines(pieces: Mapping[str, str]) -> dict[str, str]:
    """So that a comment at the end of one takes nothing else with it."""
    return {key: f"{sql}\n" if "--" in sql else sql for key, sql in pieces.items()}


def _template(name: str) -> str:
    return (_HERE / f"{name}.sql").read_text(encoding="utf-8")


def _split(table: str) -> tuple[str | None, str]:
    """Its schema, if it names one, and its name. As in SQL, letter case counts only inside quotes."""
    parts = re.findall(r'"((?:[^"]|"")+)"|([^."]+)', table) or [("", table)]
    *schema, name = (quoted.replace('""', '"') or bare.lower() for quoted, bare in parts)
    return schema[0] if schema else None, name


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
