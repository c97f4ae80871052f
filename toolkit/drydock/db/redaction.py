"""Keeps secrets out of output, logs and the journal."""

import json
import re
from typing import Any
from urllib.parse import quote

MASK = "***"

_URL_PASSWORD = re.compile(r"""(://[^\s:/@]{0,256}:)(?![${])[^\s/]{1,1024}(?=@)""")
_KEYWORD_PASSWORD = re.compile(r"""(password=)(?!["']?[${])('[^']+'|"[^"]+"|[^\s&'"]+)""", re.IGNORECASE)

_secrets: list[str] = []


def register_secret(secret: str) -> None:
    """From now on `redact` hides this value, also quoted. Output is read by the line, so each line counts too."""
    global _secrets
    in_shell, in_sql = secret.replace("'", "'\"'\"'"), secret.replace("'", "''").replace("\\", "\\\\")
    quoted = (in_shell, in_sql, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="replace"))
    spellings = {secret, *quoted, *(line.strip() for line in secret.splitlines())}
    _secrets = sorted({*_secrets, *filter(str.strip, spellings)}, key=len, reverse=True)


def redact(text: str) -> str:
    """Hide registered secrets, and anything shaped like a connection string's password."""
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return _KEYWORD_PASSWORD.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}", text))


def redact_values(value: Any) -> Any:
    """`redact` for every string in a JSON-like value."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return value
