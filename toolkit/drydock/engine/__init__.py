"""Runbooks: loading, journalling and executing them. The names below are the public API."""

from drydock.engine.actions.base import Action, Checking, DatabaseAction
from drydock.engine.api import abort, preview, resume, run
from drydock.engine.context import Context, Options, Result, StepContext, StepFailure, Undone
from drydock.engine.operator import Operator
from drydock.engine.outcome import Outcome
from drydock.engine.shell_text import Command
from drydock.engine.sql_text import Sql
from drydock.engine.values import Names
from drydock.targets.model import Check, Verdict

__all__ = [
    "Action",
    "Check",
    "Checking",
    "Command",
    "Context",
    "DatabaseAction",
    "Names",
    "Operator",
    "Options",
    "Outcome",
    "Result",
    "Sql",
    "StepContext",
    "StepFailure",
    "Undone",
    "Verdict",
    "abort",
    "preview",
    "resume",
    "run",
]
