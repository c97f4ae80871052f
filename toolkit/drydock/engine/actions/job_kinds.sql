-- name: backlog
select queue, kind, status, count(*) as jobs, max(run_at) as last_due from {jobs} as job where not finished group by 1, 2, 3

-- name: queue_backlog
select * from {backlog}
where queue = any(:queue[]) -- if queue

-- name: registered
select function_name, version, queues, kinds from {workers} as worker where function_name = any(:function)
union select function_name, version, queues, kinds from {versions} as versions where function_name = any(:function)

-- A version that this run has retired is still one that leaves.
-- name: old_workers
select registered.* from {registered} join {versions} as versions using (function_name, version)
where version is distinct from :version
    and (not retired or function_name || '@' || version = any(:retired)) -- if not any_version

-- A guess at the new workers: the old ones' queues, and their kinds too unless better is known.
-- name: likely_workers
select function_name, queues, coalesce(
    nullif(:kinds, '{}'), -- if kinds
    (select array_agg(kind) from {registered}, unnest(kinds) as kind where function_name = old.function_name and version = :version),
    kinds) as kinds from {old_workers} as old

-- A function that is disabled has no worker to ask.
-- name: new_workers
select queues, kinds from {workers} as worker where alive and function_name = any(:function) and version = :version
union all select queues, kinds from {likely_workers} join {functions} as function using (function_name) where not enabled

-- name: other_workers
select queues, kinds from {workers} as worker where alive and function_name <> all(:function)

-- The jobs that only the old workers can run, but for the new ones.
-- name: dependants
select * from {backlog} where exists (select from {old_workers} where queue = any(queues) and kind = any(kinds))
    and not exists (select from {other_workers} where queue = any(queues) and kind = any(kinds))
    and kind <> all(:abandon) -- if abandon

-- name: keep_a_worker
-- about: The jobs that only the old code can run
-- none: No job loses its last capable worker.
-- fail: {total:job} can be run by the old code, but not by {version}.
-- each: {kind} in queue {queue}: {jobs} {status}
select queue, kind, status, jobs, :version as version, kind not in (select unnest(kinds) from {new_workers}) as final
from {dependants} where not exists (select from {new_workers} where queue = any(queues) and kind = any(kinds))
order by 1, 2, 3

-- name: new_workers_are_up
-- about: Functions that have no new worker yet
-- none: No job loses its last capable worker.
-- unknown: {function_name} has no live {version} worker.
select 'unknown' as verdict, function_name, :version as version from {functions} as function
where function_name = any(:function) and enabled
    and function_name not in (select function_name from {workers} as worker where alive and version = :version)

-- name: have_a_worker_today
-- fail: No known worker can run {total:job} in the same queues.
-- each: {kind} in queue {queue}: {jobs} {status}
select queue, kind, status, jobs from {backlog}
where queue in (select unnest(queues) from {old_workers}) and not exists (
    select from (select queues, kinds from {old_workers} union all select queues, kinds from {likely_workers}
        union all select queues, kinds from {other_workers}) as able where queue = any(queues) and kind = any(kinds))
    and kind <> all(:abandon) -- if abandon
order by 1, 2, 3

-- name: have_no_neighbours
-- about: Other functions that serve the same queues
-- none: No other function serves those queues.
-- fail: Other functions serve the same queues, and this run does not stop them.
-- each: {function_name} also serves queue {queue}
select distinct function_name, queue from {current_versions}, unnest(queues) as queue
where function_name <> all(:function)
    and queue in (select unnest(queues) from {current_versions} where function_name = any(:function))
order by 1, 2

-- The jobs in {watched} that nobody would claim now.
-- name: stalled
select queue, kind, status, jobs, reason from {watched}, lateral (
    select case when queue in (select queue from {queues} as queues where paused) then 'the queue is paused'
        when bool_or(state = 'active') then null
        else coalesce(string_agg(distinct function_name, ', ') || ' is disabled', 'no live worker runs it') end
    from {workers} as worker where alive and queue = any(queues) and kind = any(kinds)
) as why (reason)
where status <> 'running' and reason is not null

-- name: are_served
-- about: Waiting jobs that nobody would claim now
-- none: Every waiting job has a worker.
-- fail: Some waiting jobs are not being claimed.
-- each: {kind} in queue {queue}: {jobs} {status}; {reason}
select * from {stalled} order by 1, 2, 3
