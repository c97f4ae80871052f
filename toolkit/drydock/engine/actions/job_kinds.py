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

ABANDON_HELP = "Job kinds that may be left with no worker."


class OnBacklog(SqlAction):
    def needs(self) -> set[Feature]:
        return {Feature.BACKLOG}


@dataclass(frozen=True, kw_only=True)
class _Kinds(OnFunctions, SqlCheck):
    version: Annotated[str | None, "The new version."] = None
    abandon: Annotated[Names, ABANDON_HELP] = NO_NAMES

    def describe_check(self) -> str:
        return "Every unfinished job that an old version can run can be run by the new one, or by another function."


@dataclass(frozen=True, kw_only=True)
class CheckKinds(OnBacklog, _Kinds):
    """Fails if the rollout would leave unfinished jobs with no worker that can run them. Use it in preflight.

    It also warns about jobs that already have no such worker. It knows the new version's job kinds only if that version
    has run before, or if you give `kinds`. Otherwise `confirm_kinds` finds the problem after the deploy.
    """

    kinds: Annotated[Names, "The job kinds that the new version can run."] = NO_NAMES
    statements = Statements(
        requires=(SQL["functions_exist"],),
        warns=(SQL["have_a_worker_today"],),
        checks=(Ask(SQL["keep_a_worker"].over(new_workers="likely_workers")),),
    )

    def describe(self) -> str:
        return f"Check that {self.version or 'the new code'} will be able to run the jobs of {listing(self.function)}"


@dataclass(frozen=True, kw_only=True)
class ConfirmKinds(_Kinds):
    """Checks that the new version's live workers can run the unfinished jobs, including scheduled jobs and retries.

    The step fails at once if the new code has no handler for a job's kind. If no new worker serves a job's queue, the
    step waits, because that worker may still be starting.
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
    """Fails if another function serves one of the same queues as these functions.

    A fence on these functions would not stop the other function's workers.
    """

    statements = Statements(requires=(SQL["functions_exist"],), checks=(Ask(SQL["have_no_neighbours"]),))

    def describe(self) -> str:
        return f"Check that no other function serves the queues of {listing(self.function)}"

    def describe_check(self) -> str:
        return "No other function's workers name one of those queues."


@dataclass(frozen=True, kw_only=True)
class CheckServed(SqlCheck):
    """Fails if waiting jobs would not be claimed.

    That is the case if their queue is paused, or if no live worker of an enabled function can run them.
    """

    queue: Annotated[Names, "The queues to check. By default, all of them."] = NO_NAMES
    statements = Statements(
        only_with=frozenset({Feature.BACKLOG}), checks=(Ask(SQL["are_served"].over(watched="queue_backlog")),)
    )

    def describe(self) -> str:
        return f"Check that workers are claiming the waiting jobs of {listing(self.queue) or 'every queue'}"

    def describe_check(self) -> str:
        return "Each waiting job is in an open queue, and a live worker of an enabled function runs its kind."
