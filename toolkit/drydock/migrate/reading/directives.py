"""The `-- drydock:NAME` comments with which a file says more about itself."""

import re
from dataclasses import dataclass
from datetime import timedelta
from difflib import get_close_matches

from drydock.db.errors import InvalidInputError
from drydock.durations import parse_duration
from drydock.migrate.reading.lexer import Comment
from drydock.wording import suggest

NAMES = ("verify", "require", "contract", "backfill", "no-transaction")
_LARGEST_BATCH = 1_000_000

_DIRECTIVE = re.compile(r"(?:--+|/\*+)\s*drydock\s*:\s*(\S*)\s*(.*?)(?:\*/)?\s*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Contract:
    """Who must be gone before the file may run."""

    versions: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    """Whose workers the versions are about; every function's if empty."""


@dataclass(frozen=True)
class BackfillPace:
    batch: int = 1000
    pause: timedelta = timedelta(milliseconds=50)


@dataclass(frozen=True)
class Directive:
    place: str
    name: str
    argument: str

    def contract(self) -> Contract:
        given = self._options("versions", "kinds", "functions")
        contract = Contract(**{key: tuple(filter(None, value.split(","))) for key, value in given.items()})
        if not contract.versions and not contract.kinds:
            raise self.refusal("names no versions and no kinds.", "Write: -- drydock:contract versions=v1 kinds=a,b")
        return contract

    def pace(self) -> BackfillPace:
        given = self._options("batch", "pause")
        batch = given.get("batch", str(BackfillPace.batch))
        if not re.fullmatch("[0-9]{1,7}", batch) or not 1 <= int(batch) <= _LARGEST_BATCH:
            raise self.refusal(f"has batch={batch}.", f"Give a number of rows from 1 to {_LARGEST_BATCH}.")
        try:
            return BackfillPace(int(batch), parse_duration(given["pause"]) if "pause" in given else BackfillPace.pause)
        except InvalidInputError as error:
            raise self.refusal(f"has a bad pause: {error.message}", error.remedy) from None

    def refusal(self, problem: str, remedy: str) -> InvalidInputError:
        return InvalidInputError(f"{self.place}: drydock:{self.name} {problem}", remedy)

    def _options(self, *known: str) -> dict[str, str]:
        given: dict[str, str] = {}
        for option in re.sub(r"\s*([=,])\s*", r"\1", self.argument).split():
            key, _, value = option.partition("=")
            key = key.lower()
            if key not in known:
                raise self.refusal(f"has no option {key}.", suggest(key, known, "option"))
            # A quoted label would match no worker, and so let a contract through.
            if not value or key in given or re.search("""["'\\[\\];*]""", value):
                raise self.refusal(f"cannot read {option}.", f"Give it once, without quotes: {key}=a or {key}=a,b")
            given[key] = value
        return given


def read_directive(file: str, comment: Comment) -> Directive | None:
    found = _DIRECTIVE.fullmatch(comment.text)
    if not found:
        return None
    directive = Directive(f"{file}:{comment.line}", found[1].lower(), found[2].strip())
    if directive.name not in NAMES:
        is_prose = comment.text[found.start(1) - 1].isspace() and not get_close_matches(
            directive.name, NAMES, cutoff=0.8
        )
        if is_prose:
            return None
        raise directive.refusal("is not a directive.", suggest(directive.name, NAMES, "directive"))
    return directive
