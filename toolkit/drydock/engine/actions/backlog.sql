-- A fenced function's workers do not count, because another run may be retiring it in favour of this one.
-- name: claiming_workers
select queues, kinds from {workers} as worker where alive and state = 'active' and function_name <> all(:function)

-- name: shard_backlog
select queue, kind, status, count(*) as jobs, max(run_at) as last_due from {jobs} as job
where not finished and shard_id = :shard group by 1, 2, 3

-- name: can_finish
-- about: Jobs that would not finish in time
-- none: No job is left.
-- fail: This cannot drain: {unfinished:job} unfinished.
-- each: {kind} in queue {queue}: {jobs} {status}; {reason}{due_in}
-- remedy: Nothing was changed. Get a worker to claim those jobs, cancel them, or allow a longer timeout.
select *, (select sum(jobs) from {watched}) as unfinished, true as final from (
    select *, null::interval as due_in from {stalled}
    union all select queue, kind, status, jobs, 'the last is due in ', last_due - :began from {watched}
    where last_due - :began > :timeout
) as obstacle
where :timeout > interval '0' order by 1, 2, 3

-- name: are_finished
-- about: The jobs that are left
-- fail: {total:job} unfinished.
-- each: {kind} in queue {queue}: {jobs} {status}
select queue, kind, status, jobs from {watched} order by 1, 2, 3

-- name: shard_exists
-- about: The shard, if it does not exist
-- fail: There is no shard {shard}.
-- remedy: List them with: select * from drydock.shards
-- exit: 2
select :shard as shard where not exists (select from {shards} as shard where id = :shard)

-- name: shard
select queue, closed_at is not null as is_closed from {shards} as shard where id = :shard

-- name: close_shard

-- name: shard_is_closed
-- about: The shard, if it is still open
-- fail: Shard {id} is still open.
select id from {shards} as shard where id = :shard and closed_at is null
