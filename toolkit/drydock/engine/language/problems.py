"""Mistakes in a runbook file, each with its place and its remedy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from drydock.db.errors import InvalidInputError


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int

    def problem(self, message: str, remedy: str) -> "Problem":
        return Problem(self.file, self.line, message, remedy)


@dataclass(frozen=True, order=True)
class Problem:
    file: str
    line: int
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message} {self.remedy}".rstrip()


class RunbookError(InvalidInputError):
    """A runbook has mistakes, so nothing of it is run."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


@contextmanager
def noting(problems: list[Problem], place: Place, key: str) -> Iterator[None]:
    """What is refused inside becomes a problem of that key, so that all mistakes are found in one reading."""
    try:
        yield
    except RunbookError as error:
        problems += error.problems
    except InvalidInputError as error:
        problems.append(place.problem(f"{key}: {error.message}", error.remedy))
