"""pgflow, driven through its own tables. Its claim reads no fence, so a drain is inferred from what workers leave."""

from drydock.targets.pgflow.target import PgflowTarget

__all__ = ["PgflowTarget"]
