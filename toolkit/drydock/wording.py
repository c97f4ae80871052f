"""Small pieces of English that messages share."""

import difflib
from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names with commas, and count those past `most`."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def suggest(name: str, known: Iterable[str], noun: str, listed: Iterable[str] | None = None) -> str:
    """What to say after 'there is no such thing': the near names, or else all of them, or all that are `listed`."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    near = difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    if near:
        return f"Did you mean {' or '.join(by_lower_case[match] for match in near)}?"
    names = ", ".join(sorted(listed)) if listed else listing(by_lower_case.values(), most=30)
    return f"Known {noun}s: {names or 'none'}."


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."
