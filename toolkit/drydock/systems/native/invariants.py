"""Invariants of Drydock's own queue. Each query is one statement, so live traffic cannot make it see a half state."""

from drydock.checks.invariants.model import Invariant, rows_of
from drydock.systems.native.service import functions_without_workers, jobs_without_workers, stuck_workers

_RETIRED_CLAIMS = """
    select format('job %s was claimed by %s (%s %s) at %s, after the retirement at %s',
        job_id, claimed_by, function_name, version, claimed_at, retired_at)
    from drydock.function_versions
    join drydock.attempts on (claimed_function, claimed_version) = (function_name, version) and claimed_at > retired_at
    where retired
"""

# Workers sweep about once a second, so a lease that has only just run out is no fault while one of them is there.
_EXPIRED_LEASES = """
    select format('job %s (%s), held by %s, expired at %s',
        id, kind, claimed_by, date_trunc('second', lease_expires_at))
    from drydock.jobs
    where id = any(array(select id from drydock.live_job where state = 'running')) and lease_expires_at < now() - (
        select case when exists (select from drydock.workers where present) then interval '5 seconds' else '0' end)
    order by id
"""

_BROKEN_CLAIMS = """
    select format('job %s is kept as %s %s a claim token',
        id, state, case when token is null then 'without' else 'with' end)
    from drydock.live_job where (state = 'running') <> (token is not null)
    union all
    select format('job %s is running without a lease', id)
    from drydock.live_job where state = 'running' and lease_expires_at is null
"""

_BROKEN_GROUPS = """
    with members as (
        select id, group_key, state, row_number() over (partition by group_key order by group_position) as place
        from drydock.live_job where group_key is not null and group_position is not null
    )
    select format('job %s of group %L is running, though it is number %s in line', id, group_key, place)
    from members where state = 'running' and place > 1
    union all
    select format('job %s is first in group %L, but is parked as if another were ahead', id, group_key)
    from members
    where state = 'grouped' and place = 1
        and not exists (select from drydock.nudge, unnest(groups) as noted where noted collate "C" = group_key)
"""

_BROKEN_TREES = """
    select format('job %s waits for its children, but none is left', id)
    from drydock.live_job as parent
    where children is not null and state = 'waiting'
        and not exists (select from drydock.live_job as child where child.parent_id = parent.id)
        and not exists (select from drydock.nudge, unnest(parents) as noted where noted = parent.id)
    union all
    select format('job %s started while its child %s had never run', parent.id, child.id)
    from drydock.live_job as child join drydock.live_job as parent on parent.id = child.parent_id
    where parent.state = 'running' and child.revision = 1
"""

# Jobs that started before a limit was lowered, or declared, may run on above it. So only a start after it counts.
_BROKEN_LIMITS = """
    with running as (
        select 'concurrency' as scope, concurrency_key as key, concurrency_key as budget, claimed_at
        from drydock.live_job where state = 'running' and concurrency_key is not null
        union all
        select 'fairness', substr(fairness_key, 17), fairness_key, claimed_at
        from drydock.live_job where state = 'running' and fairness_key is not null
    ),
    budgets as (select scope, key, count(*) as jobs, max(claimed_at) as latest from running group by scope, key, budget)
    select format('%s jobs are running under the %s limit of %s for %L', jobs, scope, amount, key)
    from budgets, lateral (
        select floor(coalesce(override, declared)) as amount, changed_at from drydock.limits
        where limits.scope = budgets.scope and coalesce(override, declared) is not null
            and (limits.key = budgets.key or limits.scope = 'concurrency'
                and limits.key = split_part(budgets.key, ':', 1))
        order by limits.key desc limit 1
    ) as in_force
    where jobs > amount and latest > changed_at
    union all
    select format('%s jobs of queue %s are throttled at %L, and nothing will wake them', jobs, queue, gate)
    from (
        select gate, queue, kind, count(*) as jobs from drydock.live_job where gate is not null group by 1, 2, 3
    ) as parked
    where not exists (
        select from drydock.throttled_lane as lane
        where (lane.gate, lane.queue, lane.kind) = (parked.gate, parked.queue, parked.kind))
"""

_BROKEN_SHARDS = """
    select format('job %s is held in shard %s, which %s', job.id, shard_id,
        case when shard.id is null then 'does not exist' else 'belongs to another queue' end)
    from drydock.live_job as job left join drydock.shard on shard.id = job.shard_id
    where job.state = 'held' and shard.queue is distinct from job.queue
    union all
    select format('shard %s has an owner without a lease, which nobody can take over', id)
    from drydock.shard where owner is not null and (token is null or lease_expires_at is null)
"""

_BY_HAND = "The queue's functions never leave this state, so look for SQL that writes to its tables directly."
_START_OVER = f"Cancel the jobs and retry them, which puts them back in order. {_BY_HAND}"

INVARIANTS = (
    Invariant("no-worker", "Every enabled function with work waiting has a live worker.", functions_without_workers),
    Invariant("unrunnable-jobs", "Every waiting job has a worker that can run it.", jobs_without_workers),
    Invariant("stuck-workers", "No live worker is stuck while jobs wait.", stuck_workers),
    Invariant(
        "retired-claim",
        "No version has claimed since it was retired.",
        rows_of(
            _RETIRED_CLAIMS,
            "Retired code has claimed jobs.",
            f"Stop those workers, and check what the jobs did. {_BY_HAND}",
        ),
    ),
    Invariant(
        "expired-lease",
        "No expired lease is waiting for rescue.",
        rows_of(
            _EXPIRED_LEASES,
            "Leases have expired, and nobody has rescued their jobs.",
            "Start any worker, or run: select drydock.rescue();",
        ),
    ),
    Invariant(
        "claims", "Every running job has a token and a lease.", rows_of(_BROKEN_CLAIMS, "A claim is broken.", _BY_HAND)
    ),
    Invariant(
        "groups", "Groups run one job at a time, in order.", rows_of(_BROKEN_GROUPS, "A group is broken.", _START_OVER)
    ),
    Invariant(
        "trees",
        "Parents wait for their children, and no longer.",
        rows_of(_BROKEN_TREES, "A tree is broken.", _START_OVER),
    ),
    Invariant("limits", "No limit is exceeded or stuck.", rows_of(_BROKEN_LIMITS, "A limit is broken.", _START_OVER)),
    Invariant(
        "shards",
        "Shards hold their jobs and can change owner.",
        rows_of(_BROKEN_SHARDS, "A shard is broken.", _START_OVER),
    ),
)
