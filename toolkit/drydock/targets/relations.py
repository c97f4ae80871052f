"""The relations that actions read, made from the answers of a target that is written in Python."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import msgspec

from drydock.db.literals import literal
from drydock.targets.queries import Query

if TYPE_CHECKING:
    from drydock.targets.base import Target

_COLUMNS = {
    "functions": "function_name text, enabled boolean",
    "workers": "id text, name text, function_name text, version text, state text, present boolean, alive boolean, "
    "queues text[], started_at timestamptz",
    "versions": "function_name text, version text, retired boolean, last_started_at timestamptz, queues text[]",
    "queue_names": "queue text",
}


def relation_from_methods(target: "Target", name: str) -> Query | None:
    match name:
        case "functions":
            rows = [asdict(each) | {"function_name": each.name} for each in target.functions()]
        case "workers":
            rows = [
                asdict(each) | {"function_name": each.function, "present": each.state != "silent", "alive": each.alive}
                for each in target.workers()
            ]
        case "versions":
            rows = [asdict(v) | {"function_name": v.function, "version": v.label} for v in target.versions()]
        case "queue_names":
            rows = [{"queue": each.name} for each in target.queues()]
        case _:
            return None
    encoded = literal(msgspec.json.encode(rows).decode())
    return Query(name, f"select * from jsonb_to_recordset({encoded}) as {name} ({_COLUMNS[name]})")
