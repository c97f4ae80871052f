"""What the queue promises, as plain Python. Time has two values: a job is due, or it is due later."""

import itertools
from dataclasses import dataclass, field, replace

FINAL = ("completed", "cancelled", "dead")
MAX_CRASHES = 3
TOKENS = 6


@dataclass
class Job:
    id: int
    payload: dict
    kind: str = "a"
    queue: str = "default"
    priority: int = 0
    max_attempts: int = 2
    dedup_key: str | None = None
    workflow_run: str | None = None
    stage: str | None = None
    group_key: str | None = None
    concurrency_key: str | None = None
    rate_key: str | None = None
    rate_cost: int | None = None
    parent_id: int | None = None
    shard_id: int | None = None
    later: str | None = None
    """The status that it shows until it is due."""
    until_woken: bool = False
    waiting: bool = False
    final: str | None = None
    token: int | None = None
    worker: object = None
    place: int | None = None
    """In its group. None while it waits for its children."""
    attempt: int = 0
    claim_number: int = 0
    failures: int = 0
    crashes: int = 0
    interruptions: int = 0
    cancel_requested: bool = False
    left_its_stage: bool = False
    wake_requested: bool = False
    child_results: dict = field(default_factory=dict)

    @property
    def status(self):
        """Whether a due job shows as ready or throttled depends on when a claim last looked at it."""
        return self.final or ("running" if self.token else "suspended" if self.waiting else self.later or "due")


class Model:
    def __init__(self):
        self.jobs = {}
        self.paused = set()
        self.enabled = True
        self.declared = {"concurrency": 1, "fairness": 2}
        self.overrides = {}
        self.tokens = {}
        self._places = itertools.count(1)

    def live(self, **fields):
        return [job for job in self.matching(**fields) if not job.final]

    def matching(self, **fields):
        return [job for _, job in sorted(self.jobs.items()) if all(getattr(job, k) == v for k, v in fields.items())]

    def running(self, **fields):
        return [job for job in self.live(**fields) if job.token]

    def enqueue(self, job, replaces=False):
        """Returns the outcome, and the id that it is about."""
        outcome = "inserted"
        if job.dedup_key and (twins := self.live(dedup_key=job.dedup_key)):
            if not replaces or twins[0].token:
                return "refused" if replaces else "ignored", twins[0].id
            outcome, job = "replaced", replace(job, id=twins[0].id)
        if job.workflow_run and self.delete_stages(job.workflow_run, [job.stage]):
            outcome = "replaced"
        job.place = None if job.waiting else next(self._places)
        self.jobs[job.id] = job
        return outcome, job.id

    def delete_stages(self, run, stages):
        found = [job for job in self.matching(workflow_run=run) if stages is None or job.stage in stages]
        for job in found:
            if job.token:
                job.workflow_run, job.stage, job.cancel_requested = None, None, True
                job.left_its_stage = True
            else:
                del self.jobs[job.id]
        return len(found)

    def obstacle(self, job, worker, kinds, cost=None):
        """Why this worker may not claim the job now, or None."""
        limits = self.declared | self.overrides
        tenant = job.payload.get("tenant")
        group = [other for other in self.live(group_key=job.group_key) if other.place is not None]
        same_tenant = [other for other in self.running(queue="fair") if other.payload.get("tenant") == tenant]
        reasons = {
            "not due": job.status != "due",
            "fenced": not self.enabled or job.queue in self.paused,
            "unknown kind": job.kind not in kinds,
            "children": self.live(parent_id=job.id),
            "group": job.group_key and min(group, key=lambda other: other.place, default=None) is not job,
            "concurrency": job.concurrency_key
            and len(self.running(concurrency_key=job.concurrency_key)) >= limits["concurrency"],
            "fairness": job.queue == "fair" and tenant and len(same_tenant) >= limits["fairness"],
            "rate": job.rate_key and self.tokens.get(job.rate_key, TOKENS) < (cost or job.rate_cost or 1),
            "another suspect": job.crashes >= 2 and any(other.crashes >= 2 for other in self.running(worker=worker)),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def start(self, job, worker, token):
        job.token, job.worker, job.place = token, worker, 0
        job.attempt += 1
        job.claim_number += 1
        if job.rate_key:
            self.tokens[job.rate_key] = self.tokens.get(job.rate_key, TOKENS) - (job.rate_cost or 1)

    def standing(self, id, token):
        return "not_found" if id not in self.jobs else "applied" if self.jobs[id].token == token else "superseded"

    def end(self, job, ending):
        """Ends a claim that is held."""
        job.token = None
        job.failures += ending in ("fail", "fail now", "fail for good", "cap")
        job.crashes += ending == "crash"
        job.interruptions += ending == "interrupt"
        job.attempt -= ending in ("defer", "suspend", "release", "interrupt")
        job.later = {"fail": "backoff", "retry later": "backoff", "defer": "scheduled"}.get(ending)
        if ending == "reschedule":
            job.attempt = job.crashes = job.interruptions = 0
            job.later, job.place = "scheduled", next(self._places)
        if ending == "suspend":
            job.later, job.until_woken = (None, False) if job.wake_requested else ("suspended", True)
            job.wake_requested = False

        spent = ending in ("fail", "fail now") and job.attempt - job.crashes >= job.max_attempts
        if ending == "complete":
            self._finish(job, "completed")
        elif job.cancel_requested:
            self._finish(job, "cancelled")
        elif spent or ending in ("fail for good", "cap") or job.crashes >= MAX_CRASHES:
            self._finish(job, "dead")

    def cancel(self, job, subtree):
        if job.final == "completed":
            return "unchanged"
        affected = [member for member in self._family(job, subtree) if not member.final and not member.cancel_requested]
        for member in affected:
            member.cancel_requested = True
            if not member.token:
                self._finish(member, "cancelled")
        return "unchanged" if not affected else "requested" if job.token else "applied"

    def retry(self, job, subtree):
        if job.final == "completed":
            return "unchanged"
        if job.final and job.dedup_key and self.live(dedup_key=job.dedup_key):
            return "conflict"
        revived = [member for member in self._family(job, subtree) if member.final and not member.left_its_stage]
        for member in revived:
            member.final = member.later = member.shard_id = None
            member.attempt = member.crashes = member.interruptions = 0
            member.cancel_requested = member.wake_requested = member.until_woken = False
        for member in revived:
            member.waiting = bool(self.live(parent_id=member.id))
            member.place = None if member.waiting else next(self._places)
        return "applied" if revived or self._hasten(job) else "unchanged"

    def wake(self, job):
        if job.token:
            job.wake_requested = True
            return "requested"
        return "applied" if job.later == "suspended" and self._hasten(job) else "unchanged"

    def release_parents(self):
        freed = [job for job in self.live(waiting=True) if not self.live(parent_id=job.id)]
        for job in freed:
            job.waiting, job.place = False, next(self._places)
        return freed

    def _hasten(self, job):
        was_later = job.later and not job.final
        job.later, job.until_woken = None, False
        return was_later

    def _family(self, job, subtree):
        """What lies below a completed job has been used, and is left alone."""
        below = [child for child in self.matching(parent_id=job.id) if subtree and child.final != "completed"]
        return [job, *(member for child in below for member in self._family(child, True))]

    def _finish(self, job, status):
        job.final = status
        parent = self.jobs.get(job.parent_id)
        if parent and parent.final != "completed":
            parent.child_results[job.id] = status
