"""How Drydock's own schemas differ from what its SQL built.

Installing records a description of every object that it made or changed, in the words of this very server. So the
comparison needs no second database and writes nothing, and hand-made changes stay drift through later upgrades.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from drydock.db.connect import Connection
from drydock.db.schema import OPS, QUEUE, Schema

_NEEDED = ["drydock_ops.describe_objects(text)", "drydock_ops.drift(text)"]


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
    lacking = conn.execute("select name from unnest(%s::text[]) name where to_regprocedure(name) is null", [_NEEDED])
    if missing := [Drift(OPS.name, f"function {name}", expected="", found=None) for (name,) in lacking]:
        return missing
    query = "select name, d.* from unnest(%s::text[]) name, drydock_ops.drift(name) d order by name, object"
    return [Drift(*row) for row in conn.execute(query, [[schema.name for schema in schemas]])]
