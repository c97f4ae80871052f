"""Values as SQL literals, for text that is both run and printed."""

import json
import re
from datetime import datetime, timedelta

from drydock.durations import spell_duration

NOT_PLAIN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Characters that could end a line, or hide from a reader what it says."""


def literal(value: object) -> str:
    """Always one line, and the same whatever standard_conforming_strings is."""
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return f"({value})" if value < 0 else str(value).lower()
    if isinstance(value, timedelta):
        return f"interval '{spell_duration(value)}'"
    if isinstance(value, datetime):
        return f"timestamptz '{value.isoformat()}'"
    if isinstance(value, dict):
        return f"{literal(json.dumps(value, default=str))}::jsonb"
    if isinstance(value, list | tuple):
        return f"array[{', '.join(map(literal, value))}]" if value else "'{}'::text[]"
    text = str(value).replace("'", "''")
    escaped = NOT_PLAIN.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\\", "\\\\"))
    return f"'{text}'" if escaped == text else f"E'{escaped}'"
