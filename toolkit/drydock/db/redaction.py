"""Keeps secrets out of output, logs and the journal."""

import json
import re
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

MASK = "***"
WITHHELD = "\ue000"
"""Takes the mask's place in text that is read back to be used, so that the mask is never taken for what it hides."""

_URL_PASSWORD = re.compile(r"""(://[^\s:/@]{0,256}:)(?![${])[^\s/]{1,1024}(?=@)""")
_KEYWORD_PASSWORD = re.compile(r"""(password=)(?!["']?[${])('[^']+'|"[^"]+"|[^\s&'"]+)""", re.IGNORECASE)

_secrets: list[str] = []
_registering = threading.Lock()


def register_secret(secret: str) -> None:
    """From now on `redact` hides this value, also quoted. Output is read by the line, so each line counts too."""
    global _secrets
    in_shell, in_sql = secret.replace("'", "'\"'\"'"), secret.replace("'", "''").replace("\\", "\\\\")
    quoted = (in_shell, in_sql, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="replace"))
    # A line of punctuation alone, as in a JSON key file, tells nothing and is found everywhere.
    spellings = {secret, *quoted, *(line.strip() for line in secret.splitlines() if any(map(str.isalnum, line)))}
    with _registering:
        _secrets = sorted({*_secrets, *filter(str.strip, spellings)}, key=len, reverse=True)


def redact(text: str) -> str:
    """Hide registered secrets, and anything shaped like a connection string's password."""
    for secret in (*_secrets, WITHHELD):
        text = text.replace(secret, MASK)
    # The plain searches are many times quicker than the patterns, and most text has neither sign.
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    return _KEYWORD_PASSWORD.sub(rf"\1{MASK}", text) if "word=" in text.lower() else text


def redact_pieces(text: str) -> str:
    """`redact`, for the server's own words. It cuts a long value short, and puts a name in lower case."""
    size = 8
    pieces = {secret[n : n + size] for secret in _secrets for n in range(max(len(secret) - size, 0) + 1)}
    text, pattern = redact(text), "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    found = re.finditer(f"(?=({pattern}))", text, re.IGNORECASE) if pieces else ()
    hidden = {n for each in found for n in range(*each.span(1))}
    return "".join(each if n not in hidden else "" if n - 1 in hidden else MASK for n, each in enumerate(text))


def redact_values(value: Any) -> Any:
    """`redact` for every string in a JSON-like value."""
    return _map_text(value, redact)


def mark_withheld(value: Any) -> Any:
    """For a JSON-like value that `redact_values` is known to have changed."""
    return _map_text(value, lambda text: text.replace(MASK, WITHHELD))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
