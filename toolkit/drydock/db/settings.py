"""The server settings that Drydock's own SQL relies on, whatever the server, database, role or PG* variables say."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from psycopg import sql


def _current(name: str) -> str:
    return f"pg_catalog.current_setting('{name}')"


# Each value is SQL. These decide what a statement means and how its answer is written.
MEANING = {
    "datestyle": "'ISO, MDY'",
    "intervalstyle": "'postgres'",
    "timezone": "'UTC'",
    "extra_float_digits": "'1'",
    "bytea_output": "'hex'",
    "standard_conforming_strings": "'on'",
    "array_nulls": "'on'",
    "transform_null_equals": "'off'",
    "quote_all_identifiers": "'off'",
    # Left unnamed, pg_catalog comes first. The rest stays, for the tables of custom targets and actions.
    "search_path": f"pg_catalog.regexp_replace({_current('search_path')}, ', *\"?pg_catalog\"? *(?=,|$)', '', 'g')",
    # Only a superuser may change it. For the others, the queue's triggers fire under any value.
    "session_replication_role": f"case {_current('is_superuser')} when 'on' then 'origin' end",
}
# These decide whether a statement gets through. Drydock bounds its own waits.
EXECUTION = {
    "default_transaction_isolation": "'read committed'",
    "statement_timeout": "'0'",
    "lock_timeout": "'0'",
    "transaction_timeout": "'0'",
    "idle_in_transaction_session_timeout": "'0'",
    "idle_session_timeout": "'0'",
    "exit_on_error": "'off'",
}
DURABLE = {"synchronous_commit": f"coalesce(nullif({_current('synchronous_commit')}, 'off'), 'on')"}
_WANTED = MEANING | EXECUTION | DURABLE

ENCODING = "server_encoding"
"""It cannot be changed. Pinning it means that characters which it lacks are spelled out, and not refused."""

EVERYTHING = frozenset({*_WANTED, ENCODING})
FOR_WORKERS = EVERYTHING - DURABLE.keys()
"""How durable jobs are is the database's choice."""
FOR_CLIENTS = frozenset(EXECUTION)
"""A client's calls do not depend on the rest, since they also run on their caller's connection."""
FOR_HANDLERS: frozenset[str] = frozenset()
FOR_MIGRATIONS = frozenset({"idle_session_timeout", ENCODING})
"""Handlers and migrations run under their user's settings."""

_ALIKE = {"Etc/UTC": "UTC", "GMT": "UTC"}


def _each(names: Iterable[str], answer: str) -> str:
    """`answer` can use name, found and wanted. Settings that this server or role cannot change are left out."""
    rows = ", ".join(f"('{name}', {_WANTED[name]})" for name in sorted({*names} - {ENCODING}))
    return (
        f"select {answer} from (values {rows}) pinned (name, wanted), pg_catalog.current_setting(name, true) found"
        " where found is not null and wanted is not null"
    )


def for_this_transaction(names: Iterable[str]) -> str:
    """One statement that pins these settings until the transaction ends, also where a user's SQL has changed them."""
    return _each(names, "pg_catalog.count(pg_catalog.set_config(name, wanted, true))")


def local_values(values: Mapping[str, str]) -> str:
    """One statement that gives these values to the rest of the transaction."""
    calls = (f"pg_catalog.set_config('{name}', {sql.quote(value)}, true)" for name, value in values.items())
    return f"select {', '.join(calls)}"


def _isolation(values: Mapping[str, str]) -> list[str]:
    """The default comes too late for a transaction that has begun. Unlike SET TRANSACTION, this needs no BEGIN."""
    level = values.get("default_transaction_isolation")
    return [f"set transaction_isolation = {sql.quote(level)}"] if level else []


def opening_query(names: Collection[str], announced_pid: int) -> bytes:
    """Reads the settings and, on a session of our own, pins them. A pooler announces a process id of its own making."""
    own = f"pg_catalog.pg_backend_pid() = {announced_pid:d}"
    pin = f"case when {own} then pg_catalog.set_config(name, wanted, false) end"
    return _each(names, f"name, found, wanted, {own}, {pin}").encode()


@dataclass(frozen=True)
class Pins:
    """What `opening_query` found on one connection."""

    configured: dict[str, str] = field(default_factory=dict)
    """The user's own value of each setting that differs from ours."""
    per_transaction: dict[str, str] = field(default_factory=dict)
    """Our values for those, where a pooler would hand a session's settings on to its other clients."""
    is_own_session: bool = False
    """No pooler is in between."""

    @classmethod
    def read(cls, rows: Iterable[tuple[Any, ...]]) -> "Pins":
        configured, per_transaction, is_own_session = {}, {}, False
        for name, found, wanted, is_own_session, _ in rows:
            if _ALIKE.get(found, found) != wanted:
                configured[name] = found
                if not is_own_session and name != "idle_session_timeout":
                    per_transaction[name] = wanted
        return cls(configured, per_transaction, is_own_session)

    @property
    def statements(self) -> list[str]:
        """What must open each transaction. Nothing, unless there is a pooler and a setting differs."""
        return [*_isolation(self.per_transaction), local_values(self.per_transaction)] if self.per_transaction else []

    @property
    def user_settings_sql(self) -> bytes:
        """What opens a transaction that is lent to the user, to give it their isolation level and timeouts."""
        theirs = {name: value for name, value in self.configured.items() if name in EXECUTION}
        # No query, after which they could not choose another level.
        local = (f"set local {name} = {sql.quote(value)}" for name, value in theirs.items())
        return "; ".join([*_isolation(theirs), *local]).encode()

    def misreads(self, query: str) -> bool:
        """Whether it needs the settings before it is even parsed, which is too early for the same message."""
        return "standard_conforming_strings" in self.per_transaction and "\\" in query
