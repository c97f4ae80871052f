"""Whether the jobs that exist will have a worker that can run them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Annotated

from drydock.engine.actions.base import Action, Checking
from drydock.engine.actions.state import NO_NAMES, current
from drydock.engine.actions.workers import OnFunctions, running_labels
from drydock.engine.language.values import Names
from drydock.engine.steps.context import Context
from drydock.targets.jobs import Backlog, Capability, jobs_of
from drydock.targets.model import Check, Feature, Setting, Verdict
from drydock.wording import count, listing

ABANDON_HELP = "Kinds whose jobs may be left with no worker."
_LINES_SHOWN = 20


class OnJobs(Action):
    """Needs a target that can count and change single jobs."""

    def needs(self) -> set[Feature]:
        return {Feature.JOB_OPERATIONS}


def total(backlog: Iterable[Backlog]) -> int:
    return sum(each.jobs for each in backlog)


def by_kind(backlog: Iterable[Backlog]) -> tuple[str, ...]:
    """A line for each kind and queue, with its counts by status."""
    counts = defaultdict(list)
    for each in backlog:
        counts[each.kind, each.queue].append(f"{each.jobs:,} {each.status}")
    lines = [f"{kind} in queue {queue}: {', '.join(words)}" for (kind, queue), words in counts.items()]
    return (*lines[:_LINES_SHOWN], *([f"and {len(lines) - _LINES_SHOWN:,} more"] if lines[_LINES_SHOWN:] else []))


def beyond(capabilities: Iterable[Capability], backlog: Iterable[Backlog]) -> list[Backlog]:
    """The jobs that none of these can run."""
    able = list(capabilities)
    return [jobs for jobs in backlog if not any(each.can_run(jobs) for each in able)]


def stalled(ctx: Context, backlog: Sequence[Backlog]) -> tuple[str, ...]:
    """A line for each kind of these jobs that nobody would claim now, with the reason."""
    waiting = [jobs for jobs in backlog if jobs.status != "running"]
    if not waiting:
        return ()
    capabilities = jobs_of(ctx.target).capabilities()
    paused = {s.name for s, value in current(ctx, {Setting("paused", j.queue) for j in waiting}).items() if value}
    reasons = defaultdict(list)
    for jobs in waiting:
        able = [each for each in capabilities if each.can_run(jobs)]
        if jobs.queue in paused:
            reasons["the queue is paused"].append(jobs)
        elif not any(each.claiming for each in able):
            fenced = sorted({each.function for each in able if each.alive})
            reasons[f"{listing(fenced)} is disabled" if fenced else "no live worker runs it"].append(jobs)
    return tuple(f"{line}; {reason}" for reason, found in reasons.items() for line in by_kind(found))


@dataclass(frozen=True)
class Handover:
    """Who can run what, when some functions' versions are about to go."""

    leaving: list[Capability]
    arriving: list[Capability]
    others: list[Capability]
    """The live workers of other functions."""

    @classmethod
    def read(cls, ctx: Context, functions: Sequence[str], version: str | None) -> "Handover":
        """A version that this run has retired is still one that leaves."""
        allowed = {(each.function, each.label) for each in ctx.target.versions(functions) if not each.retired}
        allowed |= {(r.name, r.version) for r in ctx.recorded().values() if r.field == "retired" and not r.original}
        known = jobs_of(ctx.target).capabilities()
        return cls(
            [each for each in known if each.version != version and (each.function, each.version) in allowed],
            [each for each in known if each.version == version and each.function in functions],
            [each for each in known if each.alive and each.function not in functions],
        )

    def backlog(self, ctx: Context, abandon: Sequence[str]) -> list[Backlog]:
        """The jobs in the leaving versions' queues that no other function can run."""
        queues = sorted({queue for each in self.leaving for queue in each.queues})
        found = jobs_of(ctx.target).backlog(queues) if queues else []
        return beyond(self.others, (jobs for jobs in found if jobs.kind not in abandon))

    def dependants(self, ctx: Context, abandon: Sequence[str]) -> list[Backlog]:
        """The jobs that only the leaving versions can run, but for the arriving one."""
        return [jobs for jobs in self.backlog(ctx, abandon) if any(each.can_run(jobs) for each in self.leaving)]

    def expected(self, function: str, kinds: Sequence[str]) -> list[Capability]:
        """A guess at the new workers: the old ones' queues, and their kinds too unless better is known."""
        kinds = kinds or [kind for each in self.arriving if each.function == function for kind in each.kinds]
        return [replace(each, kinds=kinds or each.kinds) for each in self.leaving if each.function == function]


@dataclass(frozen=True, kw_only=True)
class _Kinds(OnFunctions, Checking):
    version: Annotated[str | None, "The version that takes over."] = None
    abandon: Annotated[Names, ABANDON_HELP] = NO_NAMES

    def describe_check(self) -> str:
        return "Every unfinished job that an old version can run can be run by the new one, or by another function."

    def _verdict(self, stranded: Sequence[Backlog]) -> Check:
        if not stranded:
            return Check(Verdict.PASS, "No job loses its last capable worker.")
        words = f"{count(total(stranded), 'job')} can be run by the old code, but not by {self.version}."
        return Check(Verdict.FAIL, words, by_kind(stranded))


@dataclass(frozen=True, kw_only=True)
class CheckKinds(OnJobs, _Kinds):
    """For preflight: fails if jobs would lose their last capable worker, and warns of those that have none today.

    It can only tell if the new version has registered before, or `kinds` is given. `confirm_kinds` catches the rest.
    """

    kinds: Annotated[Names, "The kinds that the new version runs."] = NO_NAMES

    def describe(self) -> str:
        return f"Check that {self.version or 'the new code'} will be able to run the jobs of {listing(self.function)}"

    def preflight(self, ctx: Context) -> list[str]:
        warnings = super().preflight(ctx)
        handover = Handover.read(ctx, self.function, self.version)
        if orphans := beyond([*handover.leaving, *self._expected(handover)], handover.backlog(ctx, self.abandon)):
            words = f"No known worker can run {count(total(orphans), 'job')} in the same queues."
            warnings.append("\n  ".join((words, *by_kind(orphans))))
        return warnings

    def check(self, ctx: Context) -> Check:
        handover = Handover.read(ctx, self.function, self.version)
        is_known = self.kinds or handover.arriving
        return self._verdict(
            beyond(self._expected(handover), handover.dependants(ctx, self.abandon) if is_known else [])
        )

    def _expected(self, handover: Handover) -> list[Capability]:
        return [each for name in self.function for each in handover.expected(name, self.kinds)]


@dataclass(frozen=True, kw_only=True)
class ConfirmKinds(_Kinds):
    """Checks the new version's live workers against the jobs that exist, scheduled and retrying ones included.

    A kind that the new code lacks fails at once. For a queue that it lacks, it waits: that worker may be starting.
    """

    timeout: Annotated[timedelta, "How long to wait."] = timedelta(minutes=2)

    def describe(self) -> str:
        return f"Check that the new workers of {listing(self.function)} can run every job that the old ones could"

    def patience(self) -> timedelta:
        return self.timeout

    def check(self, ctx: Context) -> Check:
        if lacking := sorted({Feature.VERSIONS, Feature.JOB_OPERATIONS} - ctx.target.features):
            return Check(Verdict.NOT_APPLICABLE, f"Not applicable: {ctx.target.name} has no {lacking[0]}.")
        handover = Handover.read(ctx, self.function, self.version)
        able: list[Capability] = []
        for setting, enabled in current(ctx, [Setting("enabled", name) for name in self.function]).items():
            alive = [each for each in handover.arriving if each.alive and each.function == setting.name]
            if enabled and not alive:
                return Check(Verdict.UNKNOWN, f"{setting.name} has no live {self.version} worker.")
            able += alive if enabled else handover.expected(setting.name, ())
        stranded = beyond(able, handover.dependants(ctx, self.abandon))
        kinds = {kind for each in able for kind in each.kinds}
        return replace(self._verdict(stranded), final=any(jobs.kind not in kinds for jobs in stranded))


@dataclass(frozen=True, kw_only=True)
class CheckNeighbours(OnFunctions, Checking):
    """Fails if another function serves one of these functions' queues. Its workers do not stop at their fence."""

    def describe(self) -> str:
        return f"Check that no other function serves the queues of {listing(self.function)}"

    def describe_check(self) -> str:
        return "No other function's workers name one of those queues."

    def check(self, ctx: Context) -> Check:
        served = {function.name: _queues_of(ctx, function.name) for function in ctx.target.functions()}
        ours = {queue for name in self.function for queue in served.pop(name, ())}
        lines = tuple(
            f"{name} also serves queue {listing(sorted(queues & ours))}"
            for name, queues in served.items()
            if queues & ours
        )
        if not lines:
            return Check(Verdict.PASS, "No other function serves those queues.")
        return Check(Verdict.FAIL, "Other functions serve the same queues, and this run does not stop them.", lines)


def _queues_of(ctx: Context, function: str) -> set[str]:
    labels = running_labels(ctx, function)
    last = {queue for each in ctx.target.versions([function]) if each.label in labels for queue in each.queues}
    return last | {queue for worker in ctx.target.workers([function]) if worker.alive for queue in worker.queues}


@dataclass(frozen=True, kw_only=True)
class CheckServed(OnJobs, Checking):
    """Fails if waiting jobs would not be claimed: their queue is paused, or no live and unfenced worker runs them."""

    queue: Annotated[Names, "The queues. Without it, all."] = NO_NAMES

    def describe(self) -> str:
        return f"Check that workers are claiming the waiting jobs of {listing(self.queue) or 'every queue'}"

    def describe_check(self) -> str:
        return "Each waiting job is in an open queue, and a live worker of an enabled function runs its kind."

    def check(self, ctx: Context) -> Check:
        if lines := stalled(ctx, jobs_of(ctx.target).backlog(self.queue)):
            return Check(Verdict.FAIL, "Some waiting jobs are not being claimed.", lines)
        return Check(Verdict.PASS, "Every waiting job has a worker.")
