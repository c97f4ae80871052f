"""Running dead jobs again, a batch at a time."""

import time
from collections.abc import Sized
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

from drydock.db.errors import DrydockError, InvalidInputError
from drydock.db.redaction import redact
from drydock.durations import format_duration
from drydock.engine.actions.job_kinds import OnJobs, stalled, total
from drydock.engine.actions.moving import require_batch
from drydock.engine.language.values import as_text
from drydock.engine.steps.context import Context, Result, StepContext, StepFailure, Undone
from drydock.targets.jobs import DeadJobs, Retries, jobs_of
from drydock.targets.model import Check, SampleData, Verdict, queue_subject
from drydock.wording import count

_FIRST_BATCH = 5
_ERRORS_SHOWN = 10
_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class ReplayJobs(OnJobs):
    """Revives the dead jobs that match, oldest id first. Results: `replayed`, `failed` and `passed_over`.

    The first batch has 5 jobs and each doubles, up to `batch`. The next starts only when every job of the last has been
    tried, and not at all if too many failed again. Each batch commits with its place in the journal, so no job is
    revived twice. A job whose key a live job has taken is passed over.
    """

    sample_data = frozenset({SampleData.DEAD_JOBS})
    queue: Annotated[str, "The queue."]
    kind: Annotated[str | None, "Only jobs of this kind."] = None
    error: Annotated[str | None, "Only jobs whose last error has this text in its type or message."] = None
    died_within: Annotated[timedelta | None, "Only jobs that died at most this long ago."] = None
    batch: Annotated[int, "The most jobs at a time."] = 100
    pause: Annotated[timedelta, "The rest between two batches."] = timedelta(seconds=1)
    tolerance: Annotated[float, "The fraction of a batch that may fail again."] = 0.1
    timeout: Annotated[timedelta, "How long a batch may take."] = timedelta(minutes=5)

    def __post_init__(self) -> None:
        require_batch(self.batch)
        if not 0 <= self.tolerance <= 1:
            raise InvalidInputError(f"The tolerance {self.tolerance:g} is not between 0 and 1.", "Write it like 10%.")

    def describe(self) -> str:
        filters = [
            f" of kind {self.kind}" if self.kind else "",
            f" whose error contains {self.error!r}" if self.error else "",
            "" if self.died_within is None else f" that died in the last {as_text(self.died_within)}",
        ]
        return f"Replay the dead jobs in queue {self.queue}{''.join(filters)}, at most {self.batch:,} at a time"

    def describe_check(self) -> str:
        return f"Every job of a batch has been tried, and at most {self.tolerance:.0%} of them failed again."

    def describe_undo(self) -> str:
        return "It cannot be undone: replayed jobs run. Those not yet reached stay dead."

    def subjects(self) -> list[str]:
        return [queue_subject(self.queue)]

    def preflight(self, ctx: Context) -> list[str]:
        ctx.target.require_queues([self.queue])
        dead = jobs_of(ctx.target).dead(self._which(ctx))
        if obstacles := stalled(ctx, dead):
            raise DrydockError(
                "\n  ".join(("The replayed jobs would not run, so it would not show if they fail again.", *obstacles)),
                "Nothing was changed. Get a worker to claim them, or choose another kind.",
            )
        return [] if dead else ["No dead job matches."]

    def preview(self, ctx: Context) -> str:
        jobs, which = jobs_of(ctx.target), self._which(ctx)
        examples = "; ".join(f"job {job}: {redact(line)}" for job, line in jobs.dead_examples(which, _EXAMPLES))
        return count(total(jobs.dead(which)), "dead job") + (f", such as {examples}" if examples else "")

    def execute(self, ctx: StepContext) -> None:
        if "began" not in ctx.memo:
            found = total(jobs_of(ctx.target).dead(self._which(ctx)))
            counts = dict.fromkeys(("after", "replayed", "failed", "reported", "passed_over"), 0)
            ctx.remember(began=ctx.began_at.isoformat(), found=found, size=_FIRST_BATCH, batch=[], **counts)
        self._judge_batch(ctx)
        while self._revive_batch(ctx):
            self._judge_batch(ctx)
            if self._unreached(ctx):
                time.sleep(self.pause.total_seconds())
                ctx.session.revive()
        ctx.finish(Result(self._tally(ctx), {name: ctx.memo[name] for name in ("replayed", "failed", "passed_over")}))

    def undo(self, ctx: StepContext) -> None:
        if ctx.memo.get("replayed"):
            ctx.finish_undo(Undone(f"{self._tally(ctx)} The rest stay dead.", complete=False))

    def _which(self, ctx: Context) -> DeadJobs:
        """Jobs that die during the run, as a replayed one may, are not among them."""
        began = datetime.fromisoformat(ctx.memo["began"]) if "began" in ctx.memo else ctx.began_at
        died_after = None if self.died_within is None else began - self.died_within
        return DeadJobs(self.queue, self.kind, self.error, died_after, began)

    def _revive_batch(self, ctx: StepContext) -> bool:
        with ctx.transaction():
            since, size = ctx.session.now(), min(ctx.memo["size"], self.batch)
            answers = jobs_of(ctx.target).revive(self._which(ctx), ctx.memo["after"], size)
            revived = [job for job in answers if answers[job]]
            ctx.remember(
                after=max(answers, default=ctx.memo["after"]),
                batch=revived,
                since=since.isoformat(),
                size=size * 2 if revived else size,
                replayed=ctx.memo["replayed"] + len(revived),
                passed_over=ctx.memo["passed_over"] + len(answers) - len(revived),
            )
            ctx.underway()
        return bool(answers)

    def _judge_batch(self, ctx: StepContext) -> None:
        """A batch stops the run once. A resume waits for the rest of it, then starts small again."""
        if not (ids := ctx.memo["batch"]):
            return
        errors = self._await_batch(ctx, ids).errors
        failed = ctx.memo["failed"] + max(len(errors) - ctx.memo["reported"], 0)
        if not self._must_stop(ctx, errors):
            ctx.remember(batch=[], failed=failed, reported=0)
        else:
            ctx.remember(failed=failed, reported=len(errors), size=_FIRST_BATCH)
            raise StepFailure(
                f"{len(errors):,} of the last {len(ids):,} failed again. {self._tally(ctx)}",
                [f"job {job}: {' '.join(error.split())[:200]}" for job, error in errors[:_ERRORS_SHOWN]],
            )

    def _await_batch(self, ctx: StepContext, ids: list[int]) -> Retries:
        deadline = time.monotonic() + self.timeout.total_seconds()
        while True:
            retries = jobs_of(ctx.target).retries(ids, datetime.fromisoformat(ctx.memo["since"]))
            if not retries.untried or self._must_stop(ctx, retries.errors):
                return retries
            words = f"{retries.untried:,} of the last {len(ids):,} have yet to run. {self._tally(ctx)}"
            if time.monotonic() >= deadline:
                raise StepFailure(
                    f"Timed out after {format_duration(self.timeout)}. {words}",
                    stalled(ctx, jobs_of(ctx.target).backlog([self.queue])),
                )
            ctx.progress(Check(Verdict.UNKNOWN, words, remaining=self._unreached(ctx) + retries.untried))
            time.sleep(min(ctx.options.poll_interval, 0.1))

    def _must_stop(self, ctx: Context, errors: Sized) -> bool:
        """`reported` is how many of this batch had failed when it stopped the run, if it has."""
        return not ctx.memo["reported"] and len(errors) / len(ctx.memo["batch"]) > self.tolerance

    def _unreached(self, ctx: Context) -> int:
        return max(int(ctx.memo["found"] - ctx.memo["replayed"] - ctx.memo["passed_over"]), 0)

    def _tally(self, ctx: Context) -> str:
        memo = ctx.memo
        passed = f"; passed over {memo['passed_over']:,} that a live job has replaced" if memo["passed_over"] else ""
        return (
            f"Replayed {memo['replayed']:,} of {count(memo['found'], 'dead job')}; {memo['failed']:,} failed{passed}."
        )
