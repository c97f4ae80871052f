create or replace function drydock._is_in_range(job drydock.live_job, low double precision, high double precision)
returns boolean
language sql immutable as $$
    select low is null or case
        when job.failures + job.crashes > 0 then high > 1
        else width_bucket((hashint8(job.id) & 65535) / 65536::float8, array[low, high]) = 1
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

create or replace function drydock._open_queues(
    worker drydock.worker, out state text, out queues text[], out is_changing boolean, out has_canary boolean
)
language plpgsql as $$
declare
    paused text[];
    queue_name text;
    lowest text;
    highest text;
begin
    queues := '{}';
    -- Trying, not waiting: a claim that waited for one lock while holding another could deadlock with an operator.
    -- A try also fails while an operator is queued, so a busy fleet cannot starve the fence.
    if pg_try_advisory_xact_lock_shared(drydock._lock_key('function', worker.function_name))
        and pg_try_advisory_xact_lock_shared(drydock._lock_key('worker', worker.id::text))
    then
        foreach queue_name in array worker.queues loop
            if pg_try_advisory_xact_lock_shared(drydock._lock_key('queue', queue_name)) then
                queues := queues || queue_name;
                lowest := least(lowest, queue_name);
                highest := greatest(highest, queue_name);
            end if;
        end loop;
    end if;
    is_changing := queues <> worker.queues;

    -- A new statement has a new snapshot, which holds whatever committed before the locks were granted.
    -- A range is one index search, where a list is one for each queue.
    select w.state, array(select q.queue from drydock.queues q where q.paused and q.queue between lowest and highest),
        exists (select from drydock.function_versions v
                where v.function_name = w.function_name and v.share is not null and not v.retired)
    into state, paused, has_canary from drydock.workers w where w.id = worker.id;
    if state is distinct from 'active' then
        state := coalesce(state, 'unknown');
        queues := '{}';
    elsif paused <> '{}' then
        queues := array(select unnest(queues) except select unnest(paused));
    end if;
end $$;
comment on function drydock._open_queues is
    'The fence: takes a claim''s shared locks, then reads the worker''s state and the queues that it may claim from.';

create or replace function drydock._pass_fence(
    worker drydock.worker, out state text, out lanes drydock.lane[], out queues text[], out is_changing boolean
)
language plpgsql as $$
begin
    select o.state, nullif(drydock._lanes(worker, o.queues, worker.kinds, o.has_canary), '{}'), o.queues, o.is_changing
    into state, lanes, queues, is_changing from drydock._open_queues(worker) o;
end $$;
comment on function drydock._pass_fence is 'As _open_queues, with every lane of those queues. lanes is null if there is none.';
