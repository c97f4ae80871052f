"""Writes the SQL that puts the gate on a queue's tables."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from drydock.db.connect import Connection
from drydock.db.literals import literal
from drydock.gate.description import Description
from drydock.gate.location import Location
from drydock.gate.shape import IN_TRIGGER, check_shape, check_statements

_HERE = Path(__file__).parent
_PARTS = "select %(table)s::regclass::oid union select relid from pg_partition_tree(%(table)s)"
_QUALIFIED = f"""
    select format('%%I.%%I', nspname, relname)
    from pg_catalog.pg_class join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
    where pg_class.oid in ({_PARTS}) order by 1
"""
_NOTE_POLLS = """
create or replace trigger <<gate>>_polls before update on <<table>>
    for each statement execute function <<gate>>.note_poll();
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
# Nothing can change while a claim holds the lock, so the other rows of a batch need not ask.
_BATCHES = {
    True: {
        "open": "set_config('<<gate>>.open', 'yes', true)",
        "unless_open": "when (current_setting('<<gate>>.open', true) is distinct from 'yes')",
        "taken_over": "null",
    },
    False: {
        "open": "true",
        "unless_open": "",
        "taken_over": "(select (<<id>>)::text from (select old.*) as job where (<<running>>))",
    },
}


def filled(template: str, **values: str) -> str:
    return re.sub(r"<<(\w+)>>", lambda found: values[found[1]], template)


def digest(description: Description) -> str:
    """Changes with anything that installing again would change."""
    templates = "".join(_template(name) for name in ("schema", "jobs", "trigger"))
    meaning = {key: value for key, value in asdict(description).items() if key not in ("text", "labels")}
    return hashlib.sha256(f"{meaning}{templates}".encode()).hexdigest()


def gate_sql(conn: Connection, description: Description, location: Location, install: str, *, is_new: bool) -> str:
    id_type, claims = check_shape(conn, description, location), (description, *description.also)
    check_statements(conn, description, location, id_type)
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
    values["replanned"] = " and ".join(f"{literal(location.table(claim))}::regclass is not null" for claim in claims)
    values["listener_literal"] = literal(description.listener or None)
    values |= {
        key: filled(sql, **_on_own_lines(pieces), gate=description.gate)
        for key, sql in _BATCHES[description.claims_in_batches].items()
    }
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
        own = _on_own_lines({key: location.filled(asdict(claim)[key], claim) for key in IN_TRIGGER})
        own["expiry"] = own["expiry"].replace("{abandoned}", f"{description.gate}.is_abandoned(old)")
        own |= {"table": location.table(claim), "number": str(number)}
        own |= {"taken_over": "null"} if number > 1 else {}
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
