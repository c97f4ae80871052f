create or replace function drydock._backoff(job drydock.live_job, settings drydock.settings) returns interval
language sql volatile as $$
    select make_interval(secs => (1 + random() / 10) * least(
        -- `failures` alone would not do, since it goes on counting when a retry or a reschedule resets the attempts.
        date_part('epoch', coalesce(job.backoff, settings.default_backoff))
            * 2 ^ least(job.failures, job.attempt - job.crashes - coalesce(job.postponements, 0) - 1, 40),
        date_part('epoch', greatest(job.backoff, settings.max_backoff))))
$$;
comment on function drydock._backoff is 'The wait after a failure: it doubles with each, up to max_backoff, plus up to a tenth at random.';

create or replace function drydock._end_each_claim(
    inout ids bigint[], ending text, details text[], dues timestamptz[], retries boolean[]
)
language plpgsql as $$
declare
    settings drydock.settings := (select s from drydock.settings s);
    ended_at timestamptz := clock_timestamp();
    sorted bigint[];
    cancelled bigint[];
    dead bigint[];
    long_lived record;
    freed record;
begin
    if ids = '{}' then
        return;
    end if;
    ids := drydock._renumber_taken(ids);
    -- Sorted for width_bucket, as in complete_many.
    select array_agg(e.id), array_agg(drydock._whole_characters(left(e.detail, settings.max_error_chars))), array_agg(e.due),
        array_agg(e.retry)
    into sorted, details, dues, retries
    from (select * from unnest(ids, details, dues, retries) e (id, detail, due, retry) where e.id is not null order by e.id) e;

    for long_lived in
        with recorded as (
            insert into drydock.past_claim as p
            select j.id, j.claim_number, j.attempt, j.claimed_at, clock_timestamp(), j.worker_id, j.claimed_by,
                j.claimed_function, j.claimed_version, j.queue, j.kind, ending, details[width_bucket(j.id, sorted)]
            from drydock.live_job j where j.id = any(sorted) returning p.job_id, p.claim_number)
        select * from recorded r where r.claim_number > settings.max_history
    loop
        delete from drydock.past_claim p
        where p.job_id = long_lived.job_id and p.claim_number <= long_lived.claim_number - settings.max_history;
    end loop;

    select array_agg(j.id) filter (where j.cancel_requested_at is not null) as cancelled,
        array_agg(j.id) filter (where j.cancel_requested_at is null and (retries[width_bucket(j.id, sorted)] is false
            or ending = 'failed' and j.attempt - j.crashes >= j.max_attempts
            or ending = 'crashed' and j.crashes + 1 >= settings.max_crashes)) as dead,
        array_agg(j.group_key) filter (where ending = 'rescheduled') as groups, array_agg(j.queue) as queues,
        array_agg('c:' || j.concurrency_key) || array_agg('f:' || j.fairness_key) as gates
    into freed from drydock.live_job j where j.id = any(sorted);
    cancelled := freed.cancelled;
    dead := freed.dead;

    update drydock.live_job j
    set (run_at, state) = (
            select next.at, drydock._resting_state(next.at, j.shard_id) from (select case
                when j.id = any(cancelled) or j.id = any(dead) then j.run_at
                when ending = 'suspended' and j.wake_requested then statement_timestamp()
                when ending = 'failed' then coalesce(dues[width_bucket(j.id, sorted)], ended_at + drydock._backoff(j, settings))
                else coalesce(dues[width_bucket(j.id, sorted)], j.run_at)
            end) next (at)),
        token = null, lease_expires_at = null, fairness_key = null, revision = j.revision + 1, updated_at = ended_at,
        wake_requested = case when ending <> 'suspended' then j.wake_requested end,
        attempt = case
            when ending = 'rescheduled' then 0
            when ending in ('released', 'interrupted', 'deferred', 'suspended') then j.attempt - 1
            else j.attempt
        end,
        failures = j.failures + (ending in ('failed', 'capped'))::integer,
        crashes = case when ending = 'rescheduled' then 0 else j.crashes + (ending = 'crashed')::integer end,
        postponements = case ending when 'rescheduled' then null when 'retry_later' then coalesce(j.postponements, 0) + 1
            else j.postponements end,
        interruptions = case when ending = 'rescheduled' then 0 else j.interruptions + (ending = 'interrupted')::integer end,
        last_error = case when ending in ('failed', 'crashed', 'capped') then details[width_bucket(j.id, sorted)]
            else j.last_error end,
        reason = case when j.cancel_requested_at is null and ending in ('deferred', 'suspended', 'retry_later')
            then details[width_bucket(j.id, sorted)] else j.reason end,
        delayed_as = case when ending in ('failed', 'retry_later') then 'backoff' when ending = 'suspended' then ending end,
        group_position = case when ending = 'rescheduled' then drydock._back_of_group(j.group_key) else j.group_position end
    where j.id = any(sorted);

    perform drydock._nudge(freed.groups, freed.gates, null, null), drydock._wake_queues(freed.queues),
        drydock._finish(cancelled, 'cancelled'), drydock._finish(dead, 'dead');
end $$;
comment on function drydock._end_each_claim is
    'Ends the claims on locked, running jobs in any way but completion: records them, counts them, and places the jobs. '
    'The arrays run side by side, and a null id is passed over. Returns the ids as they are afterwards.';

create or replace function drydock._end_claims(
    ids bigint[], ending text, detail text default null, due timestamptz default null, is_final boolean default false
) returns integer
language plpgsql as $$
declare
    size integer[] := array[coalesce(cardinality(ids), 0)];
begin
    perform drydock._end_each_claim(ids, ending, array_fill(detail, size), array_fill(due, size), array_fill(not is_final, size));
    return size[1];
end $$;
comment on function drydock._end_claims is 'As _end_each_claim, for claims that all end alike. Returns how many.';

create or replace function drydock._lock_held(ids bigint[], tokens bigint[]) returns bigint[]
language plpgsql as $$
begin
    perform drydock._check_pairs(ids, cardinality(tokens), 'tokens'), drydock._check_bound(
        'The number of jobs', cardinality(ids), (select s.max_claim_batch from drydock.settings s), 'max_claim_batch');
    return array(
        with locked as materialized (
            select c.place, (select j.id from drydock.live_job j where j.id = c.id and j.token = c.token for update) as id
            from unnest(ids, tokens) with ordinality c (id, token, place))
        select case when row_number() over (partition by l.id order by l.place) = 1 then l.id end from locked l order by l.place);
end $$;
comment on function drydock._lock_held is
    'Locks the jobs that these tokens still hold. Returns the ids, with null in place of each that is not held or is repeated.';

create or replace function drydock.end_claims(
    ending text, ids bigint[], tokens bigint[], details text[] default null, run_ats timestamptz[] default null,
    retries boolean[] default null
) returns table (outcome text, status text, retry_delay interval)
language plpgsql as $$
declare
    held bigint[];
begin
    if ending in ('failed', 'deferred', 'suspended', 'retry_later', 'rescheduled') is not true then
        perform drydock._refuse(format('A claim cannot end as %s.', quote_nullable(ending)),
            'Use failed, deferred, suspended, retry_later or rescheduled.');
    end if;
    select array_agg(coalesce(e.detail, case ending when 'failed' then 'No error was given.' end)), array_agg(case
        when ending = 'failed' and e.at is null then null
        when ending = 'suspended' and coalesce(e.at, 'infinity') = 'infinity' then 'infinity'
        else drydock._checked_time(e.at) end)
    into details, run_ats from unnest(ids, details, run_ats) e (id, detail, at);
    held := drydock._end_each_claim(
        drydock._lock_held(ids, tokens), ending, details, run_ats, case ending when 'failed' then retries end);
    return query
        select case when c.held is null then drydock._missed(c.id) else 'applied' end, j.status::text collate "default",
            case when not j.finished and j.run_at is not null then greatest(j.run_at - j.updated_at, '0') end
        from unnest(ids, held) with ordinality c (id, held, place) left join lateral (
            select * from drydock.jobs j where j.id = c.held limit 1
        ) j on true order by c.place;
end $$;
comment on function drydock.end_claims is
    'Many calls of fail, defer_until, suspend, retry_at or reschedule in one. The arrays run side by side. Answers for each '
    'job in order, and says how long it waits for its next claim: null if it has finished, or waits to be woken.';

create or replace function drydock._end_claim(
    job_id bigint, claim_token bigint, ending text, detail text, due timestamptz, is_final boolean default false,
    out outcome text, out status text
)
language plpgsql as $$
begin
    select e.outcome, e.status into outcome, status from drydock.end_claims(
        ending, array[coalesce(job_id, 0)], array[claim_token], array[detail], array[due], array[not is_final]) e;
end $$;
comment on function drydock._end_claim is 'Ends one claim, if the token still holds it.';

create or replace function drydock._due_after(delay interval) returns timestamptz
language plpgsql as $$
begin
    if delay is null or delay not between '0' and '1000 years' then
        perform drydock._refuse(format('A delay of %s is out of range.', quote_nullable(delay)), 'Use 0 to 1,000 years.');
    end if;
    return clock_timestamp() + delay;
end $$;
comment on function drydock._due_after is 'The time after a delay, which it checks.';

create or replace function drydock._checked_time(at timestamptz) returns timestamptz
language plpgsql as $$
begin
    if drydock._is_storable(at) is not true then
        perform drydock._refuse(format('The time %s is out of range.', quote_nullable(at)), 'Use the years 2 to 9998.');
    end if;
    return at;
end $$;
comment on function drydock._checked_time is 'Refuses a null or unrepresentable time.';

create or replace function drydock.fail(
    id bigint, token bigint, error text, retry boolean default true, delay interval default null,
    out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'failed', error,
        clock_timestamp() + case when delay is not null then least(greatest(delay, '0'), '1000 years') end, retry is false)
$$;
comment on function drydock.fail is
    'Records a failure. The job is retried after `delay` or its backoff, or dies if retry is false or its attempts are '
    'spent. A long error is cut and a wild delay clamped, so that this call is never refused.';

create or replace function drydock.defer(
    id bigint, token bigint, delay interval, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'deferred', reason, drydock._due_after(delay))
$$;
comment on function drydock.defer is 'Puts a job off for a while, and refunds the attempt.';

create or replace function drydock.defer_until(
    id bigint, token bigint, run_at timestamptz, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'deferred', reason, run_at)
$$;
comment on function drydock.defer_until is 'As defer, but until a time.';

create or replace function drydock.suspend(
    id bigint, token bigint, poll_at timestamptz default null, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'suspended', reason, poll_at)
$$;
comment on function drydock.suspend is 'Sets a job aside until poll_at or wake_job, and refunds the attempt.';

create or replace function drydock.retry_later(
    id bigint, token bigint, delay interval, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'retry_later', reason, drydock._due_after(delay))
$$;
comment on function drydock.retry_later is 'Runs a job again after a delay. The attempt stays counted, but is no failure.';

create or replace function drydock.retry_at(
    id bigint, token bigint, run_at timestamptz, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'retry_later', reason, run_at)
$$;
comment on function drydock.retry_at is 'As retry_later, but at a time.';

create or replace function drydock.reschedule(id bigint, token bigint, run_at timestamptz, out outcome text, out status text)
language sql as $$
    select * from drydock._end_claim(id, token, 'rescheduled', null, run_at)
$$;
comment on function drydock.reschedule is
    'After a success, runs the same job again at run_at, from attempt 0 and at the back of its group.';

create or replace function drydock.touch(id bigint, token bigint, lease interval default null) returns text
language plpgsql as $$
#variable_conflict use_variable
declare
    holder uuid;
begin
    perform drydock._yield_to_upgrade();
    select j.worker_id into holder from drydock.live_job j where j.id = id and j.token = token for update;
    if not found then
        return drydock._missed(id);
    end if;
    perform drydock._renew(array[id], array[token],
        drydock._due_after(coalesce(lease, (select w.lease from drydock.worker w where w.id = holder), '0')));
    return 'applied';
end $$;
comment on function drydock.touch is 'Extends one claim''s lease, by default by its worker''s. The absolute cap still holds.';

create or replace function drydock.release(
    ids bigint[], tokens bigint[], started boolean default false, delay interval default null
) returns text[]
language plpgsql as $$
declare
    due timestamptz := case when delay is not null then drydock._due_after(delay) end;
    held bigint[] := drydock._lock_held(ids, tokens);
begin
    perform drydock._end_claims(held, case when started then 'interrupted' else 'released' end,
        case when started and delay > '0' and delay <= '5 seconds' then 'Its handler ends with its process.' end, due);
    return array(
        select case when c.held is null then drydock._missed(c.id) else 'applied' end
        from unnest(ids, held) with ordinality c (id, held, place) order by c.place);
end $$;
comment on function drydock.release is
    'Gives claimed jobs back with the attempt refunded: in their old places, or due after `delay`. If started, counts an '
    'interruption, and a delay of up to 5 seconds says that the handler is about to end with its process.';

create or replace function drydock.release_unheld(
    worker uuid, held bigint[], claimed_before timestamptz default 'infinity', tokens bigint[] default null
) returns integer
language plpgsql as $$
begin
    perform drydock._require_fresh_snapshots();
    perform drydock._check_pairs(held, cardinality(tokens), 'tokens') where tokens is not null;
    -- The claim whose reply was lost may still be running.
    perform pg_advisory_xact_lock(drydock._lock_key('worker', worker::text));
    return drydock._end_claims(array(
        select j.id from drydock.live_job j
        where j.state = 'running' and j.worker_id = worker and j.claimed_at < claimed_before
            and (j.id = any(held) and (tokens is null
                or j.token in (select tokens[p] from unnest(array_positions(held, j.id)) p))) is not true
        for update skip locked
    ), 'released');
end $$;
comment on function drydock.release_unheld is
    'After a claim''s reply was lost: gives back, at no cost, the worker''s jobs that are not in `held`. Returns how many. '
    'With `tokens`, an id that is held under a lost claim does not count. With claimed_before, a call that was itself '
    'given up on and arrives late spares the claims made since.';
