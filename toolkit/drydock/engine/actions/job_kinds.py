"""Whether the jobs that exist will have a worker that can run them."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from drydock.engine.actions.sql_actions import SqlAction, SqlCheck
from drydock.engine.actions.statements import SQL, Ask, Statements
from drydock.engine.actions.workers import OnFunctions
from drydock.engine.language.values import NO_NAMES, Names
from drydock.targets.model import Feature
from drydock.wording import listing

ABANDON_HELP = "Kinds whose jobs may be left with no worker."


class OnBacklog(SqlAction):
    def needs(self) -> set[Feature]:
        return {Feature.BACKLOG}


@dataclass(frozen=True, kw_only=True)
class _Kinds(OnFunctions, SqlCheck):
    version: Annotated[str | None, "The version that takes over."] = None
    abandon: Annotated[Names, ABANDON_HELP] = NO_NAMES

    def describe_check(self) -> str:
        return "Every unfinished job that an old version can run can be run by the new one, or by another function."


@dataclass(frozen=True, kw_only=True)
class CheckKinds(OnBacklog, _Kinds):
    """For preflight: fails if jobs would lose their last capable worker, and warns of those that have none today.

    It can only tell if the new version has registered before, or `kinds` is given. `confirm_kinds` catches the rest.
    """

    kinds: Annotated[Names, "The kinds that the new version runs."] = NO_NAMES
    statements = Statements(
        requires=(SQL["functions_exist"],),
        warns=(SQL["have_a_worker_today"],),
        checks=(Ask(SQL["keep_a_worker"].over(new_workers="likely_workers")),),
    )

    def describe(self) -> str:
        return f"Check that {self.version or 'the new code'} will be able to run the jobs of {listing(self.function)}"


@dataclass(frozen=True, kw_only=True)
class ConfirmKinds(_Kinds):
    """Checks the new version's live workers against the jobs that exist, scheduled and retrying ones included.

    A kind that the new code lacks fails at once. For a queue that it lacks, it waits: that worker may be starting.
    """

    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=2)
    statements = Statements(
        requires=(SQL["functions_exist"],),
        only_with=frozenset({Feature.VERSIONS, Feature.BACKLOG}),
        checks=(Ask(SQL["new_workers_are_up"]), Ask(SQL["keep_a_worker"].given(kinds=None))),
        patience=("timeout",),
    )

    def describe(self) -> str:
        return f"Check that the new workers of {listing(self.function)} can run every job that the old ones could"


@dataclass(frozen=True, kw_only=True)
class CheckNeighbours(OnFunctions, SqlCheck):
    """Fails if another function serves one of these functions' queues. Its workers do not stop at their fence."""

    statements = Statements(requires=(SQL["functions_exist"],), checks=(Ask(SQL["have_no_neighbours"]),))

    def describe(self) -> str:
        return f"Check that no other function serves the queues of {listing(self.function)}"

    def describe_check(self) -> str:
        return "No other function's workers name one of those queues."


@dataclass(frozen=True, kw_only=True)
class CheckServed(SqlCheck):
    """Fails if waiting jobs would not be claimed: their queue is paused, or no live and unfenced worker runs them."""

    queue: Annotated[Names, "The queues. Without it, all."] = NO_NAMES
    statements = Statements(
        only_with=frozenset({Feature.BACKLOG}), checks=(Ask(SQL["are_served"].over(watched="queue_backlog")),)
    )

    def describe(self) -> str:
        return f"Check that workers are claiming the waiting jobs of {listing(self.queue) or 'every queue'}"

    def describe_check(self) -> str:
        return "Each waiting job is in an open queue, and a live worker of an enabled function runs its kind."
