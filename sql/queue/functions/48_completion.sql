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
            || array_agg(distinct f.gate) || array_agg('s:' || f.id) filter (where f.cancel_requested_at is not null
                and f.claim_number > 0) as gates
    into freed from drydock.finished_job f where f.id = any(ids);
    if freed.parents[1] is not null then
        perform drydock._renumber_taken(array(
            select p.id from drydock.live_job p where p.id = any(freed.parents) and p.token is null));
        insert into drydock.child_result as c (parent_id, child_id, kind, status, result, error)
        select f.parent_id, f.id, f.kind, f.status, f.result, case when f.status <> 'completed' then f.last_error end
        from drydock.finished_job f
        where f.id = any(ids) and (select bool_or(p.status <> 'completed') from drydock.jobs p where p.id = f.parent_id)
        on conflict (parent_id, child_id) do update set status = excluded.status, result = excluded.result, error = excluded.error;
    end if;
    perform drydock._nudge(freed.groups, freed.gates, freed.parents, freed.queues);
end $$;
comment on function drydock._after_finishing is 'Hands finished jobs'' results to their parents, and frees what they held.';

create or replace function drydock._finish(ids bigint[], final_status text) returns void
language plpgsql strict as $$
begin
    ids := drydock._renumber_taken(ids);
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
    places integer[] := '{1}';
    taken bigint[];
    taken_id bigint;
    done bigint[];
    entangled bigint[];
begin
    if cardinality(ids) = 1 and cardinality(tokens) = 1 and num_nulls(ids[1], tokens[1]) = 0 then
        -- A handler's own transaction completes one job, and these queries would be a fifth of its cost.
        sorted_ids := ids;
        sorted_tokens := tokens;
    else
        perform drydock._check_pairs(ids, cardinality(tokens), 'tokens'),
            drydock._check_bound('The number of jobs', cardinality(ids), settings.max_claim_batch, 'max_claim_batch');
        -- width_bucket is a binary search. A join would do, but one planned while the table was small is quadratic later.
        select array_agg(c.id), array_agg(c.token), array_agg(c.place) into sorted_ids, sorted_tokens, places from (
            select * from unnest(ids, tokens) with ordinality c (id, token, place) where c.token is not null
            order by c.id, c.token, c.place desc
        ) c;
    end if;
    if results is not null then
        perform drydock._check_pairs(ids, cardinality(results), 'results');
        perform drydock._check_json('A result', r, settings.max_result_bytes, 'max_result_bytes') from unnest(results) r
        where octet_length(r::text) > settings.max_result_bytes or r::text like '%\\u%';
    end if;
    -- A batch's ids are mostly a run, so one look at its range spares a look for each.
    -- Under SERIALIZABLE that look would make unrelated completions clash, and the primary key is the only check.
    if current_setting('transaction_isolation') <> 'serializable' and exists (
        select from drydock.finished_job f where f.id between sorted_ids[1] and sorted_ids[cardinality(sorted_ids)]
    ) then
        taken := array(
            select j.id from drydock.live_job j
            where j.id = any(array(select f.id from drydock.finished_job f where f.id = any(sorted_ids)))
                and (j.id, j.token) in (select * from unnest(ids, tokens)) for update);
        foreach taken_id in array taken loop
            ids := array_replace(ids, taken_id, (drydock._renumber_taken(array[taken_id]))[1]);
        end loop;
        if taken <> '{}' then
            return drydock.complete_many(ids, tokens, results);
        end if;
    end if;
    with gone as (
        delete from drydock.live_job j
        where j.id = any(sorted_ids) and j.token = sorted_tokens[width_bucket(j.id, sorted_ids)] returning j.*
    ), kept as (
        insert into drydock.finished_job as f
        select at, at + g.retention, 'completed',
            case when results is not null then results[places[width_bucket(g.id, sorted_ids)]] end, g.*
        from gone g
        returning f.id, num_nonnulls(f.parent_id, f.group_key, f.concurrency_key, f.fairness_key, f.cancel_requested_at) > 0 as holds
    )
    select array_agg(k.id), array_agg(k.id) filter (where k.holds) into done, entangled from kept k;
    if entangled is not null then
        perform drydock._after_finishing(entangled);
    end if;

    if cardinality(done) = cardinality(ids) then
        return array_fill('applied'::text, array[cardinality(ids)]);
    end if;
    return array(
        select case
            when c.id = any(done) and c.place = places[width_bucket(c.id, sorted_ids)] then 'applied'
            -- The id came under several tokens, and the search above met one that was lost.
            when (select j.token from drydock.live_job j where j.id = c.id) = c.token
                then drydock.complete(c.id, c.token, results[c.place])
            else drydock._missed(c.id)
        end
        from unnest(ids, tokens) with ordinality c (id, token, place) order by c.place);
end $$;
comment on function drydock.complete_many is
    'Completes claimed jobs, and answers for each in order: applied, superseded or not_found.';

create or replace function drydock.complete(id bigint, token bigint, result json default null) returns text
language plpgsql as $$
begin
    return (drydock.complete_many(array[id], array[token], case when result is not null then array[result] end))[1];
end $$;
comment on function drydock.complete is
    'Completes one job. In the handler''s own transaction, roll back unless the answer is applied: its writes are then '
    'made exactly once.';

create or replace function drydock.complete_or_raise(id bigint, token bigint) returns void
language plpgsql as $$
begin
    if drydock.complete_many(array[id], array[token], null) <> '{applied}' then
        raise exception using errcode = 'DD003', message = format('Job %s is no longer held under this token.', id);
    end if;
end $$;
comment on function drydock.complete_or_raise is
    'As complete, but raises DD003 unless the answer is applied. It can therefore be sent in one message with the commit.';
