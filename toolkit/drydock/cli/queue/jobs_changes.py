"""The commands of `drydock jobs` that change stored jobs."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, cast, get_args

import typer

from drydock.cli.options import Dsn, Env, Json, Yes
from drydock.cli.queue.common import DryRun, Reason, may_go_on, report
from drydock.db.errors import DrydockError, InvalidInputError
from drydock.db.identity import current_actor
from drydock.engine.language.values import to_choice
from drydock.queue.client import Client
from drydock.queue.client.bulk import LIVE, Selection, all_jobs
from drydock.queue.client.operations.jobs import Change, FinalStatus, Status
from drydock.wording import count, listing

Queue = Annotated[str | None, typer.Option(metavar="NAME", help="Only this queue's jobs.")]
Kind = Annotated[str | None, typer.Option(metavar="NAME", help="Only jobs of this kind.")]
Statuses = Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Any of: {', '.join(get_args(Status))}.")]
Tags = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only jobs with every tag given.")]
Workflow = Annotated[str | None, typer.Option(metavar="RUN", help="Only this workflow run's jobs.")]
Group = Annotated[str | None, typer.Option(metavar="KEY", help="Only this group's jobs.")]
Error = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only jobs whose last error has this in its type or message.")
]
Ids = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="ID@REVISION acts only on a job still at that revision.")
]
ShowIds = Annotated[bool, typer.Option("--ids", help="Also print the id of each job.")]
Subtree = Annotated[bool, typer.Option(help="Take the jobs' descendants along.")]

# More jobs than this need consent even when they are named one by one.
_FEW = 10
_EXAMPLES = 5
_LEFT_ALONE = {
    "unchanged": "already {status}",
    "stale": "changed in the meantime, now {status}",
    "conflict": "a live job has the same key",
    "not_found": "no such job",
}


def read_statuses(given: list[str] | None) -> list[Status] | None:
    words = [word for option in given or () for word in option.split(",")]
    return [cast(Status, to_choice(word, get_args(Status))) for word in words] or None


def cancel(
    ids: Ids = None,
    queue: Queue = None,
    kind: Kind = None,
    status: Statuses = None,
    tag: Tags = None,
    workflow: Workflow = None,
    group: Group = None,
    reason: Reason = None,
    subtree: Subtree = True,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Cancel jobs by id, or the unfinished jobs that match. A running job's handler is told to stop."""
    filters = {"queue": queue, "kind": kind, "tags": tag, "workflow_run": workflow, "group_key": group}
    with Client(dsn) as client:
        selection = _select(Selection(client, "cancel", subtree), ids, filters, read_statuses(status), LIVE)
        if _consented(selection, bool(ids), yes, dry_run, as_json):
            _apply(selection, as_json, f"{reason or 'Cancelled'} ({current_actor()})")


def retry(
    ids: Ids = None,
    queue: Queue = None,
    kind: Kind = None,
    status: Statuses = None,
    tag: Tags = None,
    workflow: Workflow = None,
    group: Group = None,
    error: Error = None,
    subtree: Subtree = True,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Run dead or cancelled jobs again, or waiting jobs now. Filters take dead jobs unless --status says otherwise."""
    filters = {"queue": queue, "kind": kind, "tags": tag, "workflow_run": workflow, "group_key": group}
    with Client(dsn) as client:
        selection = Selection(client, "retry", subtree)
        _select(selection, ids, filters | {"error_contains": error}, read_statuses(status), ("dead",))
        errors = client.find_in_errors(list(selection.targets)[:_EXAMPLES], error)
        examples = [f"job {job}: {line}" for job, line in sorted(errors.items())]
        if _consented(selection, bool(ids), yes, dry_run, as_json, examples):
            _apply(selection, as_json)


def wake(
    job_id: Annotated[int, typer.Argument(metavar="ID", help="The job.")],
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Make a suspended job due now."""
    with Client(dsn) as client:
        outcome = client.wake(job_id)
    if outcome == "not_found":
        raise InvalidInputError(f"There is no job {job_id}.", "See: drydock jobs list --status suspended")
    said = {
        "applied": "is due now.",
        "requested": "is running; if it suspends, it wakes at once.",
        "unchanged": f"is not waiting to be woken. See: drydock jobs show {job_id}",
    }
    report(as_json, {"id": job_id, "outcome": outcome}, f"Job {job_id} {said[outcome]}")


def prune(
    status: Annotated[list[str], typer.Option(metavar="NAME", help="Any of: completed, cancelled, dead.")],
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Time since the job finished, such as 7d.")],
    ids: ShowIds = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Delete finished jobs for good. Those with a retention of their own stay."""
    words = (to_choice(word, get_args(FinalStatus)) for option in status for word in option.split(","))
    final = cast(list[FinalStatus], list(dict.fromkeys(words)))
    noun = f"{' or '.join(final)} job"
    with Client(dsn) as client:
        found = client.count_prunable(final, older_than)
        if not may_go_on(
            f"delete {count(found, noun)} for good", yes=yes, dry_run=dry_run, as_json=as_json, jobs=found
        ):
            return
        # The oldest go first, so stopping at the count spares jobs that came of age after the question.
        most, deleted = client.settings().max_maintenance_batch, list[int]()
        while (left := found - len(deleted)) and (batch := client.prune_jobs(final, older_than, limit=min(most, left))):
            deleted += batch
    _report_jobs("deleted", deleted, f"Deleted {count(len(deleted), noun)}.", ids, as_json)


def rescue(ids: ShowIds = False, as_json: Json = False, dsn: Dsn = None, env: Env = None) -> None:
    """Take back the jobs whose lease has run out. Running workers do this by themselves."""
    rescued: list[int] = []
    with Client(dsn) as client:
        while batch := client.rescue_jobs():
            rescued += batch
    _report_jobs("rescued", rescued, f"Took back {count(len(rescued), 'job')} whose lease had run out.", ids, as_json)


def _report_jobs(key: str, jobs: list[int], said: str, show_ids: bool, as_json: bool) -> None:
    if show_ids:
        report(as_json, {key: len(jobs), "ids": jobs}, said, "\n".join(map(str, jobs)))
    else:
        report(as_json, {key: len(jobs)}, said)


def delete_stages(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The workflow run.")],
    stages: Annotated[list[str] | None, typer.Argument(metavar="[STAGE]...", help="By default, all.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Delete a workflow run's jobs for good, finished or not. A running one is cancelled."""
    with Client(dsn) as client:
        found = [job.stage or "" for job in all_jobs(client, workflow_run=run) if not stages or job.stage in stages]
        action = f"delete {count(len(found), 'job')} of {run} for good" + (f" ({listing(found)})" if found else "")
        if may_go_on(action, yes=yes, dry_run=dry_run, as_json=as_json, jobs=len(found)):
            deleted = client.delete_workflow(run, found)
            report(as_json, {"deleted": deleted}, f"Deleted {count(deleted, 'job')} of {run}.")


COMMANDS: Sequence[Callable[..., None]] = (cancel, retry, wake, rescue, prune, delete_stages)


def _select(
    selection: Selection,
    ids: list[str] | None,
    filters: dict[str, Any],
    statuses: Sequence[Status] | None,
    usual_statuses: Sequence[Status],
) -> Selection:
    # An empty value is most likely an unset shell variable, and must not widen the selection.
    if "" in filters.values():
        raise InvalidInputError("A filter is empty. Nothing was changed.", "Give it a value, or leave it out.")
    if bool(ids) == bool(statuses or any(filters.values())):
        raise InvalidInputError(
            "Give either ids or filters.", f"For example: drydock jobs {selection.action} 42, or --queue emails"
        )
    if ids:
        selection.add_named(dict(_read_id(word) for given in ids for word in given.replace(",", " ").split()))
    else:
        selection.add_matching(status=statuses or usual_statuses, **filters)
    return selection


def _read_id(word: str) -> tuple[int, int | None]:
    if not (found := re.fullmatch("([0-9]{1,18})(?:@([0-9]{1,9}))?", word)):
        raise InvalidInputError(f"{word!r} is not a job id.", "Write 42, or 42@3 for job 42 at revision 3.")
    return int(found[1]), int(found[2]) if found[2] else None


def _consented(
    selection: Selection, is_named: bool, yes: bool, dry_run: bool, as_json: bool, examples: Sequence[str] = ()
) -> bool:
    action = f"{selection.action} {_jobs(len(selection.targets), sum(selection.descendants.values()))}"
    ask = not is_named or selection.size > _FEW
    return may_go_on(action, yes=yes, dry_run=dry_run, as_json=as_json, jobs=selection.size, ask=ask, examples=examples)


def _apply(selection: Selection, as_json: bool, reason: str | None = None) -> None:
    changes: list[Change] = []
    try:
        changes.extend(selection.apply(reason))
    except DrydockError:
        if changes:
            report(as_json, {"changes": changes}, *_summary(selection, changes))
        raise
    report(as_json, {"changes": changes}, *_summary(selection, changes))
    if any(change.outcome in ("stale", "conflict", "not_found") for change in changes):
        raise typer.Exit(1)


def _summary(selection: Selection, changes: list[Change]) -> list[str]:
    applied = [change.id for change in changes if change.outcome == "applied"]
    told = [change.id for change in changes if change.outcome == "requested"]
    below = sum(selection.descendants.get(id, 0) for id in applied + told)
    verb = "Cancelled" if selection.action == "cancel" else "Retried"
    lines = [f"{verb} {_jobs(len(applied), below)}" + (f": {listing(applied)}." if applied else ".")]
    if told:
        lines = [*lines[: bool(applied or below)], f"Told {count(len(told), 'running job')} to stop: {listing(told)}."]
    left: dict[str, list[int]] = {}
    for change in changes:
        if change.outcome in _LEFT_ALONE:
            left.setdefault(_LEFT_ALONE[change.outcome].format(status=change.status), []).append(change.id)
    return lines + [f"Left alone ({why}): {listing(ids)}." for why, ids in left.items()]


def _jobs(jobs: int, descendants: int) -> str:
    return count(jobs, "job") + (f" with {count(descendants, 'descendant')}" if descendants else "")
