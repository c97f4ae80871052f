-- drydock._claim, at the end of this file, does these things in order. 43_lanes.sql says what a lane is.
--
-- 1. Pass the fence (44_fence.sql): take shared locks, and only then read the worker's state and the paused queues. An
--    operator's change takes the same locks exclusively, so once it has committed no claim acts on the state before it.
-- 2. Catch up (45_catching_up.sql): act on nudges, which are notes that a group, parent or limit may have become free;
--    make due jobs ready; and move the cursor to the first ready job. Also find the due jobs of the worker's shards. A
--    worker with no cursor skips all this while nothing is due, noted or throttled (_calm_until). While the search for
--    the first job is slow, most claims only act on the newest nudges, and fetch the jobs that those free by id.
-- 3. Lock the first ready jobs from the cursor on (_lock_ready_jobs), skipping those that other claims hold. The cursor
--    spares a walk over the dead index entries of jobs that are gone.
-- 4. If no limit, group, child or crash bears on them, mark them running (_start_at). Such claims run side by side.
-- 5. Otherwise admit them (40_admission.sql), one claim at a time: start those that are allowed, and take the others
--    out of the ready state, so that they do not block the jobs behind them. Steps 3 and 5 run at most three times.
-- 6. Answer with the jobs, one token for them all, the next cursor, and how long to wait before asking again
--    (46_claim_answers.sql).
--
-- A claim that waited for an upgrade goes on in its old body, so the functions that it calls keep their names and results.

create or replace function drydock._lock_ready_jobs(
    lanes drydock.lane[], start drydock.claim_cursor, wanted integer,
    out ids bigint[], out places tid[], out bytes bigint, out needs_admission boolean, out reached drydock.claim_cursor,
    out stopped_early boolean
)
language plpgsql as $$
declare
    quotas integer[] := array[wanted];
    least_priority integer;
    least_run_at timestamptz;
    least_id bigint;
begin
    if cardinality(lanes) > 1 then
        -- Sharing the batch out first, without locks, spares locking a whole batch in every lane.
        -- If others hold one lane's share, the batch falls short although the other lanes may have more.
        select array_agg(lanes[share.place]), array_agg(share.jobs), sum(share.jobs) = wanted
        into lanes, quotas, stopped_early from (
            select best.place, count(*) as jobs from (
                select l.ordinality as place from unnest(lanes) with ordinality l, lateral (
                    select j.priority, j.run_at, j.id from drydock.live_job j
                    where j.state = 'ready' and j.queue = l.queue and j.kind = l.kind
                        and (j.priority, j.run_at, j.id) >= (start.priority, start.run_at, start.id)
                        and drydock._is_in_range(j, l.low, l.high)
                    order by j.priority, j.run_at, j.id limit wanted
                ) c order by c.priority, c.run_at, c.id limit wanted
            ) best group by best.place
        ) share;
    end if;
    select coalesce(array_agg(c.id), '{}'), array_agg(c.ctid), sum(c.payload_bytes),
        bool_or(c.needs_admission or l.fairness_path is not null), min(c.priority), min(c.run_at), min(c.id)
    into ids, places, bytes, needs_admission, least_priority, least_run_at, least_id
    from unnest(lanes) with ordinality l, lateral (
        select j.ctid, j.id, j.priority, j.run_at, j.payload_bytes,
            j.crashes >= 2 or j.group_position > 0 or num_nonnulls(j.children, j.concurrency_key, j.rate_key, j.waits_for) > 0
                as needs_admission
        from drydock.live_job j
        where j.state = 'ready' and j.queue = l.queue and j.kind = l.kind
            and (j.priority, j.run_at, j.id) >= (start.priority, start.run_at, start.id)
            and drydock._is_in_range(j, l.low, l.high)
        order by j.priority, j.run_at, j.id limit quotas[l.ordinality] for update skip locked
    ) c;
    -- The cursor stops short of the whole batch, since admission may leave any of it unclaimed.
    reached := start;
    if places is not null then
        reached := row(least_priority, least_run_at, least_id, start.rescan_at);
    end if;
end $$;
comment on function drydock._lock_ready_jobs is 'Locks the first ready jobs at or after a cursor, skipping those that others hold.';

create or replace function drydock._lock_jobs_behind(
    start drydock.claim_cursor, lanes drydock.lane[], ids bigint[], wanted integer
) returns bigint[]
language plpgsql as $$
begin
    -- The state is hidden from the planner, to keep it on the primary key.
    return nullif(array(
        select j.id from drydock.live_job j
        where j.id = any(ids) and j.state || '' = 'ready' and (j.priority, j.run_at, j.id) < (start.priority, start.run_at, start.id)
            and exists (
                select from unnest(lanes) l where l.queue = j.queue and l.kind = j.kind and drydock._is_in_range(j, l.low, l.high))
        order by j.priority, j.run_at, j.id limit wanted for update skip locked), '{}');
end $$;
comment on function drydock._lock_jobs_behind is 'Locks the first of these jobs that are ready in the lanes, but behind the cursor.';

create or replace function drydock._lock_shard_jobs(
    worker drydock.worker, queues text[], has_canary boolean, wanted integer,
    inout lanes drydock.lane[], out ids bigint[], out next_due timestamptz
)
language plpgsql as $$
declare
    shard_lanes drydock.lane[];
begin
    next_due := drydock._next_due(queues, 'held');
    if next_due <= clock_timestamp() then
        queues := drydock._queues_to_search(queues, 'held');
        shard_lanes := drydock._lanes(worker, queues, worker.kinds, has_canary);
        select s.ids, s.next_due into ids, next_due from drydock._pick_from_shards(worker, shard_lanes, queues, wanted) s;
        -- Admission reads a queue's fairness path from its lanes, of which a wide worker may have found none.
        lanes := lanes || array(
            select distinct on (s.queue) s from unnest(shard_lanes) s where s.queue not in (select l.queue from unnest(lanes) l));
    end if;
end $$;
comment on function drydock._lock_shard_jobs is 'Locks the due jobs of the shards that a worker owns or can take.';

create or replace function drydock._start_at(
    worker drydock.worker, places tid[], new_token bigint, paths jsonb, out started_places tid[]
)
language plpgsql as $$
declare
    at timestamptz := clock_timestamp();
begin
    -- A locked row stays where it is, so its ctid spares an index search.
    with started as (
        update drydock.live_job j
        set state = 'running', token = new_token, attempt = j.attempt + 1, claim_number = j.claim_number + 1,
            revision = j.revision + 1, claimed_at = at, lease_expires_at = at + worker.lease, worker_id = worker.id,
            claimed_by = worker.name, claimed_function = worker.function_name, claimed_version = worker.version,
            gate = null, delayed_as = null, reason = null, group_position = j.group_position * 0,
            fairness_key = drydock._fairness_key(j.queue, j.payload, paths ->> j.queue)
        where j.ctid = any(places)
        returning j.ctid as place
    )
    select array(select s.place from started s) into started_places;
end $$;
comment on function drydock._start_at is 'Marks locked rows as running under a worker''s claim, and returns their new ctids.';

create or replace function drydock._start(worker drydock.worker, ids bigint[], new_token bigint, lanes drydock.lane[])
returns tid[]
language plpgsql as $$
begin
    return drydock._start_at(
        worker, array(select j.ctid from drydock.live_job j where j.id = any(ids)), new_token, drydock._fairness_paths(lanes));
end $$;
comment on function drydock._start is 'As _start_at, for locked jobs that are known by id.';

create or replace function drydock._claim_jobs(
    worker drydock.worker, lanes drydock.lane[], wanted integer, byte_budget bigint, locked bigint[],
    inout position_ drydock.claim_cursor, out token bigint, out ids bigint[], out more boolean, inout next_check timestamptz,
    out places tid[], out wasted interval
)
language plpgsql as $$
declare
    began timestamptz := clock_timestamp();
    picked record := drydock._lock_ready_jobs(lanes, position_, wanted);
    admission record;
begin
    -- A search that came to the end of the lanes, and took longer than its jobs account for, has crossed dead entries.
    if clock_timestamp() > began + '5 milliseconds' then
        wasted := case when cardinality(picked.ids) < wanted and picked.stopped_early is not true
            then clock_timestamp() - began - cardinality(picked.ids) * interval '20 microseconds' end;
    end if;
    if (picked.needs_admission or picked.bytes > byte_budget or locked is not null or next_check <= clock_timestamp()) is not true
    then
        ids := picked.ids;
        position_ := picked.reached;
        more := cardinality(ids) = wanted;
        if ids <> '{}' then
            token := drydock._new_token();
            places := drydock._start_at(worker, picked.places, token, null);
        end if;
        return;
    end if;

    token := drydock._new_token();
    ids := '{}';
    -- Later rounds look further ahead, to get past a run of blocked jobs. Their number bounds how long a fence waits.
    for round in 1 .. 3 loop
        admission := drydock._admit(worker, lanes, picked.ids || locked, wanted - cardinality(ids), byte_budget, token);
        ids := ids || admission.admitted;
        places := admission.places;
        if round > 1 then
            places := array(select j.ctid from drydock.live_job j where j.id = any(ids));
        end if;
        -- Setting a parent aside frees its group for the next claim, whatever the later rounds find.
        more := round > 1 or admission.parked > 0 or admission.admitted <> '{}';
        position_ := picked.reached;
        exit when cardinality(ids) = wanted or admission.parked = 0 or round = 3;
        byte_budget := byte_budget - (
            select coalesce(sum(j.payload_bytes), 0) from drydock.live_job j where j.id = any(admission.admitted));
        locked := null;
        picked := drydock._lock_ready_jobs(lanes, position_, greatest(wanted, least(admission.parked * 10, 1000)));
    end loop;
    next_check := drydock._next_gate_check(lanes);
end $$;
comment on function drydock._claim_jobs is
    'Locks ready jobs, and starts the first of those and of the ones already `locked`. A plain batch takes no admission lock.';

create or replace function drydock._claim(
    worker uuid, max_jobs integer, cursor text,
    out state text, out token bigint, out ids bigint[], out places tid[], out next_cursor text, out wait double precision
)
language plpgsql as $$
declare
    settings record;
    claimant drydock.worker;
    began timestamptz := clock_timestamp();
    position_ drydock.claim_cursor;
    allowed record;
    lanes drydock.lane[];
    settled record;
    scan record;
    from_shards record;
    claimed record;
    locked bigint[];
    next_due timestamptz;
    next_check timestamptz;
    was_slow boolean;
    due_in double precision;
    nudges_remain boolean;
begin
    select s.max_claim_bytes, drydock._require_fresh_snapshots(),
        drydock._check_bound('The number of jobs to claim', max_jobs, s.max_claim_batch, 'max_claim_batch')
    into strict settings from drydock.settings s;
    select * into claimant from drydock.worker w where w.id = worker;
    allowed := drydock._open_queues(claimant);
    state := allowed.state;
    if allowed.is_changing then
        -- The change's notification ends this wait. A fleet that asked much sooner would slow the operator who makes it.
        wait := case when state in ('active', 'fenced') then 0.05 end;
    end if;
    if allowed.queues = '{}' or max_jobs = 0 then
        next_cursor := _claim.cursor;
        return;
    end if;

    -- Up to about here, looking into every lane is quicker than finding the occupied ones.
    if drydock._looks_needed(allowed.queues, claimant.kinds) <= 300 then
        lanes := drydock._lanes(claimant, allowed.queues, claimant.kinds, allowed.has_canary);
        -- A worker that keeps up has no cursor. One query then shows whether the searches below can be skipped.
        if _claim.cursor is null then
            next_due := drydock._calm_until(allowed.queues);
        end if;
    end if;
    if next_due > clock_timestamp() then
        next_due := nullif(next_due, 'infinity');
        position_ := row(-2147483648, '-infinity'::timestamptz, 0::bigint, null::timestamptz);
    else
        position_ := json_populate_record(position_, _claim.cursor::json);
        if position_.rescan_at > clock_timestamp() then
            settled := drydock._settle_latest();
            nudges_remain := settled.more;
            next_due := position_.rescan_at;
            -- The search for occupied lanes has no cursor, so it walks over dead entries as a rescan does.
            lanes := coalesce(lanes, case when drydock._looks_needed(allowed.queues, claimant.kinds) <= 5000
                then drydock._lanes(claimant, allowed.queues, claimant.kinds, allowed.has_canary)
                else drydock._occupied_lanes(claimant, allowed.queues, allowed.has_canary) end);
            if settled.freed <> '{}' then
                locked := drydock._lock_jobs_behind(position_, lanes, settled.freed, max_jobs);
            end if;
        else
            was_slow := position_.rescan_at is not null;
            scan := drydock._rescan(lanes, allowed.queues, position_, claimant, allowed.has_canary);
            lanes := scan.lanes;
            position_ := scan.position_;
            next_due := scan.next_due;
            nudges_remain := scan.more;
        end if;
        from_shards := drydock._lock_shard_jobs(claimant, allowed.queues, allowed.has_canary, max_jobs, lanes);
        lanes := from_shards.lanes;
        locked := locked || from_shards.ids;
        next_due := least(next_due, from_shards.next_due);
        next_check := drydock._next_gate_check(lanes);
    end if;
    claimed := drydock._claim_jobs(claimant, lanes, max_jobs, settings.max_claim_bytes, locked, position_, next_check);
    if claimed.more or position_.rescan_at is not null or clock_timestamp() > began + '5 milliseconds' then
        position_ := claimed.position_;
        if claimed.wasted > '5 milliseconds' then
            -- Only a claim that has rescanned puts the next rescan off, or it might never come.
            if was_slow is not null then
                position_.rescan_at := greatest(position_.rescan_at, drydock._next_rescan(claimed.wasted, was_slow));
                next_due := least(next_due, case when was_slow then position_.rescan_at end);
            end if;
            if not claimed.more then
                position_.run_at := greatest(position_.run_at, drydock._lately(began));
            end if;
        end if;
        next_cursor := to_json(position_);
    end if;
    if claimed.ids <> '{}' then
        token := claimed.token;
        ids := claimed.ids;
        places := claimed.places;
    end if;

    if claimed.more then
        wait := 0;
    elsif nudges_remain or coalesce(next_due, claimed.next_check) is not null then
        due_in := date_part('epoch', least(next_due, claimed.next_check) - clock_timestamp());
        -- What is overdue yet was not claimed is held by someone else, so asking again at once would only spin.
        wait := least(wait, case when nudges_remain then 0.005 end, case when due_in <= 0 then 0.02 else due_in end);
    end if;
end $$;
comment on function drydock._claim is 'The whole of a claim but its answer. `places` are the ctids of the started rows.';
