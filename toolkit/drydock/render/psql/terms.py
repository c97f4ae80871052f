"""Values as SQL: literals for those known now, and expressions for those that only the running script knows."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from drydock.db.errors import InvalidInputError
from drydock.db.literals import NOT_PLAIN, literal
from drydock.engine.language.values import as_text

_UNKNOWN: Any = object()
_TYPES = {bool: "boolean", int: "bigint", float: "float8", timedelta: "interval", dict: "jsonb"}


class InexpressibleError(InvalidInputError):
    """A step has no psql form. The message completes "it cannot be done by hand: ..."."""


class NotKnownError(InexpressibleError):
    """It would have one, if the value were known when the script is written."""


def word(value: object) -> str:
    """One argument of a meta-command, in which psql expands neither variables nor backquotes."""
    text = as_text(value).replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n")
    return "'" + NOT_PLAIN.sub(lambda found: "".join(f"\\{byte:03o}" for byte in found[0].encode()), text) + "'"


def one_line(value: object) -> str:
    """For a comment or a heading, which a line break would end."""
    return " ".join(NOT_PLAIN.sub(" ", as_text(value)).split())


@dataclass(frozen=True)
class Term:
    """A SQL expression. In a template it is false if it is known to be unset, empty or false."""

    sql: str
    type: str
    """text, boolean, bigint, float8 or interval, an array of one of those, or jsonb."""
    optional: bool = False
    variable: str = ""
    """The psql variable that holds it as it was typed."""
    _value: Any = _UNKNOWN

    @classmethod
    def of(cls, value: Any) -> "Term":
        if isinstance(value, list | tuple):
            return cls(literal(value), f"{cls.of(value[0]).type if value else 'text'}[]", _value=value)
        return cls(literal(value), _TYPES.get(type(value), "text"), value is None, _value=value)

    @property
    def known(self) -> bool:
        return self._value is not _UNKNOWN

    @property
    def value(self) -> Any:
        if not self.known:
            raise NotKnownError("its SQL depends on a value that was not given")
        return self._value

    def __bool__(self) -> bool:
        return bool(self.value) if self.known or self.type == "boolean" else True

    def __html__(self) -> str:
        """Tells Jinja that this needs no quoting."""
        return self.sql

    def to(self, wanted: str) -> "Term":
        if self.known and self.value is None:
            return Term(f"null::{wanted}", wanted, True, _value=None)
        if self.known and (self.type, wanted) == ("bigint", "float8"):
            return Term.of(float(self.value))
        return self if wanted == self.type else Term(self._cast(wanted), wanted, self.optional)

    def _cast(self, wanted: str) -> str:
        if wanted == "jsonb" and self.known:
            return f"{literal(json.dumps(self.value, default=as_text))}::jsonb"
        if wanted == "jsonb":
            encoded = f"to_jsonb({self.sql}{'::text' if self.type == 'text' else ''})"
            return f"coalesce({encoded}, 'null')" if self.optional else encoded
        if wanted == "text":
            return self._as_text()
        if not wanted.endswith("[]"):
            return f"{self._as_text()}::{wanted}"
        if self.type == "jsonb":
            return f"array(select jsonb_path_query({self.sql}, '$[*] ? (@ != null)') #>> '{{}}')::{wanted}"
        if self.type.endswith("[]"):
            return f"{self.sql}::{wanted}"
        if self.variable and not self.optional and wanted == "text[]":
            return f"regexp_split_to_array({self._as_text()}, ' *, *')"
        return f"array_remove(regexp_split_to_array(trim(concat({self._as_text()})), ' *, *'), '')::{wanted}"

    def _as_text(self) -> str:
        if self.known:
            return literal(as_text(self.value))
        if self.type.endswith("[]"):
            return f"array_to_string({self.sql}, ', ')"
        if self.variable:
            return f"nullif(:'{self.variable}', '')" if self.optional else f":'{self.variable}'"
        return f"({self.sql} #>> '{{}}')" if self.type == "jsonb" else f"({self.sql})::text"

    def truth(self) -> str:
        """Whether a runbook's expression would take it as true."""
        if self.type == "boolean":
            return f"({self.sql} is true)" if self.optional else self.sql
        return f"""({self.to("jsonb").sql} not in ('null', 'false', '0', '""', '[]', '{{}}'))"""
