-- Admission decides which locked jobs may start now. Only the holder of the admission lock does so, so that two claims
-- cannot both take a limit's last place. It never waits for a row.
--
-- A gate is the name of one limit, as stored in live_job.gate while a throttled job waits for it:
--   c:KEY   a concurrency limit             f:HASH+QUEUE   a queue's fairness cap, for one value
--   r:KEY   a rate limit                    s:ID           a replaced job of the same stage, which has yet to stop
--   alone, alone strictly                   one suspect (a job that has crashed twice or more) to a worker
-- A gate's room is how many more jobs it allows now, or for a rate, how many tokens it has.

create or replace function drydock._value_at(payload json, path text) returns text
language plpgsql immutable strict as $$
begin
    return payload #>> string_to_array(path, '.');
exception when statement_too_complex or data_exception then
    -- How deep a value can be read depends on the stack that is left, so enqueue cannot refuse every such payload.
    return null;
end $$;
comment on function drydock._value_at is 'The text at a dotted path. Null if there is none, or the payload cannot be read.';

create or replace function drydock._fairness_key(queue text, payload json, path text) returns text
language sql immutable as $$
    -- Hashed, since a value may be too long for an index.
    select lpad(to_hex(hashtextextended(drydock._value_at(payload, path), 0)), 16, '0') || queue
$$;
comment on function drydock._fairness_key is 'Identifies the value at a queue''s fairness path. Null if there is none.';

create or replace function drydock._fairness_paths(lanes drydock.lane[]) returns jsonb
language plpgsql immutable as $$
begin
    return (select jsonb_object_agg(l.queue, l.fairness_path) from unnest(lanes) l where l.fairness_path is not null);
end $$;
comment on function drydock._fairness_paths is 'The fairness paths of a worker''s queues, by queue. Null if none has one.';

create or replace function drydock._gate_limit(gate text) returns table (amount double precision, burst double precision)
language sql stable as $$
    select coalesce(l.override, l.declared),
        coalesce(l.override_burst, l.declared_burst, greatest(1, coalesce(l.override, l.declared)))
    from drydock.limits l
    where l.scope = case left(gate, 1) when 'c' then 'concurrency' when 'r' then 'rate' when 'f' then 'fairness' end
        and l.key = any(case when gate like 'f%' then array[substr(gate, 19)]
                             else array[substr(gate, 3), split_part(substr(gate, 3), ':', 1)] end)
        and coalesce(l.override, l.declared) is not null
    order by l.key desc limit 1
$$;
comment on function drydock._gate_limit is 'The limit in force at a gate: that of its whole key, or else of its prefix.';

create or replace function drydock._suspects_gate(crashes integer) returns text
language sql immutable as $$
    select case when crashes > 2 then 'alone strictly' when crashes = 2 then 'alone' end
$$;
comment on function drydock._suspects_gate is
    'The gate that makes a worker start one suspect at a time. Most jobs with just two crashes only shared a worker with '
    'the cause, so they do not wait for a long-running suspect, unless one more crash would make that one dead.';

create or replace function drydock._is_stopping(job_id bigint) returns boolean
language plpgsql stable strict as $$
begin
    return exists (select from drydock.live_job j where j.id = job_id and j.cancel_requested_at is not null);
end $$;
comment on function drydock._is_stopping is 'Whether a job has been cancelled and still runs.';

create or replace function drydock._gate_rooms(gates text[], worker uuid, at timestamptz)
returns table (gate text, room double precision, rate double precision, burst double precision)
language plpgsql stable as $$
begin
    return query select g.name,
        case
            when g.name like 'alone%' then 1 - (
                select count(*) from drydock.live_job j where j.state = 'running' and j.worker_id = worker and j.crashes >= 2
                    and (g.name <> 'alone' or j.claimed_at > at - interval '5 seconds'
                         or j.crashes + 1 >= (select s.max_crashes from drydock.settings s)))
            when g.name like 's%' then (not drydock._is_stopping(substr(g.name, 3)::bigint))::integer
            when l.amount is null then 'infinity'
            when g.name like 'c%' then floor(l.amount) - (
                select count(*) from drydock.live_job j where j.concurrency_key = substr(g.name, 3) and j.token is not null)
            when g.name like 'f%' then floor(l.amount) - (
                select count(*) from drydock.live_job j where j.fairness_key = substr(g.name, 3))
            when l.amount = 0 then 0
            else least(l.burst, (
                select b.tokens + l.amount * greatest(0, date_part('epoch', at - b.counted_at))
                from drydock.rate_bucket b where b.gate = g.name))
        end,
        case when g.name like 'r%' then l.amount end,
        case when g.name like 'r%' then l.burst end
    from unnest(gates) g (name) left join lateral drydock._gate_limit(g.name) l on true;
end $$;
comment on function drydock._gate_rooms is 'How many more jobs, or tokens, each gate has room for.';

create or replace function drydock._lock_throttled_jobs(
    worker uuid, lanes drydock.lane[], wanted integer, wanted_gates text[], out ids bigint[], out gates text[]
)
language plpgsql as $$
declare
    at timestamptz := clock_timestamp();
begin
    -- A gate that ready jobs ask for is checked even when it is not due, or they could starve a costly job waiting there.
    gates := array(
        (select due.gate from unnest(lanes) l, lateral (
            select t.gate, t.check_at from drydock.throttled_lane t
            where t.queue = l.queue and t.kind = l.kind and t.check_at <= at order by t.check_at limit wanted
        ) due order by due.check_at limit wanted)
        union select t.gate from drydock.throttled_lane t where t.gate = any(wanted_gates));
    if gates = '{}' then
        return;
    end if;
    with rooms as materialized (select r.gate, r.room from drydock._gate_rooms(gates, worker, at) r)
    select array_agg(locked.id) into ids
    from rooms r, unnest(lanes) l, lateral (
        select j.id from drydock.live_job j
        where j.gate = r.gate and j.queue = l.queue and j.kind = l.kind and drydock._is_in_range(j, l.low, l.high)
        order by j.priority, j.run_at, j.id
        limit least(ceil(r.room), ceil(wanted::float8 / (select count(*) from rooms o where o.room > 0)))
        for update skip locked
    ) locked
    where r.room > 0;
end $$;
comment on function drydock._lock_throttled_jobs is 'Locks throttled jobs whose gates have room, taking from the gates in turn.';

create or replace function drydock._reschedule_gates(gates text[], parked bigint[], worker uuid) returns void
language plpgsql as $$
declare
    at timestamptz := clock_timestamp();
begin
    with cleared as (
        delete from drydock.throttled_lane t where t.gate = any(gates) returning t.gate, t.queue, t.kind
    ), lanes as (
        select * from cleared
        union select j.gate, j.queue, j.kind from drydock.live_job j where j.id = any(parked)
    )
    insert into drydock.throttled_lane (gate, queue, kind, check_at)
    select l.gate, l.queue, l.kind,
        case
            when l.gate like 'alone%' or r.room >= head.needs then at
            when r.rate > 0 then at + make_interval(secs => least((head.needs - r.room) / r.rate, 86400))
            else 'infinity'
        end
    from lanes l, lateral (select * from drydock._gate_rooms(array[l.gate], worker, at) offset 0) r, lateral (
        select case when r.burst is null then 1 else least(coalesce(j.rate_cost, 1), r.burst) end as needs
        from drydock.live_job j where j.gate = l.gate and j.queue = l.queue and j.kind = l.kind
        order by j.priority, j.run_at, j.id limit 1
    ) head;
end $$;
comment on function drydock._reschedule_gates is 'Notes when to look again at each gate that still has jobs waiting.';

create or replace function drydock._set_aside_blocked(candidates bigint[]) returns bigint[]
language plpgsql as $$
declare
    blocked bigint[];
    parents bigint[];
begin
    select array_agg(c.id), array_agg(c.id) filter (where c.has_children) into blocked, parents
    from (
        select j.id,
            j.children is not null
                and (select k.id from drydock.live_job k where k.parent_id = j.id limit 1) is not null as has_children,
            j.group_key is not null and j.group_position <> 0 and j.id <> (
                select h.id from drydock.live_job h where h.group_key = j.group_key and h.group_position is not null
                order by h.group_position limit 1) as is_behind
        from drydock.live_job j where j.id = any(candidates) and (j.group_key is not null or j.children is not null)
    ) c where c.has_children or c.is_behind;
    if blocked is null then
        return candidates;
    end if;
    update drydock.live_job j
    set state = case when j.id = any(parents) then 'waiting' else 'grouped' end, gate = null,
        group_position = case when j.id = any(parents) then null else j.group_position end
    where j.id = any(blocked);
    perform drydock._nudge(array(select j.group_key from drydock.live_job j where j.id = any(parents)), null, null, null);
    return array(select unnest(candidates) except select unnest(blocked));
end $$;
comment on function drydock._set_aside_blocked is
    'Sets aside the candidates that are behind another job of their group or have a live child. Returns the rest.';

create or replace function drydock._spend(
    worker uuid, lanes drydock.lane[], candidates bigint[], wanted integer, byte_budget bigint,
    out admitted bigint[], out refused bigint[], out refused_at text[]
)
language plpgsql as $$
declare
    at timestamptz := clock_timestamp();
    paths jsonb := drydock._fairness_paths(lanes);
    ids bigint[];
    sizes integer[];
    costs double precision[];
    concurrency_gates text[];
    fairness_gates text[];
    rate_gates text[];
    alone_gates text[];
    -- These four are by gate; `gate_index` maps a gate's name to its position in the arrays.
    gate_index jsonb;
    gate_names text[];
    rooms double precision[];
    bursts double precision[];
    -- Once a job has been refused tokens, cheaper ones behind it must not take them.
    reserved boolean[];
    concurrency integer;
    fairness integer;
    rate integer;
    alone integer;
    has_suspect boolean := false;
    full_gate integer;
begin
    select array_agg(c.id), array_agg(c.size), array_agg(c.cost),
        array_agg(c.concurrency), array_agg(c.fairness), array_agg(c.rate), array_agg(c.alone)
    into ids, sizes, costs, concurrency_gates, fairness_gates, rate_gates, alone_gates from (
        select j.id, j.payload_bytes, coalesce(j.rate_cost, 1), 'c:' || j.concurrency_key,
            'f:' || drydock._fairness_key(j.queue, j.payload, paths ->> j.queue), 'r:' || j.rate_key,
            case when drydock._is_stopping(j.waits_for) then 's:' || j.waits_for else drydock._suspects_gate(j.crashes) end
        from drydock.live_job j where j.id = any(candidates) order by j.priority, j.run_at, j.id
    ) c (id, size, cost, concurrency, fairness, rate, alone);
    gate_names := array(
        select distinct unnest(array_remove(concurrency_gates || fairness_gates || rate_gates || alone_gates, null)));
    if gate_names <> '{}' then
        select jsonb_object_agg(r.gate, r.ordinality), array_agg(r.gate), array_agg(r.room), array_agg(r.burst), array_agg(false)
        into gate_index, gate_names, rooms, bursts, reserved
        from drydock._gate_rooms(gate_names, worker, at) with ordinality r;
    end if;

    admitted := '{}';
    for i in 1 .. coalesce(cardinality(ids), 0) loop
        concurrency := gate_index -> concurrency_gates[i];
        fairness := gate_index -> fairness_gates[i];
        rate := gate_index -> rate_gates[i];
        alone := gate_index -> alone_gates[i];
        -- A job that costs more than the bucket holds runs when it is full, and leaves a debt.
        full_gate := case
            when rooms[concurrency] < 1 then concurrency
            when rooms[fairness] < 1 then fairness
            when rooms[alone] < 1 or has_suspect and alone is not null then alone
            when reserved[rate] or rooms[rate] < least(costs[i], bursts[rate]) then rate
        end;
        if full_gate is not null then
            refused := array_append(refused, ids[i]);
            refused_at := array_append(refused_at, gate_names[full_gate]);
            reserved[full_gate] := true;
        elsif cardinality(admitted) < wanted and byte_budget > 0 then
            admitted := array_append(admitted, ids[i]);
            byte_budget := byte_budget - sizes[i];
            if concurrency is not null then rooms[concurrency] := rooms[concurrency] - 1; end if;
            if fairness is not null then rooms[fairness] := rooms[fairness] - 1; end if;
            has_suspect := has_suspect or alone is not null;
            if rate is not null then rooms[rate] := rooms[rate] - costs[i]; end if;
        end if;
    end loop;
    if admitted <> '{}' and array_remove(bursts, null) <> '{}' then
        insert into drydock.rate_bucket as b (gate, tokens, counted_at)
        select g.name, g.room, at from unnest(gate_names, rooms, bursts) g (name, room, burst) where g.burst is not null
        on conflict (gate) do update set tokens = excluded.tokens, counted_at = excluded.counted_at;
    end if;
end $$;
comment on function drydock._spend is
    'Goes through locked candidates in run order, admitting those that every gate has room for and taking their tokens.';

create or replace function drydock._admit(
    worker drydock.worker, lanes drydock.lane[], candidates bigint[], wanted integer, byte_budget bigint, token bigint,
    out admitted bigint[], out parked integer, out jobs json
)
language plpgsql as $$
declare
    unblocked bigint[];
    waiting record;
    decision record;
    throttled bigint[];
    throttled_at text[];
begin
    perform pg_advisory_xact_lock(drydock._lock_key('admission', ''));
    waiting := drydock._lock_throttled_jobs(worker.id, lanes, wanted,
        array(select distinct 'r:' || j.rate_key from drydock.live_job j where j.id = any(candidates) and j.rate_key is not null));
    candidates := candidates || waiting.ids;
    unblocked := drydock._set_aside_blocked(candidates);
    decision := drydock._spend(worker.id, lanes, unblocked, wanted, byte_budget);
    admitted := decision.admitted;
    if admitted <> '{}' then
        jobs := drydock._start(worker, admitted, token, lanes);
    end if;
    parked := cardinality(candidates) - cardinality(unblocked);

    if decision.refused is not null then
        select array_agg(r.id order by r.id), array_agg(r.gate order by r.id) into throttled, throttled_at
        from unnest(decision.refused, decision.refused_at) r (id, gate);
        -- A shard's job stays in its shard, where only the owner may start it.
        with moved as (
            update drydock.live_job j set state = 'throttled', gate = throttled_at[width_bucket(j.id, throttled)]
            where j.id = any(throttled) and j.state <> 'held'
                and j.gate is distinct from throttled_at[width_bucket(j.id, throttled)]
            returning 1
        )
        select parked + count(*) into parked from moved;
    end if;
    if waiting.gates <> '{}' or throttled is not null then
        perform drydock._reschedule_gates(waiting.gates || array(select distinct unnest(throttled_at)), throttled, worker.id);
    end if;
end $$;
comment on function drydock._admit is
    'Starts the candidates and throttled jobs that groups, children and limits allow. `parked` counts those set aside to wait.';
