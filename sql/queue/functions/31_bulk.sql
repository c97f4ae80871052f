create or replace function drydock._enqueue_payloads(
    variants drydock.job_spec[], choices integer[], payloads json[], out ids bigint[], out outcomes text[])
language plpgsql as $$
declare
    settings drydock.settings;
    specs drydock.job_spec[];
    kinds text[];
    queues text[];
    priorities integer[];
    dues timestamptz[];
    attempts integer[];
    backoffs interval[];
    retentions interval[];
    tag_lists text[];
    traceparents text[];
    tracestates text[];
    states text[];
begin
    select * into settings from drydock.settings;
    if pg_column_size(payloads) > settings.max_payload_bytes then
        perform drydock._check_bound('A payload''s size in bytes', coalesce(max(octet_length(p.payload::text)), 0),
            settings.max_payload_bytes, 'max_payload_bytes')
        from (select unnest(payloads)) p (payload);
    end if;
    if not exists (select from unnest(variants) v
                   where num_nonnulls(v.dedup_key, v.workflow_run, v.group_key, v.concurrency_key, v.rate_key, v.parent) > 0)
    then
        -- Picking from arrays is quicker than taking a row apart for each job.
        select array_agg(kind), array_agg(queue), array_agg(priority), array_agg(run_at), array_agg(max_attempts),
            array_agg(backoff), array_agg(retention), array_agg(tags::text), array_agg(traceparent), array_agg(tracestate),
            array_agg(drydock._resting_state(run_at, null))
        into kinds, queues, priorities, dues, attempts, backoffs, retentions, tag_lists, traceparents, tracestates, states
        from (select (drydock._with_defaults(s, settings)).* from unnest(variants) s) filled;
    end if;
    if kinds is null or exists (select from drydock.limits l where l.scope = 'fairness' and l.key = any(queues)) then
        specs := array(
            select drydock._with_payload(variants[coalesce(p.choice, 0) + 1], p.payload)
            from (select unnest(payloads), unnest(choices)) p (payload, choice));
        select * into ids, outcomes from drydock._enqueue_specs(specs);
        return;
    end if;
    ids := array(select nextval('drydock.job_id_seq') from generate_series(1, cardinality(payloads)));
    -- These jobs have no others to reckon with, so they are spared ON CONFLICT, which checks each row first.
    insert into drydock.live_job (
        id, kind, queue, payload, payload_bytes, priority, run_at, max_attempts, backoff, retention, tags, traceparent,
        tracestate, state)
    select id, kinds[v], queues[v], payload, octet_length(payload::text), priorities[v], dues[v], attempts[v], backoffs[v],
        retentions[v], tag_lists[v]::text[], traceparents[v], tracestates[v], states[v]
    from (select unnest(ids), unnest(payloads), unnest(choices) + 1) p (id, payload, choice), lateral (
        select coalesce(choice, 1)) chosen (v);
    perform drydock._wake_queues(queues);
end $$;
comment on function drydock._enqueue_payloads is 'Enqueues each payload as its checked variant. Without choices, as the first.';

create or replace function drydock._enqueue_variants(variants drydock.job_spec[], choices integer[], payloads json)
returns bigint[]
language plpgsql as $$
begin
    perform drydock._check_batch(payloads);
    return (select e.ids from drydock._enqueue_payloads(variants, choices, array(select json_array_elements(payloads))) e);
end $$;
comment on function drydock._enqueue_variants is '_enqueue_payloads for a JSON array of payloads.';

create or replace function drydock._check_choices(choices integer[], variants integer, payloads integer) returns void
language plpgsql as $$
begin
    if (choices is not null or variants <> 1)
        and (cardinality(choices) = payloads and 0 <= all(choices) and variants > all(choices)) is not true
    then
        perform drydock._refuse('The choices do not fit the payloads and variants.',
            'Give the index of a variant, from 0, for each payload.');
    end if;
end $$;
comment on function drydock._check_choices is 'Refuses choices that do not name a variant for each payload.';

create or replace function drydock.enqueue_batch(
    kind text, payloads json, queue text default 'default', priority integer default 0, run_at timestamptz default null,
    max_attempts integer default null
) returns bigint[]
language plpgsql as $$
declare
    shared drydock.job_spec[] := array[json_populate_record(null::drydock.job_spec,
        json_build_object('kind', kind, 'queue', queue, 'priority', priority, 'run_at', run_at, 'max_attempts', max_attempts))];
begin
    perform drydock._check_specs(shared);
    return drydock._enqueue_variants(shared, null, payloads);
end $$;
comment on function drydock.enqueue_batch is
    'The fastest way to add many jobs that differ only in payload. Takes a JSON array of payloads, returns ids in order.';

create or replace function drydock.enqueue_variants(variants json, choices integer[], payloads json) returns bigint[]
language plpgsql as $$
declare
    specs drydock.job_spec[] := drydock._parse_specs(variants);
begin
    if cardinality(specs) not between 1 and 100
        or exists (select from unnest(specs) s where num_nonnulls(s.payload, s.dedup_key, s.workflow_run, s.parent) > 0)
    then
        perform drydock._refuse('There must be 1 to 100 variants, with no payload, dedup_key, stage or parent.',
            'Use enqueue_many for other jobs.');
    end if;
    perform drydock._check_choices(choices, cardinality(specs),
        case when choices is not null and json_typeof(payloads) = 'array' then json_array_length(payloads) end);
    return drydock._enqueue_variants(specs, choices, payloads);
end $$;
comment on function drydock.enqueue_variants is
    'enqueue_batch for jobs of a few shapes. Each variant is a job as for enqueue_many, less its payload, and choices '
    'has the index of one for each payload; it may be null if there is only one. Returns ids in order.';

create or replace function drydock.enqueue_lines(
    variants json, choices integer[], payloads text, out ids bigint[], out outcomes text[])
language plpgsql as $$
declare
    -- Taking a JSON array apart would parse each payload three times.
    lines json[] := coalesce(string_to_array(payloads, chr(10))::json[], '{}');
    specs drydock.job_spec[];
begin
    perform drydock._check_bound('The number of jobs', cardinality(lines),
        (select s.max_enqueue_batch from drydock.settings s), 'max_enqueue_batch');
    if payloads like '%\\u%' then
        perform drydock._check_escapes('The batch', to_json(lines));
    end if;
    specs := drydock._parse_specs(variants, choices);
    perform drydock._check_choices(choices, cardinality(specs), cardinality(lines));
    if choices is not null and exists (select from unnest(specs) s where s.parent is not null) then
        perform drydock._check_specs(array(select specs[c.choice + 1] from unnest(choices) c (choice)));
    end if;
    select * into ids, outcomes from drydock._enqueue_payloads(specs, choices, lines);
end $$;
comment on function drydock.enqueue_lines is
    'enqueue_variants for a client library: any jobs, with one payload on each line and no newline after the last. '
    'Answers in order. Outcomes are null if no job has a key.';
