"""The invariants. They look at what happened, never at what the runbook says."""

import math
from collections.abc import Iterator, Mapping

from drydock.checks.fleet.base import Fleet
from drydock.checks.fleet.record import Entry
from drydock.checks.rehearsal.model import Problem
from drydock.checks.verify import NO_INVARIANTS, verify
from drydock.engine.journal.session import Session
from drydock.targets.model import Feature, Setting, Value
from drydock.wording import count, listing, sentence

DEPLOY_BEGAN, GOING_BACK = "deploy", "abort"
"""Marks in the record. One without a function is about all of them."""

State = dict[Setting, Value]


def read_state(session: Session, fleet: Fleet) -> State:
    target = session.target
    settings = [Setting("enabled", function.name) for function in target.functions()]
    settings += [Setting("paused", queue) for queue in fleet.shape.queues if Feature.PAUSING in target.features]
    for version in target.versions():
        settings += [Setting(field, version.function, version.label) for field in ("retired", "share")]
    return {setting: found.value for setting, found in target.read(settings).items()}


def fences(state: State) -> State:
    """What even a run that succeeds must put back. Retiring versions is what a rollout is for."""
    return {setting: value for setting, value in state.items() if not setting.version}


def changed_state(session: Session, expected: State, when: str = "ended") -> Iterator[Problem]:
    for setting, now in session.target.read(list(expected)).items() if expected else ():
        if now.value != expected[setting]:
            was = setting.spell(expected[setting])
            message = f"The starting state was not restored: {setting} was {was} before the run, and {when} "
            hint = (
                "Nothing put it back, so its jobs wait. Add a restore step, or declare leaves_changes: true."
                if setting.blocks_claims(now.value)
                else f"Someone may have left it {was} on purpose. Restore the recorded value, not a fixed one."
            )
            yield Problem("state", f"{message}{setting.spell(now.value)}.", "" if setting.version else hint)


def old_code(fleet: Fleet, aborted_at: float = math.inf) -> Iterator[Problem]:
    """Between the start of a function's deploy and any abort, which rightly lets old code back in."""
    deployed: set[str] = set()
    running: dict[tuple[object, int], Entry] = {}
    overran: list[Entry] = []
    started: list[Entry] = []
    for entry in fleet.record.entries().copy():
        if entry.name == GOING_BACK or entry.at > aborted_at:
            break
        if entry.name == DEPLOY_BEGAN:
            functions = ({entry.function} if entry.function else set(fleet.shape.functions)) - deployed
            overran += [each for each in running.values() if each.function in functions]
            deployed |= functions
        elif entry.version == fleet.shape.old and entry.what == "started":
            running[entry.job, entry.claim] = entry
            started += [entry] if entry.function in deployed else []
        elif entry.what in ("finished", "failed"):
            running.pop((entry.job, entry.claim), None)
    if started:
        yield Problem(
            "old-code",
            f"Old code got back in: {_jobs(started)} started on {_code(started)} after the deploy had begun.",
            "Old workers keep being restarted. Fence the function before the deploy, and retire the old version before "
            "the fence comes down. If versions may run side by side, declare versions_overlap: true.",
        )
    if overran:
        yield Problem(
            "not-drained",
            f"Old code was still running when the deploy began: {_jobs(overran)} on {_code(overran)} had not finished.",
            "Drain before the deploy, behind a fence, so that no job starts after the drain.",
        )


def _jobs(entries: list[Entry]) -> str:
    return f"{count(len(entries), 'job')} ({listing((entry.job for entry in entries), 3)})"


def _code(entries: list[Entry]) -> str:
    return listing(dict.fromkeys(f"{entry.function} {entry.version}" for entry in entries))


def lost_jobs(fleet: Fleet, *, may_cancel: bool = False) -> Iterator[Problem]:
    """A job is safe if a handler has finished it, or the queue still means to run it."""
    enqueued = set(fleet.record.tally().unfinished)
    statuses = fleet.job_statuses()
    # Read after the statuses: a handler writes to the record before the queue hears from it.
    unfinished = [job for job in fleet.record.tally().unfinished if job in enqueued]
    fates = {None: "vanished from the queue", "completed": "got marked completed", "dead": "died"}
    for status, fate in (fates | ({} if may_cancel else {"cancelled": "got cancelled"})).items():
        if lost := [job for job in unfinished if statuses.get(job) == status]:
            jobs = f"{count(len(lost), 'job')} ({listing(lost, 3)})"
            yield Problem("lost-job", f"Work was lost: {jobs} {fate}, though no handler had finished the work.")


def repeated_commands(runs: Mapping[tuple[str, str], int], repeatable: Mapping[str, bool]) -> Iterator[Problem]:
    for (step_id, purpose), times in runs.items():
        if times > 1 and not repeatable[step_id]:
            yield Problem("command-twice", sentence(f"the {purpose} of step {step_id} ran {times} times"))


def inconsistencies(session: Session) -> Iterator[Problem]:
    for finding in verify(session):
        # A rehearsal has the handlers' record to go by, so it needs no invariants of the target's.
        if finding.fails and finding.check != NO_INVARIANTS:
            yield Problem("verify", f"drydock verify fails afterwards: {finding.message}", "\n".join(finding.rows))
