"""How Drydock's own schemas differ from what its SQL built.

Installing records a description of every object that it made or changed, in the words of this very server. So the
comparison needs no second database and writes nothing, and hand-made changes stay drift through later upgrades.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from drydock.db.connect import Connection
from drydock.db.schema import OPS, QUEUE, Schema

# PostgreSQL respells expressions after a dump and restore, and views from one major version to the next.
_RESPELLED = {
    "view": re.compile(r"""('[^']*')|[\s()]|(?:\w+|"[^"]+")\.| AS (?:\w+|"[^"]+")"""),
    "other": re.compile(r"('[^']*')|[()]"),
}


@dataclass(frozen=True)
class Drift:
    schema: str
    object: str
    """Its kind and name, as in `index drydock.jobs_ready`."""
    expected: str | None
    found: str | None

    @property
    def change(self) -> str:
        return "missing" if self.found is None else "added" if self.expected is None else "changed"

    @property
    def remedy(self) -> str:
        kind, _, name = self.object.partition(" ")
        if self.expected is None:
            return "Drop it, or move it to a schema of your own."
        if kind in ("function", "view", "trigger"):
            return "Run: drydock install --repair"
        if kind == "index":
            build = self.expected.replace(" INDEX ", " INDEX CONCURRENTLY ", 1)
            return f"Run: {f'DROP INDEX CONCURRENTLY {name}; ' if self.found else ''}{build};"
        if kind == "constraint" and self.found is None:
            constraint, _, table = name.partition(" on ")
            return f"Run: ALTER TABLE {table} ADD CONSTRAINT {constraint} {self.expected};"
        return f"Put it back as: {' '.join(self.expected.split())}"

    def __str__(self) -> str:
        said = {"missing": "is missing", "added": "is not part of a fresh install", "changed": "was changed"}
        return f"{self.object} {said[self.change]}"


def find_drift(conn: Connection, schemas: Sequence[Schema] = (OPS, QUEUE)) -> list[Drift]:
    """Reads only. Owners, privileges and comments are the operator's, and are not compared."""
    OPS.require(conn)
    if not conn.execute("select 1 where to_regprocedure(%s) is not null", [_DESCRIBE]).fetchone():
        return [Drift(OPS.name, f"function {_DESCRIBE}", expected="", found=None)]
    rows = conn.execute(_DIFFERENCES, [[schema.name for schema in schemas]])
    return [drift for drift in (Drift(*row) for row in rows) if not _is_only_respelled(drift)]


_DESCRIBE = "drydock_ops.describe_objects(text)"
_DIFFERENCES = """
    select name, object, expected, found
    from unnest(%s::text[]) name, lateral (
        select object, e.definition as expected, f.definition as found
        from (select * from drydock_ops.expected_objects where schema_name = name) e
        full join drydock_ops.describe_objects(name) f using (object)
    ) compared
    where expected is distinct from found
    order by name, object
"""


def _is_only_respelled(drift: Drift) -> bool:
    kind = drift.object.partition(" ")[0]
    if drift.expected is None or drift.found is None or kind == "function":
        return False
    noise = _RESPELLED.get(kind, _RESPELLED["other"])
    return noise.sub(r"\1", drift.expected) == noise.sub(r"\1", drift.found)
