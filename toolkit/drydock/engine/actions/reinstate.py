"""Going back to a version that has run before."""

from dataclasses import dataclass
from typing import Annotated

from drydock.db.errors import InvalidInputError
from drydock.engine.actions.workers import Retire
from drydock.engine.steps.context import Context
from drydock.targets.model import Feature, SampleData
from drydock.wording import listing, suggest


@dataclass(frozen=True, kw_only=True)
class Reinstate(Retire):
    """Like `retire`, for a rollback: the label to keep must have run before, and may still have workers."""

    sample_data = frozenset({SampleData.EARLIER_VERSION})
    keep: Annotated[str | None, "The version to go back to."] = None

    def describe(self) -> str:
        return f"Let {self.keep or 'the earlier code'} claim again, and retire the rest of {listing(self.function)}"

    def preflight(self, ctx: Context) -> list[str]:
        ctx.target.require_functions(self.function)
        for name in self.function if Feature.VERSIONS in ctx.target.features else ():
            versions = [each for each in ctx.target.versions([name]) if each.last_started_at]
            labels = [each.label for each in versions]
            if self.keep not in labels:
                raise InvalidInputError(
                    f"{name} has never run version {self.keep}.",
                    f"{suggest(self.keep or '', labels, 'version')} For new code, run update-workers.",
                )
            if [each.label for each in versions if not each.retired] == [self.keep]:
                raise InvalidInputError(
                    f"{self.keep} is already the only version of {name} that may claim.",
                    "If its code is not in place, deploy it. To restart it, run restart-workers.",
                )
        return []
