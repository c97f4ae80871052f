create or replace function drydock._check_json(what text, value json, bound integer, setting text) returns void
language plpgsql as $$
begin
    perform drydock._check_bound(what || '''s size in bytes', octet_length(value::text), bound, setting);
    perform drydock._check_escapes(what, value);
end $$;
comment on function drydock._check_json is 'Refuses a payload or result that is too large or unreadable.';

create or replace function drydock._check_escapes(what text, value json) returns void
language plpgsql as $$
begin
    -- The json type stores these escapes, but every operator on the value would then fail.
    if value::text like '%\\u%' then
        begin
            perform value -> 0;
        exception when data_exception then
            perform drydock._refuse(what || ' holds \u0000 or half of a surrogate pair, which PostgreSQL cannot read.',
                'Remove the character, or encode the text, for example in base64.');
        end;
    end if;
end $$;
comment on function drydock._check_escapes is 'Refuses JSON with an escape that has no character in PostgreSQL.';

create or replace function drydock._is_storable(run_at timestamptz) returns boolean
language sql immutable as $$
    select run_at between timestamptz '0002-01-01 00:00+00' and timestamptz '9999-01-01 00:00+00'
$$;
comment on function drydock._is_storable is 'Whether clients can represent this time.';

create or replace function drydock.enqueue_batch(
    kind text, payloads json, queue text default 'default', priority integer default 0, run_at timestamptz default null,
    max_attempts integer default null
) returns bigint[]
language plpgsql as $$
declare
    settings drydock.settings := (select s from drydock.settings s);
    due timestamptz := coalesce(run_at, statement_timestamp());
    resting text := drydock._resting_state(due, null);
    ids bigint[];
    largest integer;
begin
    queue := coalesce(queue, 'default');
    perform drydock._check_specs(array[json_populate_record(null::drydock.job_spec,
        json_build_object('kind', kind, 'queue', queue, 'run_at', run_at, 'max_attempts', max_attempts))]);
    perform drydock._check_batch(payloads);
    with inserted as (
        insert into drydock.live_job as j (kind, queue, payload, payload_bytes, priority, run_at, max_attempts, state)
        select kind, queue, p.payload, octet_length(p.payload::text), coalesce(priority, 0), due,
            coalesce(max_attempts, settings.default_max_attempts), resting
        from json_array_elements(payloads) p (payload)
        returning j.id, j.payload_bytes
    )
    select coalesce(array_agg(i.id), '{}'), coalesce(max(i.payload_bytes), 0) into ids, largest from inserted i;
    perform drydock._check_bound('A payload''s size in bytes', largest, settings.max_payload_bytes, 'max_payload_bytes');
    perform drydock._wake_queues(array[queue]);
    return ids;
end $$;
comment on function drydock.enqueue_batch is
    'The fastest way to add many jobs that differ only in payload. Takes a JSON array of payloads, returns ids in order.';

create or replace function drydock._check_batch(items json) returns void
language plpgsql as $$
begin
    if json_typeof(items) is distinct from 'array' then
        perform drydock._refuse('The batch is not a JSON array.', 'Pass an array with one element for each job.');
    end if;
    perform drydock._check_escapes('The batch', items);
    perform drydock._check_bound('The number of jobs', json_array_length(items),
        (select s.max_enqueue_batch from drydock.settings s), 'max_enqueue_batch');
end $$;
comment on function drydock._check_batch is 'Refuses what is not an array of an allowed length.';

create or replace function drydock._check_specs(specs drydock.job_spec[]) returns void
language plpgsql as $$
declare
    bound integer := (select s.max_payload_bytes from drydock.settings s);
    bad record;
begin
    select s.ordinality - 1 as place, octet_length(s.payload::text) as bytes, found.problem into bad
    from unnest(specs) with ordinality s, lateral (select case
        when s.kind is null or length(s.kind) not between 1 and 128 then 'kind needs 1 to 128 characters'
        when length(s.queue) not between 1 and 128 then 'queue needs 1 to 128 characters'
        when s.max_attempts < 1 then 'max_attempts must be 1 or more'
        when not drydock._is_storable(s.run_at) then 'run_at must lie in the years 2 to 9998'
        when s.run_at is not null and s.delay is not null then 'run_at and delay exclude each other'
        when least(s.delay, s.backoff, s.retention) < '0' or greatest(s.delay, s.backoff, s.retention) > '1000 years'
            then 'delay, backoff and retention must be 0 to 1,000 years'
        when '' in (s.dedup_key, s.workflow_run, s.stage, s.group_key, s.concurrency_key, s.rate_key)
            or 255 < greatest(length(s.dedup_key), length(s.workflow_run), length(s.stage), length(s.group_key),
                              length(s.concurrency_key), length(s.rate_key))
            then 'a key, workflow_run or stage needs 1 to 255 characters'
        when array_ndims(s.tags) > 1 then 'tags must be a flat list'
        when cardinality(s.tags) > 64 or octet_length(s.tags::text) > 4096 or array_position(s.tags, null) > 0
            then 'tags must be at most 64 strings, of 4,096 bytes in all'
        when s.on_duplicate not in ('ignore', 'replace') then 'on_duplicate must be "ignore" or "replace"'
        when s.on_duplicate = 'replace' and s.dedup_key is null then 'on_duplicate needs a dedup_key'
        when (s.workflow_run is null) <> (s.stage is null) then 'workflow_run and stage go together'
        when s.workflow_run is not null and s.dedup_key is not null then 'a workflow stage cannot also have a dedup_key'
        when s.rate_cost is not null and s.rate_key is null then 'rate_cost needs a rate_key'
        when s.rate_cost not between 1e-6 and 1e12 then 'rate_cost must be 0.000001 to 1e12'
        when s.traceparent !~ '^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-.{0,200})?$'
            then 'traceparent is not a W3C trace context'
        when length(s.tracestate) > 2048 then 'tracestate is longer than 2,048 characters'
        when s.parent not between 0 and s.ordinality - 2 then 'parent must be the index of an earlier job of this batch'
    end) found (problem)
    where found.problem is not null or octet_length(s.payload::text) > bound limit 1;
    if bad.problem is not null then
        perform drydock._refuse(
            format('The job%s is refused: %s.', case when cardinality(specs) > 1 then ' at index ' || bad.place end, bad.problem),
            'Correct it and enqueue again; nothing was added.');
    elsif bad.bytes is not null then
        perform drydock._check_bound('A payload''s size in bytes', bad.bytes, bound, 'max_payload_bytes');
    end if;
end $$;
comment on function drydock._check_specs is 'Refuses a batch for its first invalid job.';

create or replace function drydock._parse_specs(jobs json) returns drydock.job_spec[]
language plpgsql as $$
declare
    known text[] := array(select json_object_keys(to_json(json_populate_record(null::drydock.job_spec, '{}'))));
    stranger text;
    specs drydock.job_spec[];
begin
    perform drydock._check_batch(jobs);
    begin
        select k.name into stranger from (select json_object_keys(json_array_elements(jobs))) k (name)
        where k.name <> all(known) limit 1;
        specs := array(select s from json_populate_recordset(null::drydock.job_spec, jobs) s);
        if exists (select from unnest(specs) s where s.payload is null) and jobs::text like '%null%' then
            -- A payload of JSON null arrives like a missing one. Starting from a row that has it tells them apart.
            specs := array(
                select json_populate_record(
                    case when json_typeof(e.job -> 'payload') = 'null' then drydock._spec_with_payload('null') end,
                    case when json_typeof(e.job -> 'payload') = 'null'
                        then coalesce((select json_object_agg(f.key, f.value) from json_each(e.job) f where f.key <> 'payload'), '{}')
                        else e.job end)
                from json_array_elements(jobs) e (job));
        end if;
    exception when data_exception then
        perform drydock._refuse(format('A job cannot be read: %s.', sqlerrm),
            'Each job is a JSON object with the keys and types of drydock.job_spec.');
    end;
    if stranger is not null then
        perform drydock._refuse(format('A job has the unknown key "%s".', left(stranger, 100)),
            format('The keys are: %s.', array_to_string(known, ', ')));
    end if;
    perform drydock._check_specs(specs);
    return specs;
end $$;
comment on function drydock._parse_specs is 'Reads and checks a JSON array of jobs.';

create or replace function drydock._spec_with_payload(payload json) returns drydock.job_spec
language plpgsql as $$
declare
    spec drydock.job_spec;
begin
    spec.payload := payload;
    return spec;
end $$;
comment on function drydock._spec_with_payload is 'A job with nothing set but its payload.';

create or replace function drydock._insert_jobs(
    specs drydock.job_spec[], ids bigint[], shard bigint default null, first_revision integer default 1
) returns boolean
language plpgsql as $$
declare
    attempts integer := (select s.default_max_attempts from drydock.settings s);
    added integer;
    parked_groups text[];
begin
    with given as (
        select s.*, ids[s.ordinality] as id, f.children,
            coalesce(s.run_at, statement_timestamp() + coalesce(s.delay, '0')) as due
        from unnest(specs) with ordinality s
        left join (select c.parent, count(*) from unnest(specs) c where c.parent is not null group by 1) f (parent, children)
            on f.parent = s.ordinality - 1
    ), idle_groups as (
        -- Only a guess, since no lock is held. The claim checks it, and the nudge below covers the opposite error.
        select min(g.id) as head from given g where g.group_key is not null and g.children is null group by g.group_key
        having drydock._group_head(g.group_key) is null
    ), inserted as (
        insert into drydock.live_job as j (
            id, revision, kind, queue, payload, payload_bytes, priority, run_at, max_attempts, backoff, retention, tags,
            traceparent, tracestate, dedup_key, workflow_run, stage, group_key, group_position, concurrency_key, rate_key,
            rate_cost, parent_id, children, shard_id, state)
        select g.id, first_revision, g.kind, coalesce(g.queue, 'default'), coalesce(g.payload, '{}'),
            coalesce(octet_length(g.payload::text), 2), coalesce(g.priority, 0), g.due, coalesce(g.max_attempts, attempts),
            g.backoff, g.retention, nullif(g.tags, '{}'), g.traceparent,
            case when g.traceparent is not null then g.tracestate end, g.dedup_key, g.workflow_run, g.stage, g.group_key,
            case when g.group_key is not null and g.children is null then g.id end, g.concurrency_key, g.rate_key,
            g.rate_cost, ids[g.parent + 1], g.children, shard,
            case
                when g.children is not null then 'waiting'
                when g.group_key is not null and g.id not in (select i.head from idle_groups i) then 'grouped'
                else drydock._resting_state(g.due, shard)
            end
        from given g where g.id is not null
        on conflict do nothing
        returning j.id, j.group_key, j.state
    )
    select count(*), array(
        select i.group_key from inserted i where i.state = 'grouped'
        except select i.group_key from inserted i where i.state in ('ready', 'scheduled'))
    into added, parked_groups from inserted;
    if parked_groups <> '{}' then
        insert into drydock.nudge (groups) values (parked_groups);
    end if;
    return added > 0;
end $$;
comment on function drydock._insert_jobs is
    'Inserts the checked jobs whose id is not null. False means that a twin with the same key was in the way.';

create or replace function drydock._enqueue_deduplicated(spec drydock.job_spec, inout id bigint, out outcome text)
language plpgsql as $$
declare
    twin record;
begin
    loop
        select j.id, j.token, j.revision into twin from drydock.live_job j where j.dedup_key = spec.dedup_key;
        if not found then
            outcome := 'inserted';
            exit when drydock._insert_jobs(array[spec], array[id]);
        elsif spec.on_duplicate is distinct from 'replace' or twin.token is not null then
            id := twin.id;
            outcome := case when spec.on_duplicate = 'replace' then 'refused' else 'ignored' end;
            exit;
        else
            -- Waiting here could leave a job locked that has just begun to run, and so block its acknowledgement.
            perform from drydock.live_job j where j.id = twin.id and j.revision = twin.revision for update skip locked;
            if found then
                perform drydock._delete_jobs(array[twin.id]);
                perform drydock._insert_jobs(array[spec], array[twin.id], first_revision => twin.revision + 1);
                id := twin.id;
                outcome := 'replaced';
                exit;
            end if;
            perform drydock._await_job(twin.id);
        end if;
    end loop;
end $$;
comment on function drydock._enqueue_deduplicated is 'Enqueues one job that has a dedup_key.';

create or replace function drydock._enqueue_stage(spec drydock.job_spec, id bigint) returns text
language plpgsql as $$
declare
    removed integer := 0;
begin
    loop
        removed := removed + drydock._remove_stages(spec.workflow_run, array[spec.stage], spare => id);
        exit when drydock._insert_jobs(array[spec], array[id]);
    end loop;
    -- A twin may have been enqueued, run and finished in between.
    removed := removed + drydock._remove_stages(spec.workflow_run, array[spec.stage], spare => id);
    return case when removed > 0 then 'replaced' else 'inserted' end;
end $$;
comment on function drydock._enqueue_stage is 'Enqueues one workflow stage in place of any earlier job of that stage.';

create or replace function drydock._enqueue(specs drydock.job_spec[]) returns table (id bigint, outcome text)
language plpgsql as $$
declare
    ids bigint[] := array(select nextval('drydock.job_id_seq') from generate_series(1, cardinality(specs)));
    outcomes text[] := array_fill('inserted'::text, array[cardinality(specs)]);
    unkeyed bigint[] := ids;
    parents integer[] := array(select distinct s.parent from unnest(specs) s where s.parent is not null);
    stages drydock.job_spec[] := array(select s from unnest(specs) s where s.workflow_run is not null);
    keyed record;
begin
    if cardinality(stages) > 0 then
        perform drydock._lock_jobs(array(
            select twin.id from unnest(stages) s, lateral (
                select j.id from drydock.live_job j where j.workflow_run = s.workflow_run and j.stage = s.stage limit 1) twin));
    end if;
    -- In key order, so that two batches with keys in common cannot deadlock.
    for keyed in
        select place, spec from (select generate_series(1, cardinality(specs)), unnest(specs)) given (place, spec)
        where (spec).dedup_key is not null or (spec).workflow_run is not null
        order by (spec).dedup_key collate "C", (spec).workflow_run collate "C", (spec).stage collate "C", place
    loop
        if (keyed.spec).parent is not null or keyed.place - 1 = any(parents) then
            perform drydock._refuse('A job in a tree cannot have a dedup_key or a workflow stage.',
                'Remove the key, or enqueue the job by itself.');
        elsif (keyed.spec).dedup_key is null then
            outcome := drydock._enqueue_stage(keyed.spec, ids[keyed.place]);
        else
            select d.id, d.outcome into id, outcome from drydock._enqueue_deduplicated(keyed.spec, ids[keyed.place]) d;
            ids[keyed.place] := id;
        end if;
        outcomes[keyed.place] := outcome;
        unkeyed[keyed.place] := null;
    end loop;
    if array_remove(unkeyed, null) <> '{}' then
        perform drydock._insert_jobs(specs, unkeyed);
    end if;
    perform drydock._wake_queues(array(select distinct coalesce(s.queue, 'default') from unnest(specs) s));
    return query select * from unnest(ids, outcomes);
end $$;
comment on function drydock._enqueue is 'Enqueues checked jobs, with ids that rise in the order given.';

create or replace function drydock.enqueue_many(jobs json) returns table (id bigint, outcome text)
language plpgsql as $$
begin
    return query select * from drydock._enqueue(drydock._parse_specs(jobs));
end $$;
comment on function drydock.enqueue_many is
    'Adds a JSON array of jobs, all or none, and answers in the same order: inserted, ignored, replaced or refused (the '
    'twin is running). The keys are enqueue''s arguments, and "parent": the index of an earlier job that waits for this one.';

-- anycompatible takes an untyped literal, text, json and jsonb alike, where overloads would be ambiguous.
create or replace function drydock.enqueue(
    kind text, payload anycompatible default '{}'::text, queue text default 'default', priority integer default 0,
    run_at timestamptz default null, max_attempts integer default null, delay interval default null,
    backoff interval default null, retention interval default null, tags text[] default null,
    traceparent text default null, tracestate text default null, dedup_key text default null,
    on_duplicate text default null, workflow_run text default null, stage text default null, group_key text default null,
    concurrency_key text default null, rate_key text default null, rate_cost double precision default null
) returns bigint
language plpgsql as $$
declare
    body json := coalesce(payload::text, '{}')::json;
    specs drydock.job_spec[];
    job_id bigint;
    notifies boolean;
begin
    if num_nonnulls(run_at, delay, backoff, retention, tags, traceparent, dedup_key, on_duplicate, workflow_run, stage,
            group_key, concurrency_key, rate_key, rate_cost) = 0
        and length(kind) between 1 and 128 and length(queue) between 1 and 128 and coalesce(max_attempts, 1) > 0
        and body::text not like '%\\u%'
    then
        insert into drydock.live_job as j (kind, queue, payload, payload_bytes, priority, run_at, max_attempts, state)
        select kind, queue, body, octet_length(body::text), coalesce(priority, 0), statement_timestamp(),
            coalesce(max_attempts, s.default_max_attempts), 'ready'
        from drydock.settings s where octet_length(body::text) <= s.max_payload_bytes
        returning j.id, (select s.notify from drydock.settings s) into job_id, notifies;
        if notifies then
            perform pg_notify('drydock', 'q:' || queue);
        end if;
        if job_id is not null then
            return job_id;
        end if;
    end if;
    specs := array[row(kind, body, queue, priority, run_at, delay, max_attempts, backoff, retention, tags, traceparent,
        tracestate, dedup_key, on_duplicate, workflow_run, stage, group_key, concurrency_key, rate_key, rate_cost,
        null)::drydock.job_spec];
    perform drydock._check_escapes('The payload', body);
    perform drydock._check_specs(specs);
    return (select e.id from drydock._enqueue(specs) e);
end $$;
comment on function drydock.enqueue is
    'Adds one job and returns its id, or its twin''s if dedup_key is taken. payload is JSON, as json, jsonb or text. '
    'Lower priorities run first. on_duplicate is ignore (the default) or replace.';
