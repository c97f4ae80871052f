"""The project file, drydock.yaml: a connection, parameter defaults and commands' variables for each environment."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from drydock.db.errors import ConfigurationError, InvalidInputError
from drydock.db.redaction import register_secret
from drydock.engine.language import databases
from drydock.engine.language.databases import Address, DatabaseList
from drydock.engine.language.document import Block, Node, parse_document, read_text
from drydock.engine.language.notifications import Notification, read_notifications
from drydock.engine.language.problems import Problem, RunbookError
from drydock.engine.language.values import VARIABLE_REFERENCE, check_variable
from drydock.migrate import PLAIN_VARIABLE, SECRET_VARIABLE
from drydock.targets.registry import is_target_file
from drydock.wording import suggest

FILE_NAMES = ("drydock.yaml", "drydock.yml")
_KEYS = ("dsn", "dsn_env", *databases.KEYS, "target", "params", "placeholders", "env", "notify")
_SECRET = re.compile(r"(PASSWORD|SECRET|TOKEN|KEY)$", re.IGNORECASE)
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class CommandEnvironment:
    """What a run's commands get beside the variables of the shell."""

    name: str | None = None
    variables: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """None removes a variable, and ${NAME} stands for the value of another."""
    other_connections: Collection[str] = ()
    """The variables that hold other environments' connections."""
    notify: tuple[Notification, ...] = ()

    def values(self, dsn: str) -> dict[str, str | None]:
        known = os.environ | {"DRYDOCK_DSN": dsn}
        values = dict(self.variables)
        for name, value in self.variables.items():
            if reference := VARIABLE_REFERENCE.fullmatch(value or ""):
                if (source := reference[1] or reference[2]) not in known:
                    message = f"The environment {self.name} takes {name} from {source}, which is not set."
                    raise ConfigurationError(message, f"Export {source}.")
                values[name] = known[source]
            # To mask a word such as "test" wherever it occurs would only give it away.
            if _SECRET.search(name) and len(secret := values[name] or "") >= _SHORTEST_SECRET:
                register_secret(secret)
        return values


@dataclass(frozen=True)
class Environment:
    commands: CommandEnvironment
    place: Address | DatabaseList
    target: str | None
    params: dict[str, Node]
    """Defaults for whichever runbook has a parameter of that name."""
    placeholders: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Those of migration files, as the variables from which a Migrator takes them."""
    chosen: tuple[str, ...] = ()
    """The databases that were named after a slash, as in tenants/acme."""

    @property
    def has_many(self) -> bool:
        return isinstance(self.place, DatabaseList) and len(self.chosen) != 1

    def list_databases(self) -> dict[str, str]:
        """Their connection strings by name, as of now."""
        assert isinstance(self.place, DatabaseList)
        return self.place.fetch(self.chosen)

    @property
    def dsn(self) -> str:
        """Unless it has many."""
        return self.place.dsn if isinstance(self.place, Address) else self.list_databases()[self.chosen[0]]


def find_project_file(start: Path) -> Path | None:
    """The nearest, in this folder or one above."""
    for folder in (start, *start.parents):
        found = [folder / name for name in FILE_NAMES if (folder / name).is_file()]
        if len(found) > 1 and not found[0].samefile(found[1]):
            raise ConfigurationError(f"{folder} has both {' and '.join(FILE_NAMES)}.", "Keep one of them.")
        if found:
            return found[0]
    return None


def load_environment(name: str, start: Path | None = None) -> Environment:
    if not (path := find_project_file(start or Path.cwd())):
        raise ConfigurationError(f"--env {name} needs a {FILE_NAMES[0]}, here or in a folder above.", "Or use --dsn.")
    problems: list[Problem] = []
    top = parse_document(read_text(path), str(path), problems)
    problems += top.unknown_keys(("params", "placeholders", "environments"))
    environments = _mapping(top, "environments", problems)
    as_typed = name
    name, slash, some = (name, "", "") if name in environments else name.partition("/")
    chosen = _mapping(environments, name, problems)
    problems += chosen.unknown_keys(_KEYS)
    params = {**_mapping(top, "params", problems), **_mapping(chosen, "params", problems)}
    variables = _variables(_mapping(chosen, "env", problems), problems)
    placeholders = _placeholders([_mapping(each, "placeholders", problems) for each in (top, chosen)], problems)
    notify = read_notifications(chosen, problems)
    place: Address | DatabaseList | None = databases.read_list(name, chosen, path.parent, problems)
    if name in environments:
        place = place or Address.read(f"environment {name}", environments, name, problems)
    if problems:
        raise RunbookError(problems)
    if not place:
        raise ConfigurationError(f"{path} has no environment {name}.", suggest(name, environments, "environment"))
    named = tuple(dict.fromkeys(filter(None, map(str.strip, some.split(",")))))
    if slash and not (named and isinstance(place, DatabaseList)):
        raise ConfigurationError(f"--env {as_typed} names no database of {name}.", f"For all of it, give: --env {name}")
    target = value if isinstance(value := chosen.get("target"), str) else None
    if target and is_target_file(target):
        target = str(path.parent / target)
    commands = CommandEnvironment(as_typed, variables, databases.connection_variables(environments), notify)
    return Environment(commands, place, target, params, placeholders, named)


def _placeholders(blocks: list[Block], problems: list[Problem]) -> dict[str, str]:
    """A later block wins."""
    variables = {}
    for block in blocks:
        for name, value in block.items():
            prefix = PLAIN_VARIABLE
            if isinstance(value, Block) and list(value) == ["secret_env"]:
                prefix, value = SECRET_VARIABLE, value["secret_env"]
            if isinstance(value, str) and "=" not in name and "\x00" not in name + value:
                variables[name.lower()] = (prefix + name.lower(), value)
            else:
                remedy = "Write name: text, with quotes if it is empty, or name: {secret_env: VARIABLE}."
                problems.append(block.place_of(name).problem(f"The placeholder {name} cannot be read.", remedy))
    return dict(variables.values())


def _variables(block: Block, problems: list[Problem]) -> dict[str, str | None]:
    variables: dict[str, str | None] = {}
    for name, value in block.items():
        place = block.place_of(name)
        try:
            check_variable(name)
        except InvalidInputError as error:
            problems.append(place.problem(error.message, error.remedy))
        if value is None or (isinstance(value, str) and "\x00" not in value):
            variables[name] = value
        else:
            problems.append(place.problem(f"The value of {name} is not plain text.", "Put quotes around it."))
    return variables


def _mapping(parent: Block, key: str, problems: list[Problem]) -> Block:
    node = parent.get(key)
    if node is not None and not isinstance(node, Block):
        problems.append(parent.place_of(key).problem(f"{key} must be a mapping.", "Indent name: value lines under it."))
    return node if isinstance(node, Block) else Block(parent.place_of(key))
