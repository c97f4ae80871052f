create or replace function drydock._missed(job_id bigint) returns text
language plpgsql as $$
begin
    return case when exists (select from drydock.jobs j where j.id = job_id) then 'superseded' else 'not_found' end;
end $$;
comment on function drydock._missed is 'Why a write under a claim''s token changed nothing.';

create or replace function drydock._after_finishing(ids bigint[]) returns void
language plpgsql as $$
declare
    freed record;
begin
    select array_agg(f.group_key) as groups, array_agg(distinct f.parent_id) as parents, array_agg(distinct f.queue) as queues,
        array_agg(distinct 'c:' || f.concurrency_key) || array_agg(distinct 'f:' || f.fairness_key)
            || array_agg(distinct f.gate) as gates
    into freed from drydock.finished_job f where f.id = any(ids);
    if freed.parents[1] is not null then
        insert into drydock.child_result as c (parent_id, child_id, kind, status, result, error)
        select f.parent_id, f.id, f.kind, f.status, f.result, case when f.status <> 'completed' then f.last_error end
        from drydock.finished_job f
        where f.id = any(ids) and (select p.status from drydock.jobs p where p.id = f.parent_id) <> 'completed'
        on conflict (parent_id, child_id) do update set status = excluded.status, result = excluded.result, error = excluded.error;
    end if;
    perform drydock._nudge(freed.groups, freed.gates, freed.parents, freed.queues);
end $$;
comment on function drydock._after_finishing is 'Hands finished jobs'' results to their parents, and frees what they held.';

create or replace function drydock._finish(ids bigint[], final_status text) returns void
language plpgsql as $$
begin
    with gone as (delete from drydock.live_job j where j.id = any(ids) returning j.*)
    insert into drydock.finished_job
    select clock_timestamp(), clock_timestamp() + g.retention, final_status, null, g.* from gone g;
    perform drydock._after_finishing(ids);
end $$;
comment on function drydock._finish is 'Moves locked jobs to finished_job as cancelled or dead.';

create or replace function drydock.complete_many(ids bigint[], tokens bigint[], results json[] default null) returns text[]
language plpgsql as $$
declare
    settings drydock.settings := (select s from drydock.settings s);
    at timestamptz := clock_timestamp();
    sorted_ids bigint[];
    sorted_tokens bigint[];
    places integer[];
    done bigint[];
    entangled bigint[];
begin
    perform drydock._check_pairs(ids, cardinality(tokens), 'tokens'),
        drydock._check_bound('The number of jobs', cardinality(ids), settings.max_claim_batch, 'max_claim_batch');
    if results is not null then
        perform drydock._check_pairs(ids, cardinality(results), 'results');
        perform drydock._check_json('A result', r, settings.max_result_bytes, 'max_result_bytes') from unnest(results) r
        where octet_length(r::text) > settings.max_result_bytes or r::text like '%\\u%';
    end if;
    -- width_bucket is a binary search. A join would do, but one planned while the table was small is quadratic later.
    select array_agg(c.id), array_agg(c.token), array_agg(c.place) into sorted_ids, sorted_tokens, places from (
        select * from unnest(ids, tokens) with ordinality c (id, token, place) where c.token is not null
        order by c.id, c.token, c.place desc
    ) c;
    with gone as (
        delete from drydock.live_job j
        where j.id = any(sorted_ids) and j.token = sorted_tokens[width_bucket(j.id, sorted_ids)] returning j.*
    ), kept as (
        insert into drydock.finished_job as f
        select at, at + g.retention, 'completed',
            case when results is not null then results[places[width_bucket(g.id, sorted_ids)]] end, g.*
        from gone g
        returning f.id, f.parent_id is not null or coalesce(f.group_key, f.concurrency_key, f.fairness_key) is not null as holds
    )
    select array_agg(k.id), array_agg(k.id) filter (where k.holds) into done, entangled from kept k;
    if entangled is not null then
        perform drydock._after_finishing(entangled);
    end if;

    if cardinality(done) = cardinality(ids) then
        return array_fill('applied'::text, array[cardinality(ids)]);
    end if;
    return array(
        select case when c.id = any(done) and c.place = places[width_bucket(c.id, sorted_ids)] then 'applied'
            else drydock._missed(c.id) end
        from unnest(ids) with ordinality c (id, place) order by c.place);
end $$;
comment on function drydock.complete_many is
    'Completes claimed jobs, and answers for each in order: applied, superseded or not_found.';

create or replace function drydock.complete(id bigint, token bigint, result json default null) returns text
language plpgsql as $$
begin
    return (drydock.complete_many(array[id], array[token], array[result]))[1];
end $$;
comment on function drydock.complete is
    'Completes one job. In the handler''s own transaction, roll back unless the answer is applied: its writes are then '
    'made exactly once.';

create or replace function drydock._backoff(job drydock.live_job, settings drydock.settings) returns interval
language sql volatile as $$
    select make_interval(secs => (1 + random() / 10) * least(
        date_part('epoch', coalesce(job.backoff, settings.default_backoff)) * 2 ^ least(job.attempt - job.crashes - 1, 40),
        date_part('epoch', greatest(job.backoff, settings.max_backoff))))
$$;
comment on function drydock._backoff is 'The wait after a failure: it doubles up to max_backoff, plus up to a tenth at random.';

create or replace function drydock._end_claim(
    job_id bigint, claim_token bigint, ending text, detail text, due timestamptz, is_final boolean default false,
    out outcome text, out status text
)
language plpgsql as $$
declare
    settings drydock.settings := (select s from drydock.settings s);
    job drydock.live_job;
    at timestamptz;
begin
    select * into job from drydock.live_job j where j.id = job_id and j.token = claim_token for update;
    if not found then
        outcome := drydock._missed(job_id);
        return;
    end if;
    at := clock_timestamp();
    detail := left(detail, settings.max_error_chars);
    insert into drydock.past_claim values (job.id, job.claim_number, job.attempt, job.claimed_at, at, job.worker_id,
        job.claimed_by, job.claimed_function, job.claimed_version, job.queue, job.kind, ending, detail);
    if job.claim_number > settings.max_history then
        delete from drydock.past_claim p where p.job_id = job.id and p.claim_number <= job.claim_number - settings.max_history;
    end if;

    status := case
        when job.cancel_requested_at is not null then 'cancelled'
        when is_final
            or ending = 'failed' and job.attempt - job.crashes >= job.max_attempts
            or ending = 'crashed' and job.crashes + 1 >= settings.max_crashes then 'dead'
    end;
    due := case
        when status is not null then job.run_at
        when ending = 'suspended' and job.wake_requested then at
        when ending = 'failed' then coalesce(due, at + drydock._backoff(job, settings))
        else coalesce(due, job.run_at)
    end;
    update drydock.live_job j
    set state = drydock._resting_state(due, j.shard_id), run_at = due, token = null, lease_expires_at = null,
        fairness_key = null, revision = j.revision + 1,
        wake_requested = case when ending <> 'suspended' then j.wake_requested end,
        attempt = case
            when ending = 'rescheduled' then 0
            when ending in ('released', 'interrupted', 'deferred', 'suspended') then j.attempt - 1
            else j.attempt
        end,
        failures = j.failures + (ending in ('failed', 'capped'))::integer,
        crashes = case when ending = 'rescheduled' then 0 else j.crashes + (ending = 'crashed')::integer end,
        interruptions = j.interruptions + (ending = 'interrupted')::integer,
        last_error = case when ending in ('failed', 'crashed', 'capped') then detail else j.last_error end,
        reason = case when status is null and ending in ('deferred', 'suspended', 'retry_later') then detail else j.reason end,
        delayed_as = case when ending in ('failed', 'retry_later') then 'backoff' when ending = 'suspended' then ending end,
        group_position = case when ending = 'rescheduled' and j.group_key is not null then nextval('drydock.job_id_seq')
            else j.group_position end
    where j.id = job.id;

    perform drydock._nudge(array[case when ending = 'rescheduled' then job.group_key end],
        array['c:' || job.concurrency_key, 'f:' || job.fairness_key], null, array[job.queue]);
    if status is null then
        perform drydock._wake_queues(array[job.queue]);
        select j.status into status from drydock.jobs j where j.id = job.id and not j.finished;
    else
        perform drydock._finish(array[job.id], status);
    end if;
    outcome := 'applied';
end $$;
comment on function drydock._end_claim is 'Ends a claim in any way but completion: records it, counts it, and places the job.';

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
    select * from drydock._end_claim(id, token, 'failed', coalesce(error, 'No error was given.'),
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

create or replace function drydock.suspend(
    id bigint, token bigint, poll_at timestamptz default null, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'suspended', reason,
        case when poll_at is null then 'infinity' else drydock._checked_time(poll_at) end)
$$;
comment on function drydock.suspend is 'Sets a job aside until poll_at or wake_job, and refunds the attempt.';

create or replace function drydock.retry_later(
    id bigint, token bigint, delay interval, reason text default null, out outcome text, out status text
)
language sql as $$
    select * from drydock._end_claim(id, token, 'retry_later', reason, drydock._due_after(delay))
$$;
comment on function drydock.retry_later is 'Runs a job again after a delay. The attempt stays counted, but is no failure.';

create or replace function drydock.reschedule(id bigint, token bigint, run_at timestamptz, out outcome text, out status text)
language sql as $$
    select * from drydock._end_claim(id, token, 'rescheduled', null, drydock._checked_time(run_at))
$$;
comment on function drydock.reschedule is
    'After a success, runs the same job again at run_at, from attempt 0 and at the back of its group.';

create or replace function drydock.touch(id bigint, token bigint, lease interval default null) returns text
language plpgsql as $$
#variable_conflict use_variable
begin
    update drydock.live_job j
    set lease_expires_at = greatest(j.lease_expires_at,
        drydock._due_after(coalesce(lease, (select w.lease from drydock.worker w where w.id = j.worker_id), '0')))
    where j.id = id and j.token = token;
    return case when found then 'applied' else drydock._missed(id) end;
end $$;
comment on function drydock.touch is 'Extends one claim''s lease, by default by its worker''s. The absolute cap still holds.';

create or replace function drydock.release(
    ids bigint[], tokens bigint[], started boolean default false, delay interval default null
) returns text[]
language plpgsql as $$
declare
    due timestamptz := case when delay is not null then drydock._due_after(delay) end;
begin
    perform drydock._check_pairs(ids, cardinality(tokens), 'tokens'), drydock._check_bound(
        'The number of jobs', cardinality(ids), (select s.max_claim_batch from drydock.settings s), 'max_claim_batch');
    return array(
        select e.outcome from unnest(ids, tokens) with ordinality c (id, token, place),
            drydock._end_claim(c.id, c.token, case when started then 'interrupted' else 'released' end, null, due) e
        order by c.place);
end $$;
comment on function drydock.release is
    'Gives claimed jobs back with the attempt refunded: in their old places, or due after `delay`. If started, counts an '
    'interruption.';

create or replace function drydock.release_unheld(worker uuid, held bigint[]) returns integer
language plpgsql as $$
begin
    perform drydock._require_fresh_snapshots();
    -- The claim whose reply was lost may still be running.
    perform pg_advisory_xact_lock(drydock._lock_key('worker', worker::text));
    return count(drydock._end_claim(unheld.id, unheld.token, 'released', null, null)) from (
        select j.id, j.token from drydock.live_job j
        where j.state = 'running' and j.worker_id = worker and (j.id = any(held)) is not true for update skip locked
    ) unheld;
end $$;
comment on function drydock.release_unheld is
    'After a claim''s reply was lost: gives back, at no cost, the worker''s jobs that are not in `held`. Returns how many.';
