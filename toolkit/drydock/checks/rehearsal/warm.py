"""Imported by the fork server, so that no cell, executor or worker pays for these again."""

from importlib.metadata import entry_points

import drydock.checks.rehearsal.cell  # noqa: F401
from drydock.engine.actions.registry import known_actions

known_actions()
for _entry in (*entry_points(group="drydock.targets"), *entry_points(group="drydock.fleets")):
    _entry.load()
