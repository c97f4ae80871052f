"""Finds variables that would send a run's commands to another database than the run's own. It connects nowhere."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from drydock.db.dsn import effective_settings, read_dsn
from drydock.db.errors import ConfigurationError, InvalidInputError
from drydock.engine.language.project import CommandEnvironment, Environment, load_environment
from drydock.migrate import PLAIN_VARIABLE
from drydock.wording import listing

_READ_UNASKED = re.compile(
    r"((SQLALCHEMY|JDBC|PRISMA)_)?(DATABASE|DB|POSTGRES|POSTGRESQL|PG)_?(URL|URI|DSN)|SPRING_DATASOURCE_URL|DIRECT_URL"
)
_CONNECTION = re.compile(
    r"""\s*["']?((jdbc:)?(postgres\w*|postgis|pgsql|psql|ecto)(\+\w+)?:/|jdbc:postgresql:)""", re.I
)
_KEYWORDS = re.compile(r"(?=(.*\s)?dbname\s*=)\s*\w+\s*=")
_HOST = re.compile(r"(POSTGRES|POSTGRESQL|PG|DB|DATABASE)_HOST")
_DATABASE = re.compile(r"(POSTGRES|POSTGRESQL|PG|DB|DATABASE)_(DB|NAME|DATABASE)")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "")
_USUAL_SOCKETS = ("/var/run/postgresql", "/run/postgresql", "/tmp")
"""A socket in another folder may be a proxy's, as Cloud SQL's are."""
_NEON_POOLER = re.compile(r"-pooler(?=\..*\.neon\.tech$)")
_SUPABASE = re.compile(r"db\.(\w+)\.supabase\.co")


@dataclass(frozen=True)
class _Place:
    servers: frozenset[tuple[str, str]]
    """Host and port. Several are one database and its standbys."""
    database: str
    project: str
    """At Supabase, where it says more than the address does."""

    @classmethod
    def of(cls, dsn: str) -> "_Place":
        found = effective_settings(dsn)
        hosts = [_host(host) for host in (found.get("host") or found.get("hostaddr", "")).split(",")]
        ports = [port or "5432" for port in found.get("port", "").split(",")]
        # Supabase's poolers serve every project at one address, and tell them apart by the end of the user's name.
        user = found.get("user", "")
        project = user.partition(".")[2] if hosts[0].endswith(".pooler.supabase.com") else ""
        project = direct[1] if (direct := _SUPABASE.fullmatch(hosts[0])) else project
        return cls(frozenset(zip(hosts, cycle(ports))), found.get("dbname", user), project)

    def is_same(self, other: "_Place") -> bool:
        is_same_server = self.project == other.project and bool(self.project or self.servers & other.servers)
        return is_same_server and self.database == other.database

    def __str__(self) -> str:
        servers = listing(f"{host}:{port}" for host, port in sorted(self.servers))
        return f"{self.database} on {servers}" + (f" (project {self.project})" if self.project else "")


def variables_for_commands(dsn: str, environment: CommandEnvironment) -> dict[str, str | None]:
    """What the environment sets or removes. Refuses if a variable that it does not settle leads elsewhere."""
    if not (strays := dict(stray_variables(dsn, environment))):
        return environment.values(dsn)
    where = f"the environment {environment.name}" if environment.name else "an environment that you name with --env"
    found = "".join(f"\n  {name} {what}" for name, what in strays.items())
    first = next(iter(strays))
    raise ConfigurationError(
        f"This run is on database {_Place.of(dsn)}, but its commands would inherit from this shell:{found}",
        f"Nothing was changed. Type: unset {' '.join(strays)}\n"
        f"Or say in drydock.yaml what commands get, under env: in {where}. There, {first}: null removes it, and "
        f'{first}: "${{{first}}}" passes it on, as for a pooler in front of the same database.',
    )


def recall_environment(run_id: int, folder: str, noted: Mapping[str, Any]) -> CommandEnvironment:
    """For a run that goes on without --env. The journal has the name of its environment and variables, and no value."""
    if not (name := noted.get("environment")):
        return CommandEnvironment()
    if environment := _find_environment(name, folder):
        return environment.commands
    if missing := [variable for variable in noted["variables"] if variable not in os.environ]:
        raise ConfigurationError(
            f"The commands of run {run_id} get {listing(missing)} from the environment {name}, which is not here.",
            f"Nothing was changed. Go to the folder of its drydock.yaml and add --env {name}, or export those.",
        )
    return CommandEnvironment(name)


def recall_placeholders(folder: str, noted: Mapping[str, Any]) -> None:
    """For a run that goes on without --env: the rest of its migration files get the values that the first got."""
    if (name := noted.get("environment")) and (environment := _find_environment(name, folder)):
        os.environ.update(environment.placeholders)


def _find_environment(name: str, folder: str) -> Environment | None:
    for start in (Path(folder), Path.cwd()):
        with suppress(InvalidInputError):
            return load_environment(name, start)
    return None


def stray_variables(dsn: str, environment: CommandEnvironment) -> Iterator[tuple[str, str]]:
    """Each one's name, and where it leads."""
    own = _Place.of(dsn)
    for name, value in sorted(os.environ.items()):
        if name in ("DRYDOCK_DSN", *environment.variables) or name.startswith(PLAIN_VARIABLE) or not value.strip():
            continue
        what = None
        if name in ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGSERVICE"):
            what = _stray_libpq_setting(name, value, dsn, own)
        elif _READ_UNASKED.fullmatch(name.upper()):
            what = _stray_connection(value, own)
        elif environment.name and name not in environment.other_connections:
            # With --env, the shell was not set up for this database, so none of its variables is taken on trust.
            what = _stray_connection(value, own) or _stray_part(name.upper(), value, own)
        if what:
            yield name, what


def _stray_libpq_setting(name: str, value: str, dsn: str, own: _Place) -> str | None:
    if name == "PGSERVICE":
        return _unless_same(_Place.of(make_conninfo(service=value)), own)
    if name == "PGHOSTADDR":
        # It beats the connection string's host, so the run's own settings agree with it whatever it says.
        given: Mapping[str, object] = conninfo_to_dict(dsn)
        named = {_host(host) for key in ("host", "hostaddr") for host in str(given.get(key, "")).split(",") if host}
        return f"names the host {value}" if named and named.isdisjoint(map(_host, value.split(","))) else None
    if name == "PGPORT":
        return None if {port for _, port in own.servers} & set(value.split(",")) else f"names the port {value}"
    return _stray_part("PG_HOST" if name == "PGHOST" else "PG_DATABASE", value, own)


def _stray_part(name: str, value: str, own: _Place) -> str | None:
    if _DATABASE.fullmatch(name) and value != own.database:
        return f"names the database {value}"
    if _HOST.fullmatch(name):
        # A socket's folder that cannot be entered leads to no database.
        hosts = {_host(host) for host in value.split(",") if not host.startswith("/") or os.access(host, os.X_OK)}
        if hosts and hosts.isdisjoint(host for host, _ in own.servers):
            return f"names the host {value}"
    return None


def _stray_connection(value: str, own: _Place) -> str | None:
    if not (_CONNECTION.match(value) or _KEYWORDS.match(value)):
        return None
    # A parameter that only another driver knows does not hide where a URL leads.
    for text in (value, value.partition("?")[0]):
        with suppress(ConfigurationError):
            return _unless_same(_Place.of(read_dsn(text)), own)
    return "holds a connection string that cannot be read"


def _unless_same(place: _Place, own: _Place) -> str | None:
    return None if place.is_same(own) else f"leads to database {place}"


def _host(host: str) -> str:
    host = os.path.realpath(host) if host.startswith("/") else host.strip().lower().rstrip(".")
    is_here = host in (*_THIS_MACHINE, socket.gethostname().lower(), *map(os.path.realpath, _USUAL_SOCKETS))
    return "localhost" if is_here else _NEON_POOLER.sub("", host)
