"""Holds the record, which producer, handlers, deploys and operators wrote, against what the queue says at the end.

The record's order is the order of events, so no clocks are compared.
"""

import json
from collections import Counter, defaultdict

RESULTS = "select id, status, result::text::int from drydock.jobs"
LEDGER_ROWS = "select job, count(*) from public.ledger group by job"


class Judge:
    def __init__(self, entries, results, ledger):
        self._entries, self._ledger = entries, dict(ledger)
        self._statuses = {job: status for job, status, _ in results}
        self._accepted = {job: claim for job, status, claim in results if status == "completed"}
        """The claim whose acknowledgement completed each job."""
        self._enqueued = [entry for entry in entries if entry.what == "enqueued"]
        self._started = [entry for entry in entries if entry.what == "started"]
        self._finished = {(entry.job, entry.claim) for entry in entries if entry.what == "finished"}
        self._marks = [entry for entry in entries if entry.what == "mark"]
        self._behind, self._stood_until = self._read_fences()

    def violations(self):
        return {
            "jobs lost": list(self._lost()),
            "stale acknowledgements accepted": list(self._stale()),
            "claims run twice": self._repeated_claims(),
            "transactional writes not made exactly once": list(self._not_once()),
            "claims behind a fence": list(self._behind_fences()),
            "claims held during a deploy": list(self._during_deploys()),
            "values not restored": list(self._not_restored()),
            "deploys repeated unasked": list(self._repeated_deploys()),
        }

    def figures(self):
        """How hard the promises were tried."""
        marks, rollouts = Counter(mark.name for mark in self._marks), list(self._rollouts())
        last_fault = max((mark.at for mark in self._marks if mark.name == "fault"), default=0)
        early = {entry.job for entry in self._entries if entry.what == "finished" and entry.at < last_fault}
        return {
            "jobs acknowledged": len(self._enqueued),
            "jobs run before the last fault": len(early),
            "jobs enqueued while the function was disabled": sum(
                any(fence.startswith("*") for fence in fences) for fences in self._behind.values()
            ),
            "jobs started more than once": sum(n > 1 for n in Counter(e.job for e in self._started).values()),
            "finished runs whose acknowledgement was lost or refused": sum(
                self._accepted.get(job) != claim for job, claim in self._finished
            ),
            "faults during a rollout": sum(faults for *_, faults in rollouts),
            "rollouts from enabled": sum(before[0] for before, *_ in rollouts),
            "rollouts from disabled": sum(not before[0] for before, *_ in rollouts),
            "rollouts aborted": marks["rollout aborted"],
            "deploys": marks["deploy began"],
        }

    def _lost(self):
        for job, times in Counter(entry.job for entry in self._enqueued).items():
            if times > 1:
                yield f"id {job} was given to {times} jobs"
            elif job not in self._accepted:
                yield f"job {job} is {self._statuses.get(job, 'gone')}"
            elif (job, self._accepted[job]) not in self._finished:
                yield f"job {job} is completed, but the handler of claim {self._accepted[job]} never finished"

    def _stale(self):
        for entry in self._started:
            if entry.claim > (accepted := self._accepted.get(entry.job) or entry.claim):
                yield f"job {entry.job} was completed by claim {accepted}, though claim {entry.claim} had it"

    def _repeated_claims(self):
        starts = Counter((entry.job, entry.claim) for entry in self._started)
        return [
            f"claim {claim} of job {job} started {times} times" for (job, claim), times in starts.items() if times > 1
        ]

    def _not_once(self):
        for entry in self._enqueued:
            if entry.name == "transactional" and (rows := self._ledger.get(entry.job, 0)) != 1:
                yield f"job {entry.job} has {rows} rows"

    def _read_fences(self):
        """The fences that were up before each job existed, and up to which entry each is known to have stood."""
        behind, stood_until, standing, looked_at = {}, {}, [], 0
        for place, entry in enumerate(self._entries):
            if entry.what == "enqueued" and standing:
                behind[entry.job] = standing
            elif entry.name == "looking":
                looked_at = place
            elif entry.name == "saw":
                standing = entry.version.split()
                stood_until |= dict.fromkeys(standing, looked_at)
        return behind, stood_until

    def _behind_fences(self):
        for place, entry in enumerate(self._entries):
            for fence in self._behind.get(entry.job, ()) if entry.what == "started" else ():
                if place < self._stood_until[fence] and fence.partition("@")[0] in ("*", entry.version):
                    yield f"job {entry.job} was enqueued, and started by {entry.version}, while {fence} stood"

    def _during_deploys(self):
        """A worker that woke without its lease may still run a handler, but its claim cannot be the one that counts."""
        running, seen = set(), {}
        for entry in self._entries:
            if entry.name == "deploy began":
                seen[entry.pid] = running.copy()
            elif entry.name == "deploy ended":
                yield from (f"job {job} ran during the deploy of run {entry.job}" for job in seen.pop(entry.pid))
            elif entry.claim and self._accepted.get(entry.job) == entry.claim:
                if entry.what == "finished":
                    running.discard(entry.job)
                    continue
                for jobs in (running, *seen.values()):
                    jobs.add(entry.job)

    def _rollouts(self):
        before, faults = None, 0
        for mark in self._marks:
            faults += mark.name == "fault"
            if mark.name == "rollout began":
                before, faults = json.loads(mark.version), 0
            elif mark.name in ("rollout succeeded", "rollout aborted"):
                yield before, json.loads(mark.version), mark.name, faults

    def _not_restored(self):
        for number, (before, after, ending, _) in enumerate(self._rollouts(), start=1):
            if before[0] != after[0]:
                yield f"rollout {number} found enabled = {before[0]} and left {after[0]}"
            if ending == "rollout aborted" and before[1] != after[1]:
                yield f"rollout {number} was aborted, and changed the retirement of {set(before[1]) ^ set(after[1])}"

    def _repeated_deploys(self):
        allowed = defaultdict(lambda: 1)
        for mark in self._marks:
            if mark.name == "retry asked":
                allowed[mark.job] += 1
            elif mark.name == "deploy began":
                allowed[mark.job] -= 1
                if allowed[mark.job] < 0:
                    yield f"run {mark.job} deployed again"
