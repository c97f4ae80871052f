"""The project file, drydock.yaml: a connection and parameter defaults for each environment."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from drydock.db.errors import ConfigurationError
from drydock.engine.document import Block, Node, parse_document, read_text
from drydock.engine.problems import Problem, RunbookError
from drydock.phrases import suggest

FILE_NAME = "drydock.yaml"
_CONNECTION_KEYS = ("dsn", "dsn_env", "target")


@dataclass(frozen=True)
class Environment:
    dsn: str
    target: str | None = None
    params: dict[str, Node] = field(default_factory=dict)
    """Defaults for whichever runbook has a parameter of that name."""


def load_environment(name: str) -> Environment:
    """From the nearest project file, here or in a folder above."""
    path = next((f / FILE_NAME for f in (Path.cwd(), *Path.cwd().parents) if (f / FILE_NAME).is_file()), None)
    if path is None:
        raise ConfigurationError(f"--env {name} needs a {FILE_NAME}, here or in a folder above.", "Or use --dsn.")
    problems: list[Problem] = []
    top = parse_document(read_text(path), str(path), problems)
    problems += _unknown_keys(top, ("params", "environments"))
    environments = _mapping(top, "environments", problems)
    chosen = _mapping(environments, name, problems)
    problems += _unknown_keys(chosen, (*_CONNECTION_KEYS, "params"))
    params = {**_mapping(top, "params", problems), **_mapping(chosen, "params", problems)}
    texts = {key: value for key in _CONNECTION_KEYS if isinstance(value := chosen.get(key), str)}
    if name in environments and ("dsn" in texts) == ("dsn_env" in texts):
        # Falling back on the shell's own setting could send a staging run to production.
        message = f"The environment {name} needs exactly one of dsn and dsn_env."
        problems.append(environments.place_of(name).problem(message, "dsn_env names a variable that holds it."))
    if problems:
        raise RunbookError(problems)
    if name not in environments:
        raise ConfigurationError(f"{path} has no environment {name}.", suggest(name, environments, "environment"))
    dsn = texts.get("dsn") or os.environ.get(texts.get("dsn_env", ""), "")
    if not dsn.strip():
        raise ConfigurationError(f"The environment {name} has no connection.", f"Export {texts.get('dsn_env')}.")
    return Environment(dsn, texts.get("target"), params)


def _mapping(parent: Block, key: str, problems: list[Problem]) -> Block:
    node = parent.get(key)
    if node is not None and not isinstance(node, Block):
        problems.append(parent.place_of(key).problem(f"{key} must be a mapping.", "Indent name: value lines under it."))
    return node if isinstance(node, Block) else Block(parent.place_of(key))


def _unknown_keys(block: Block, known: Collection[str]) -> list[Problem]:
    return [
        block.place_of(key).problem(f"Unknown key {key}.", suggest(key, known, "key"))
        for key in block
        if key not in known
    ]
