"""Imported by the nursery, so that no cell, executor or worker pays for these again."""

import drydock.checks.rehearsal.cell  # noqa: F401
from drydock.checks.fleet.base import find_fleet
from drydock.engine.actions.registry import known_actions
from drydock.targets.registry import DEFAULT_TARGET, find_target

known_actions()
find_target(DEFAULT_TARGET)
find_fleet(DEFAULT_TARGET)
