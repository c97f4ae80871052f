"""The executor's own memory of what it has committed, for when the database forgets."""

from datetime import datetime

import msgspec

from drydock.db.connect import Connection
from drydock.targets.model import Field, Value

_COUNT_A_WRITE = """
    update drydock_ops.runs set writes = writes + 1 where id = %s
    returning json_build_object(
        'started_at', started_at, 'writes', writes,
        'last_event_at', (select at from drydock_ops.events where run_id = runs.id order by id desc limit 1),
        'steps', array(
            select json_build_object('id', id, 'status', status, 'description', description,
                'commands', array(select key from jsonb_object_keys(memo) as key where key in ('command', 'undo')))
            from drydock_ops.steps where run_id = runs.id and started_at is not null order by position),
        'settings', array(
            select json_build_object('field', field, 'name', name, 'version', version, 'latest', latest)
            from drydock_ops.recorded_settings where run_id = runs.id order by name, version, field))::text
"""


class WrittenStep(msgspec.Struct):
    id: str
    status: str
    description: str
    commands: list[str]
    """Which of `command` and `undo` were started."""


class WrittenSetting(msgspec.Struct):
    field: Field
    name: str
    version: str
    latest: Value


class Written(msgspec.Struct):
    started_at: datetime
    writes: int
    last_event_at: datetime
    steps: list[WrittenStep]
    settings: list[WrittenSetting]


def count_a_write(conn: Connection, run_id: int) -> Written:
    """The last statement of a transaction, because the lease cannot be renewed from then until it commits."""
    return msgspec.json.decode(conn.execute(_COUNT_A_WRITE, [run_id]).fetchall()[0][0], type=Written)
