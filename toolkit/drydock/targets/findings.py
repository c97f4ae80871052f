"""Turns a check's rows into a verdict and words. Each row is a finding, which stands in the way unless it says not."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from drydock.durations import format_duration
from drydock.targets.model import Check, Verdict
from drydock.wording import count, listing, suggest

Row = dict[str, Any]
PLACEHOLDER = re.compile(r"\{(\w+)(?::([^}]+))?\}")
_LINES_SHOWN = 20


def judge(words: Mapping[str, str], rows: Sequence[Row]) -> Check:
    if not rows:
        return Check(Verdict.PASS, words.get("none", ""), remaining=0)
    totals = Counter[str]()
    for row in rows:
        totals[_finding(row)] += int(row.get("jobs", 1))
    worst = Check.worst([_judge_one(words, {**row, "total": totals[_finding(row)]}) for row in rows])
    more = [f"and {len(worst.details) - _LINES_SHOWN:,} more"] if len(worst.details) > _LINES_SHOWN else []
    counted = [total for finding, total in totals.items() if "{total:job}" in words.get(finding, "")]
    details = (*worst.details[:_LINES_SHOWN], *more)
    return Check(worst.verdict, worst.summary, details, sum(counted) or None, worst.final, worst.doubts)


def fill(template: str, row: Row) -> str:
    def spell(found: re.Match[str]) -> str:
        value, noun = row[found[1]], found[2]
        if isinstance(value, list):
            return suggest(row["name"], value, noun) if noun else listing(value)
        if isinstance(value, timedelta):
            return format_duration(value)
        return count(int(value), noun) if noun else "" if value is None else str(value)

    return PLACEHOLDER.sub(spell, template).strip()


def _finding(row: Row) -> str:
    return str(row.get("finding") or row.get("verdict") or Verdict.FAIL)


def _judge_one(words: Mapping[str, str], row: Row) -> Check:
    verdict = Verdict(row.get("verdict") or Verdict.FAIL)
    details = filter(None, (fill(words.get("each", ""), row), *(row.get("details") or ())))
    summary = fill(words.get(_finding(row), "{summary}"), {"summary": "", **row})
    return Check(verdict, summary, tuple(details), final=bool(row.get("final")), doubts=tuple(row.get("doubts") or ()))
