create or replace function drydock._is_in_range(job drydock.live_job, low double precision, high double precision)
returns boolean
language sql immutable as $$
    select low is null or case
        when job.failures + job.crashes > 0 then high > 1
        else (hashint8(job.id) & 65535) / 65536::float8 >= low and (hashint8(job.id) & 65535) / 65536::float8 < high
    end
$$;
comment on function drydock._is_in_range is
    'Whether a job''s id hashes into a worker''s canary range, within 0 to 1. A null range takes every job. Versions with '
    'no share have a range that ends above 1, and get every retry.';

create or replace function drydock._with_canary_ranges(worker drydock.worker, lanes drydock.lane[]) returns drydock.lane[]
language plpgsql as $$
begin
    return array(
        with peers as materialized (
            select distinct w.version, w.queues, w.kinds, (
                select v.share from drydock.function_versions v
                where v.function_name = w.function_name and v.version = w.version) as share
            from drydock.workers w
            where w.function_name = worker.function_name and w.stopped_at is null and (w.alive or w.id = worker.id)
        )
        select row(l.queue, l.kind,
            case when not shares.is_split then null when shares.own is null then shares.total else shares.below end,
            case when shares.own is null then 2 else least(shares.below + shares.own, 1) end, l.fairness_path)::drydock.lane
        from unnest(lanes) l, lateral (
            select bool_or(p.share is null) and bool_or(p.share is not null) as is_split,
                sum(p.share) as total,
                coalesce(sum(p.share) filter (where p.version < worker.version), 0) as below,
                max(p.share) filter (where p.version = worker.version) as own
            from (select distinct p.version, p.share from peers p where l.queue = any(p.queues) and l.kind = any(p.kinds)) p
        ) shares);
end $$;
comment on function drydock._with_canary_ranges is
    'Gives a canary range to each lane that is served both by a live version with a share and by one without.';

create or replace function drydock._pass_fence(
    worker drydock.worker, out state text, out lanes drydock.lane[], out queues text[], out is_changing boolean
)
language plpgsql as $$
declare
    locked_queues text[] := '{}';
    paused text[];
    queue_name text;
    kind text;
    fairness_path text;
    has_canary boolean;
begin
    -- Trying, not waiting: a claim that waited for one lock while holding another could deadlock with an operator.
    -- A try also fails while an operator is queued, so a busy fleet cannot starve the fence.
    if pg_try_advisory_xact_lock_shared(drydock._lock_key('function', worker.function_name))
        and pg_try_advisory_xact_lock_shared(drydock._lock_key('worker', worker.id::text))
    then
        foreach queue_name in array worker.queues loop
            if pg_try_advisory_xact_lock_shared(drydock._lock_key('queue', queue_name)) then
                locked_queues := locked_queues || queue_name;
            end if;
        end loop;
    end if;
    is_changing := locked_queues <> worker.queues;

    -- A new statement has a new snapshot, which holds whatever committed before the locks were granted.
    select w.state, array(select q.queue from drydock.queues q where q.queue = any(locked_queues) and q.paused),
        exists (select from drydock.function_versions v
                where v.function_name = w.function_name and v.share is not null and not v.retired)
    into state, paused, has_canary from drydock.workers w where w.id = worker.id;
    queues := locked_queues;
    foreach queue_name in array coalesce(paused, locked_queues) loop
        queues := array_remove(queues, queue_name);
    end loop;
    state := coalesce(state, 'unknown');
    if state = 'active' and queues <> '{}' then
        foreach queue_name in array queues loop
            select l.path into fairness_path from drydock.limits l where l.scope = 'fairness' and l.key = queue_name;
            foreach kind in array worker.kinds loop
                lanes := array_append(lanes, row(queue_name, kind, null, null, fairness_path)::drydock.lane);
            end loop;
        end loop;
        if has_canary then
            lanes := drydock._with_canary_ranges(worker, lanes);
        end if;
    end if;
end $$;
comment on function drydock._pass_fence is
    'Takes a claim''s shared locks, then reads what the worker may claim. lanes is null if that is nothing.';
