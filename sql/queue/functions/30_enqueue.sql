create or replace function drydock._foreseen_gates(specs drydock.job_spec[]) returns text[]
language plpgsql as $$
begin
    if not exists (select from drydock.limits) then
        return null;
    end if;
    return array(
        with wants as materialized (
            select s.ordinality as place, g.gate collate "C" as gate, s.priority
            from unnest(specs) with ordinality s, unnest(array['c:' || s.concurrency_key, 'r:' || s.rate_key,
                'f:' || drydock._fairness_key(coalesce(s.queue, 'default'), s.payload, (
                    select l.path from drydock.limits l where l.scope = 'fairness' and l.key = coalesce(s.queue, 'default')))]) g (gate)
            where g.gate is not null and s.group_key is null
        ), rooms as materialized (
            select * from drydock._gate_rooms(
                array(select w.gate from wants w group by 1 having count(*) > 100), null, clock_timestamp())
        )
        select min(asked.gate) from (
            select generate_series(1, cardinality(specs)), null
            union all
            select w.place, case when row_number() over (partition by w.gate order by coalesce(w.priority, 0), w.place) > r.room
                then w.gate end
            from wants w join rooms r on r.gate collate "C" = w.gate
        ) asked (place, gate) group by asked.place order by asked.place);
end $$;
comment on function drydock._foreseen_gates is
    'For each job of a large batch, a gate that has no room for it. Parked there at once, it never stands in others'' way.';

create or replace function drydock._insert_jobs(
    specs drydock.job_spec[], ids bigint[], shard bigint default null, places integer[] default '{1}',
    revisions integer[] default null, group_positions bigint[] default null
) returns boolean
language plpgsql as $$
declare
    settings drydock.settings;
    head drydock.job_spec := specs[places[1]];
    has_keys boolean := coalesce(head.dedup_key, head.workflow_run) is not null;
    gates text[];
    child_counts jsonb;
    added integer;
    parked_groups text[];
begin
    select * into settings from drydock.settings;
    if not has_keys and cardinality(places) > 1 then
        gates := case when cardinality(specs) > 100 then drydock._foreseen_gates(specs) end;
        select jsonb_object_agg(f.parent + 1, f.children) into child_counts
        from (select c.parent, count(*) from unnest(specs) c where c.parent is not null group by 1) f (parent, children);
    end if;
    with given as not materialized (
        select (drydock._with_defaults(p.spec, settings)).*, p.id, p.revision, gates[p.place] as gate,
            coalesce(p.group_position, p.id) as group_position,
            case when child_counts is not null then (child_counts -> p.place::text)::integer end as children
        from (
            select specs[n.place] as spec, ids[n.place] as id, n.*
            from unnest(places, revisions, group_positions) with ordinality n (place, revision, group_position, turn)
            order by n.turn
        ) p
    ), idle_groups as (
        -- Only a guess, since no lock is held. The claim checks it, and the nudge below covers the opposite error.
        select first.group_position from (
            select g.group_key, min(g.group_position) from given g where g.group_key is not null and g.children is null
            group by 1 offset 0
        ) first (group_key, group_position)
        where drydock._group_head(first.group_key) is null
    ), inserted as (
        insert into drydock.live_job as j (
            id, revision, kind, queue, payload, payload_bytes, priority, run_at, max_attempts, backoff, retention, tags,
            traceparent, tracestate, dedup_key, workflow_run, stage, group_key, group_position, concurrency_key, rate_key,
            rate_cost, parent_id, children, shard_id, gate, state)
        select g.id, coalesce(g.revision, 1), g.kind, g.queue, g.payload, octet_length(g.payload::text), g.priority, g.run_at,
            g.max_attempts, g.backoff, g.retention, g.tags, g.traceparent, g.tracestate, g.dedup_key, g.workflow_run, g.stage,
            g.group_key, case when g.group_key is not null and g.children is null then g.group_position end,
            g.concurrency_key, g.rate_key, g.rate_cost, ids[g.parent + 1], g.children, shard,
            case when g.gate is not null and g.children is null and g.run_at <= statement_timestamp() then g.gate end,
            case
                when g.children is not null then 'waiting'
                when g.gate is not null and g.run_at <= statement_timestamp() then 'throttled'
                when g.group_key is not null and g.group_position not in (select * from idle_groups) then 'grouped'
                else drydock._resting_state(g.run_at, shard)
            end
        from given g
        on conflict do nothing
        returning j.group_key, j.state, j.gate, j.queue, j.kind
    ), lanes as (
        insert into drydock.throttled_lane (gate, queue, kind, check_at)
        select distinct i.gate, i.queue, i.kind, statement_timestamp() from inserted i where gates is not null and i.gate is not null
    )
    select count(*), case when bool_or(state = 'grouped') then array(
        select i.group_key from inserted i where i.state = 'grouped'
        except select i.group_key from inserted i where i.group_key is not null and i.state in ('ready', 'scheduled')) end
    into added, parked_groups from inserted;
    if added < cardinality(places) then
        -- Only a job with a key may rightly meet a conflict. If several did, each comes again by itself.
        if has_keys and (cardinality(places) > 1 or not (
            exists (select from drydock.live_job j where j.id = ids[places[1]])
            or exists (select from drydock.live_job j
                       where j.group_key = head.group_key and j.group_position = coalesce(group_positions[1], ids[places[1]]))))
        then
            return false;
        end if;
        perform drydock._move_ids_on();
        raise exception using errcode = '23505', message = 'The sequence of job ids was behind the stored jobs.',
            hint = 'Nothing was added. The sequence has been moved on, so enqueue again. Then run: drydock verify';
    end if;
    if parked_groups <> '{}' then
        insert into drydock.nudge (groups) values (parked_groups);
    end if;
    return true;
end $$;
comment on function drydock._insert_jobs is
    'Inserts the checked jobs at these places, in that order. All have a key, or none has. False means that a twin was in '
    'the way, and that the others must be rolled back.';

create or replace function drydock._enqueue_specs(specs drydock.job_spec[], out ids bigint[], out outcomes text[])
language plpgsql as $$
declare
    unkeyed integer[];
    keyed integer[];
    parents integer[];
    queues text[];
    replaces boolean;
begin
    -- No DISTINCT here: from PostgreSQL 16 on it sorts the input of the other aggregates too.
    select coalesce(array_agg(nextval('drydock.job_id_seq')), '{}'), array_agg(coalesce(s.queue, 'default') collate "C"),
        array_agg(s.ordinality::integer) filter (where coalesce(s.dedup_key, s.workflow_run) is null),
        array_agg(s.ordinality::integer) filter (where coalesce(s.dedup_key, s.workflow_run) is not null),
        array_agg(s.parent + 1) filter (where s.parent is not null),
        bool_or(s.on_duplicate = 'replace' or s.workflow_run is not null)
    into ids, queues, unkeyed, keyed, parents, replaces from unnest(specs) with ordinality s;
    if keyed is not null then
        if parents is not null then
            perform drydock._refuse('A job in a tree cannot have a dedup_key or a workflow stage.',
                'Remove the key, or enqueue the job by itself.')
            from unnest(keyed) k (place) where (specs[k.place]).parent is not null or k.place in (select unnest(parents));
        end if;
        select * into ids, outcomes from drydock._enqueue_keyed(specs, cardinality(keyed), replaces, ids);
    end if;
    if unkeyed is not null then
        perform drydock._insert_jobs(specs, ids, places => unkeyed);
    end if;
    perform drydock._wake_queues(queues);
end $$;
comment on function drydock._enqueue_specs is
    'Enqueues checked jobs, with ids that rise in the order given. Outcomes are null if no job has a key.';

create or replace function drydock._enqueue(specs drydock.job_spec[]) returns table (id bigint, outcome text)
language plpgsql as $$
begin
    return query select a.id, coalesce(a.outcome, 'inserted')
    from drydock._enqueue_specs(specs) e, unnest(e.ids, e.outcomes) a (id, outcome);
end $$;
comment on function drydock._enqueue is '_enqueue_specs, with a row for each job.';

create or replace function drydock.enqueue_job(spec drydock.job_spec, payload json, out id bigint, out outcome text)
language plpgsql as $$
declare
    settings drydock.settings;
    has_twin boolean;
    notified text;
begin
    -- Each expression and statement is set up afresh in every transaction, and for one job that is most of the cost. So a
    -- job meets only the ones that it needs.
    select * into settings from drydock.settings;
    spec.payload := coalesce(payload, spec.payload, '{}');
    if drydock._basic_problem(spec) is not null or spec.payload::text like '%\\u%'
        or octet_length(spec.payload::text) > settings.max_payload_bytes
    then
        perform drydock._check_escapes('The payload', spec.payload);
        perform drydock._check_specs(array[spec]);
    end if;
    if num_nonnulls(spec.run_at, spec.delay, spec.backoff, spec.retention, spec.tags, spec.traceparent, spec.tracestate,
        spec.dedup_key, spec.on_duplicate, spec.workflow_run, spec.stage, spec.group_key, spec.concurrency_key, spec.rate_key,
        spec.rate_cost, spec.parent) = 0
    then
        insert into drydock.live_job as j (kind, queue, payload, payload_bytes, priority, run_at, max_attempts, state)
        select s.kind, s.queue, s.payload, octet_length(s.payload::text), s.priority, s.run_at, s.max_attempts, 'ready'
        from (select (drydock._with_defaults(spec, settings)).*) s
        returning j.id, 'inserted', case when settings.notify then pg_notify('drydock', 'q:' || j.queue) end
        into id, outcome, notified;
        return;
    end if;
    if drydock._option_problem(spec) is not null or spec.parent is not null then
        perform drydock._check_specs(array[spec]);
    end if;
    if spec.dedup_key is not null then
        -- The insert would wait for whoever is changing the twin.
        select true into has_twin from drydock.live_job j where j.dedup_key = spec.dedup_key;
    end if;
    if num_nonnulls(has_twin, spec.workflow_run, spec.group_key) = 0 then
        insert into drydock.live_job as j (
            kind, queue, payload, payload_bytes, priority, run_at, max_attempts, backoff, retention, tags, traceparent,
            tracestate, dedup_key, concurrency_key, rate_key, rate_cost, state)
        select s.kind, s.queue, s.payload, octet_length(s.payload::text), s.priority, s.run_at, s.max_attempts, s.backoff,
            s.retention, s.tags, s.traceparent, s.tracestate, s.dedup_key, s.concurrency_key, s.rate_key, s.rate_cost,
            drydock._resting_state(s.run_at, null)
        from (select (drydock._with_defaults(spec, settings)).*) s
        on conflict do nothing
        returning j.id, 'inserted', case when settings.notify then pg_notify('drydock', 'q:' || j.queue) end
        into id, outcome, notified;
    end if;
    if id is null then
        select * into id, outcome from drydock._enqueue(array[spec]);
    end if;
end $$;
comment on function drydock.enqueue_job is 'enqueue for a client library, which answers with the outcome too.';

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
begin
    return (drydock.enqueue_job(row(kind, null, queue, priority, run_at, delay, max_attempts, backoff,
        retention, tags, traceparent, tracestate, dedup_key, on_duplicate, workflow_run, stage, group_key,
        concurrency_key, rate_key, rate_cost, null)::drydock.job_spec, payload::text::json)).id;
end $$;
comment on function drydock.enqueue is
    'Adds one job and returns its id, or its twin''s if dedup_key is taken. payload is JSON, as json, jsonb or text. '
    'Lower priorities run first. on_duplicate is ignore (the default) or replace.';
