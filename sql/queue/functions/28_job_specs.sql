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

create or replace function drydock._basic_problem(s drydock.job_spec) returns text
language sql stable as $$
    select case
        when s.kind is null or length(s.kind) not between 1 and 128 then 'kind needs 1 to 128 characters'
        when length(s.queue) not between 1 and 128 then 'queue needs 1 to 128 characters'
        when s.max_attempts < 1 then 'max_attempts must be 1 or more'
    end
$$;
comment on function drydock._basic_problem is 'What is wrong with the options that every job has, if anything.';

create or replace function drydock._option_problem(s drydock.job_spec) returns text
language sql stable as $$
    select case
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
        -- A bounded repeat in the pattern would cost more than inserting the job.
        when s.traceparent !~ '^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(?:-|$)' or length(s.traceparent) > 256
            -- The forbidden version, more than version 00 has, and either id all zeros.
            or s.traceparent like 'ff%' or s.traceparent like '00%' and length(s.traceparent) > 55
            or substr(s.traceparent, 4, 32) = repeat('0', 32) or substr(s.traceparent, 37, 16) = repeat('0', 16)
            then 'traceparent is not a W3C trace context'
        when length(s.tracestate) > 2048 then 'tracestate is longer than 2,048 characters'
    end
$$;
comment on function drydock._option_problem is 'What is wrong with a job''s other options, if anything.';

create or replace function drydock._check_specs(specs drydock.job_spec[], choices integer[] default null) returns void
language plpgsql as $$
declare
    bound integer := (select s.max_payload_bytes from drydock.settings s);
    bad record;
begin
    select * into bad from (
        select row_number() over () - 1, octet_length(s.payload::text), coalesce(drydock._basic_problem(s), drydock._option_problem(s), case
            when choices is null and s.parent not between 0 and row_number() over () - 2
                then 'parent must be the index of an earlier job of this batch'
        end) from unnest(specs) s
    ) found (place, bytes, problem) where problem is not null or bytes > bound limit 1;
    if bad.problem is not null then
        perform drydock._refuse(
            format('The job%s is refused: %s.', case when coalesce(cardinality(choices), cardinality(specs)) > 1
                then ' at index ' || coalesce(array_position(choices, bad.place::integer) - 1, bad.place) end, bad.problem),
            'Correct it and enqueue again; nothing was added.');
    elsif bad.bytes is not null then
        perform drydock._check_bound('A payload''s size in bytes', bad.bytes, bound, 'max_payload_bytes');
    end if;
end $$;
comment on function drydock._check_specs is
    'Refuses a batch for its first invalid job. With choices the specs are variants, and it names a job that takes one '
    'and passes over parents.';

create or replace function drydock._with_payload(spec drydock.job_spec, payload json) returns drydock.job_spec
language plpgsql immutable as $$
begin
    spec.payload := payload;
    return spec;
end $$;
comment on function drydock._with_payload is 'A job with another payload.';

create or replace function drydock._parse_specs(jobs json, choices integer[] default null) returns drydock.job_spec[]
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
        if jobs::text like '%null%' and exists (select from unnest(specs) s where s.payload is null) then
            -- Above, a payload of JSON null was read like a missing one.
            specs := array(
                select drydock._with_payload(json_populate_record(null::drydock.job_spec, e.job), e.job -> 'payload')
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
    perform drydock._check_specs(specs, choices);
    return specs;
end $$;
comment on function drydock._parse_specs is 'Reads and checks a JSON array of jobs.';

create or replace function drydock._with_defaults(s drydock.job_spec, settings drydock.settings) returns drydock.job_spec
language sql stable as $$
    select row(s.kind, coalesce(s.payload, '{}'), coalesce(s.queue, 'default'), coalesce(s.priority, 0),
        coalesce(s.run_at, statement_timestamp() + coalesce(s.delay, '0')), null,
        coalesce(s.max_attempts, (settings.queue_max_attempts -> coalesce(s.queue, 'default'))::integer, settings.default_max_attempts),
        s.backoff, s.retention, nullif(s.tags, '{}'), s.traceparent, case when s.traceparent is not null then s.tracestate end,
        s.dedup_key, s.on_duplicate, s.workflow_run, s.stage, s.group_key, s.concurrency_key, s.rate_key, s.rate_cost,
        s.parent)::drydock.job_spec
$$;
comment on function drydock._with_defaults is 'A job as it is stored, with whatever it left out filled in.';

create or replace function drydock.set_queue_max_attempts(queue text, max_attempts integer) returns void
language plpgsql as $$
begin
    perform drydock._check_name('queue name', queue);
    if max_attempts < 1 then
        perform drydock._refuse(format('A limit of %s attempts is out of range.', max_attempts), 'Use 1 or more.');
    end if;
    update drydock.settings s
    set queue_max_attempts = jsonb_strip_nulls(s.queue_max_attempts || jsonb_build_object(queue, max_attempts));
end $$;
comment on function drydock.set_queue_max_attempts is
    'Sets the attempt limit of the jobs that are enqueued in a queue from now on and give none. Null goes back to '
    'default_max_attempts.';
