"""A rehearsal as words, as JUnit cases and as data."""

from collections.abc import Callable

from drydock.checks.junit import Case
from drydock.checks.rehearsal.model import Cell, CellResult, Rehearsal
from drydock.wording import count

Replay = Callable[[Cell], str]
"""The command that plays one cell again."""


def describe_failures(rehearsal: Rehearsal, replay: Replay) -> list[list[str]]:
    """A paragraph for each kind of problem, its headline first."""
    paragraphs = []
    for problem, (first, *others) in rehearsal.by_rule():
        more = f", and in {count(len(others), 'more cell')}" if others else ""
        paragraphs.append([*str(problem).splitlines(), f"Seen {first}{more}.", f"Replay it: {replay(first)}"])
    return paragraphs


def as_cases(rehearsal: Rehearsal, replay: Replay) -> list[Case]:
    def case(result: CellResult) -> Case:
        lines = [*map(str, result.problems), f"Replay it: {replay(result.cell)}"] if result.problems else []
        output = "\n".join(result.transcript) if result.status != "passed" else ""
        skipped = "" if result.was_run else result.note
        return Case(rehearsal.runbook, result.cell.id, "\n".join(lines), skipped, output, result.seconds)

    return [case(result) for result in rehearsal.results]


def as_data(rehearsal: Rehearsal, replay: Replay) -> dict[str, object]:
    def cell(result: CellResult) -> dict[str, object]:
        facts = {"status": result.status, "problems": result.problems, "note": result.note, "jobs": result.jobs}
        failure = {"replay": replay(result.cell), "transcript": result.transcript} if result.problems else {}
        return {"id": result.cell.id, **vars(result.cell), **facts, "seconds": round(result.seconds, 3), **failure}

    return {
        "runbook": rehearsal.runbook,
        "ok": rehearsal.ok,
        "params": rehearsal.params,
        "steps": rehearsal.steps,
        "seconds": round(rehearsal.seconds, 3),
        "cells": [cell(result) for result in rehearsal.results],
    }
