"""Retiring versions, and going back to one that has run before."""

from dataclasses import dataclass, replace
from typing import Annotated

from drydock.engine.actions.base import Labels, Role
from drydock.engine.actions.sql_actions import Changes, SqlChange
from drydock.engine.actions.statements import SQL, Ask, Set, Statements
from drydock.engine.actions.workers import OnFunctions
from drydock.engine.steps.context import Context, Result, StepContext
from drydock.targets.model import Feature, SampleData
from drydock.wording import listing

_RETIRE = Set("retired", SQL["versions_to_change"], gives="retired")


@dataclass(frozen=True, kw_only=True)
class Retire(OnFunctions, SqlChange):
    """Bars the functions' versions from claiming jobs, except for the version to keep.

    This keeps out an old worker that starts late. It covers every version that the functions have had. If the version
    to keep was retired earlier, it may claim again.

    Results: `retired` lists the labels that were retired.
    """

    role = Role.RETIRE
    keep: Annotated[str | None, "The version that may go on claiming. By default, all are retired."] = None
    statements = Statements(
        requires=(SQL["functions_exist"], *(SQL[n].taking(version="keep") for n in ("label_is_valid", "label_is_new"))),
        only_with=frozenset({Feature.VERSIONS}),
        closing=(Ask(SQL["successor_is_up"]), _RETIRE),
    )

    def describe(self) -> str:
        return f"Retire every version of {listing(self.function)}" + (f" but {self.keep}" if self.keep else "")

    def describe_check(self) -> str:
        return "Read back, every other known version is retired."

    def describe_undo(self) -> str:
        return "Each version is put back as it was."

    def labels(self) -> Labels:
        return Labels(new=self.keep)

    def preview(self, ctx: Context) -> str:
        if Feature.VERSIONS not in ctx.target.features:
            return f"not applicable: {ctx.target.name} has no {Feature.VERSIONS}"
        labels = {setting.version for setting, retired in self.listed(ctx, _RETIRE).items() if retired}
        return f"would retire {listing(sorted(labels)) or 'nothing'}"

    def report(self, ctx: StepContext, done: Changes) -> Result:
        if not self.keep and not done.settings and ctx.target.labels_are_optional:
            return Result("Not applicable: these workers carry no version labels.", done.results, skipped=True)
        kept = f"; {self.keep} may claim" if self.keep else ""
        return Result(f"Retired {listing(done.results['retired']) or 'nothing new'}{kept}.", done.results)


@dataclass(frozen=True, kw_only=True)
class Reinstate(Retire):
    """Goes back to an earlier version, and retires all the others.

    It works like `retire`, but the version to keep must have run before, and may still have live workers.
    """

    sample_data = frozenset({SampleData.EARLIER_VERSION})
    keep: Annotated[str | None, "The version to go back to."] = None
    statements = replace(
        Retire.statements,
        requires=(*Retire.statements.requires[:2], SQL["label_has_run"], SQL["another_label_may_claim"]),
    )

    def describe(self) -> str:
        return f"Let {self.keep or 'the earlier code'} claim again, and retire the rest of {listing(self.function)}"
