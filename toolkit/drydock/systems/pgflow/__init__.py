"""pgflow, driven through its own tables. Its claim reads no fence, so a drain is inferred from what workers leave."""

from drydock.systems.pgflow.target import PgflowTarget

__all__ = ["PgflowTarget"]
