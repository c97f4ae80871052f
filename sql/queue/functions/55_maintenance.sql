create or replace function drydock._crash(ids bigint[]) returns integer
language sql as $$
    select drydock._end_claims(ids, 'crashed',
        'LEASE_HEARTBEAT_LOST: the worker died, froze or lost the database while it held this job.')
$$;
comment on function drydock._crash is 'Takes locked jobs away from a worker that is gone.';

create or replace function drydock._maintenance_batch(max_jobs integer) returns integer
language plpgsql as $$
declare
    bound integer := (select s.max_maintenance_batch from drydock.settings s);
begin
    perform drydock._check_bound('The batch size', coalesce(max_jobs, bound), bound, 'max_maintenance_batch');
    return coalesce(max_jobs, bound);
end $$;
comment on function drydock._maintenance_batch is 'A checked batch size. Null is the largest allowed.';

create or replace function drydock.rescue(max_jobs integer default null) returns integer
language plpgsql as $$
declare
    batch integer := drydock._maintenance_batch(max_jobs);
    at timestamptz := clock_timestamp();
    cap interval := (select s.claim_cap from drydock.settings s);
    crashed bigint[];
    capped bigint[];
begin
    -- Whichever ran out first decides, so a job whose worker died early survives a long outage of the whole fleet.
    select array_agg(lost.id) filter (where not lost.is_capped), array_agg(lost.id) filter (where lost.is_capped)
    into crashed, capped from (
        select j.id, j.claimed_at + cap < j.lease_expires_at as is_capped from drydock.live_job j
        where j.state = 'running' and least(j.lease_expires_at, j.claimed_at + cap) < at limit batch for update skip locked
    ) lost;
    return drydock._crash(coalesce(crashed, '{}')) + drydock._end_claims(coalesce(capped, '{}'), 'capped',
        'LEASE_ABSOLUTE_CAP: the claim outlived claim_cap in drydock.settings.', is_final => true);
end $$;
comment on function drydock.rescue is
    'Requeues jobs whose heartbeat was lost, and fails for good those that were kept past the absolute cap. Returns how many.';

create or replace function drydock._delete_jobs(ids bigint[]) returns integer
language plpgsql as $$
declare
    deleted integer;
    groups text[];
    queues text[];
begin
    with live as (
        delete from drydock.live_job j where j.id = any(ids) returning j.group_key, j.queue
    ), finished as (
        delete from drydock.finished_job f where f.id = any(ids) returning 1
    ), history as (
        delete from drydock.past_claim p where p.job_id = any(ids)
    ), results as (
        delete from drydock.child_result c where c.parent_id = any(ids)
    )
    select count(*) + (select count(*) from finished), array_agg(l.group_key), array_agg(l.queue)
    into deleted, groups, queues from live l;
    perform drydock._nudge(groups, null, null, queues);
    return deleted;
end $$;
comment on function drydock._delete_jobs is 'Deletes locked jobs that are not running, with their history.';

create or replace function drydock._aged_jobs(final_status text, older_than interval, batch integer) returns bigint[]
language plpgsql as $$
declare
    cutoff timestamptz := clock_timestamp() - older_than;
begin
    return array(
        select f.id from drydock.finished_job f
        where f.status = final_status and f.finished_at < cutoff and f.expires_at is null
        order by f.finished_at limit batch for update skip locked);
end $$;
comment on function drydock._aged_jobs is 'Locks the oldest finished jobs of a status that have no retention of their own.';

create or replace function drydock.prune(status text, older_than interval, max_jobs integer default null) returns integer
language plpgsql as $$
begin
    if (status in ('completed', 'cancelled', 'dead') and older_than between '0' and '1000 years') is not true then
        perform drydock._refuse(format('Jobs cannot be pruned by status %L and age %L.', status, older_than),
            'Name completed, cancelled or dead, and an age of zero or more.');
    end if;
    return drydock._delete_jobs(drydock._aged_jobs(status, older_than, drydock._maintenance_batch(max_jobs)));
end $$;
comment on function drydock.prune is
    'Deletes a batch of jobs that finished in a status longer ago than older_than, sparing those with a retention of '
    'their own. Returns how many.';

create or replace function drydock.prune_expired(max_jobs integer default null) returns integer
language plpgsql as $$
declare
    settings drydock.settings := (select s from drydock.settings s);
    batch integer := drydock._maintenance_batch(max_jobs);
    at timestamptz := clock_timestamp();
    ids bigint[];
begin
    ids := array(
        select f.id from drydock.finished_job f where f.expires_at <= at order by f.expires_at limit batch for update skip locked);
    ids := ids || drydock._aged_jobs('dead', settings.dead_retention, batch - cardinality(ids));
    ids := ids || drydock._aged_jobs('cancelled', settings.cancelled_retention, batch - cardinality(ids));
    ids := ids || drydock._aged_jobs('completed', settings.completed_retention, batch - cardinality(ids));
    return case when ids = '{}' then 0 else drydock._delete_jobs(ids) end;
end $$;
comment on function drydock.prune_expired is 'Deletes a batch of finished jobs whose retention has run out. Returns how many.';

create or replace function drydock._tidy(batch integer) returns void
language plpgsql as $$
declare
    at timestamptz := clock_timestamp();
    cutoff timestamptz := at - (select s.worker_retention from drydock.settings s);
begin
    delete from drydock.worker w where w.id = any(array(
        select o.id from drydock.worker o where coalesce(o.stopped_at, o.heartbeat_at + o.lease) < cutoff
        limit batch for update skip locked));
    delete from drydock.shard s where s.id = any(array(
        select o.id from drydock.shard o
        where o.closed_at < cutoff and (select j.id from drydock.live_job j where j.shard_id = o.id limit 1) is null
        limit batch for update skip locked));
    if pg_try_advisory_xact_lock(drydock._lock_key('admission', '')) then
        delete from drydock.rate_bucket b where b.gate = any(array(
            select o.gate from drydock.rate_bucket o, drydock._gate_rooms(array[o.gate], null, at) r
            where o.counted_at < at - interval '1 minute' and r.room >= coalesce(r.burst, 0) limit batch));
    end if;
end $$;
comment on function drydock._tidy is 'Forgets long-gone workers, long-closed empty shards and full buckets.';

create or replace function drydock.maintain(out rescued integer, out pruned integer, out more boolean)
language plpgsql as $$
declare
    batch integer := drydock._maintenance_batch(null);
    began timestamptz := clock_timestamp();
    sweep text;
    is_full boolean;
begin
    perform drydock._require_fresh_snapshots();
    rescued := 0;
    pruned := 0;
    more := false;
    for sweep in select m.task from drydock.maintenance m where m.due_at <= began order by m.task for update skip locked loop
        began := clock_timestamp();
        is_full := false;
        if sweep = 'rescue' then
            rescued := drydock.rescue(batch);
            is_full := rescued = batch;
        elsif sweep = 'prune' then
            pruned := drydock.prune_expired(batch);
            is_full := pruned = batch;
        else
            perform drydock._tidy(batch);
        end if;
        more := more or is_full;
        -- A sweep that is slow, as it is behind an old snapshot, gets a twentieth of the time.
        update drydock.maintenance m
        set due_at = clock_timestamp() + case
            when is_full then interval '0'
            when sweep = 'tidy' then '1 minute'
            when sweep = 'rescue' and rescued > 0 then '0'
            else least(greatest((clock_timestamp() - began) * 20, '250 milliseconds'), '10 seconds')
        end
        where m.task = sweep;
    end loop;
    perform drydock.settle();
end $$;
comment on function drydock.maintain is
    'Runs a bounded batch of each sweep that is due. Every worker calls it about once a second, and again at once if `more`.';
