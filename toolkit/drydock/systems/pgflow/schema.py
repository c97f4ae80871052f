"""What this database's pgflow has. It records no version, so its columns tell."""

from dataclasses import dataclass
from typing import Self

from drydock.db.connect import Connection
from drydock.db.errors import IncompatibleSchemaError

_COLUMNS = """
    select relname || '.' || attname
    from pg_catalog.pg_class
        join pg_catalog.pg_namespace on pg_namespace.oid = relnamespace
        join pg_catalog.pg_attribute on attrelid = pg_class.oid
    where nspname = 'pgflow' and relname in ('workers', 'worker_functions', 'step_tasks', 'steps')
        and attnum > 0 and not attisdropped
"""
_LATER_COLUMNS = {
    "workers.pgflow_version": "null::text",
    "step_tasks.permanently_stalled_at": "null::timestamptz",
    "step_tasks.queue_name": "step_tasks.flow_slug",
    "steps.queue_name": "steps.flow_slug",
}
"""Each with the expression that stands for it in a release before it."""


@dataclass(frozen=True)
class Schema:
    columns: frozenset[str]

    @classmethod
    def of(cls, conn: Connection) -> Self:
        return cls(frozenset(name for (name,) in conn.execute(_COLUMNS)))

    @property
    def has_handshake(self) -> bool:
        return "worker_functions.invocation_id" in self.columns

    def require_supported(self) -> None:
        if not self.columns:
            raise IncompatibleSchemaError(
                "pgflow is not installed in this database.",
                "Check the connection string. For Drydock's own queue, leave out --target pgflow.",
            )
        if "worker_functions.enabled" not in self.columns:
            raise IncompatibleSchemaError(
                "This pgflow is older than 0.10: without pgflow.worker_functions, nothing can stop old workers "
                "from being restarted.",
                "Apply pgflow's newer migrations first.",
            )

    def fit(self, query: str) -> str:
        """A query that is written for the newest schema, without table aliases, as it must read on this one."""
        for column, stand_in in _LATER_COLUMNS.items():
            if column not in self.columns:
                query = query.replace(column, stand_in)
        return query
