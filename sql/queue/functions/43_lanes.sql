-- A lane is a queue and kind that a worker may claim. A narrow worker looks into each of its lanes. A wide one has too
-- many, so it lets the indexes say which of them hold a job.

create or replace function drydock._looks_needed(queues text[], kinds text[]) returns bigint
language sql immutable as $$
    select cardinality(queues)::bigint * (cardinality(kinds) + 5)
$$;
comment on function drydock._looks_needed is 'About how many index searches it takes to look into every lane and queue.';

create or replace function drydock._occupied(source text, queues text[], keys text[]) returns table (queue text, key text)
language plpgsql as $$
declare
    q integer := 1;
    k integer := 1;
    last_queue text;
begin
    queues := array(select unnest(queues) collate "C" order by 1);
    keys := array(select unnest(keys) collate "C" order by 1);
    last_queue := queues[cardinality(queues)];
    -- The index and the lists take turns to skip ahead to each other, so the shorter of the two bounds the searches.
    while q <= cardinality(queues) loop
        if source = 'ready' then
            select j.queue, j.kind into queue, key from drydock.live_job j
            where j.state = 'ready' and (j.queue, j.kind) >= (queues[q], keys[k]) and j.queue <= last_queue order by 1, 2 limit 1;
        elsif source = 'throttled' then
            select t.queue, t.kind into queue, key from drydock.throttled_lane t
            where (t.queue, t.kind) >= (queues[q], keys[k]) and t.queue <= last_queue order by 1, 2 limit 1;
        else
            select j.queue, j.state into queue, key from drydock.live_job j
            where j.state in ('scheduled', 'held') and (j.queue, j.state) >= (queues[q], keys[k]) and j.queue <= last_queue
            order by 1, 2 limit 1;
        end if;
        exit when not found;
        q := width_bucket(queue collate "C", queues);
        k := case when queues[q] = queue then width_bucket(key collate "C", keys) else cardinality(keys) end;
        if queues[q] = queue and keys[k] = key then
            return next;
        end if;
        q := q + k / cardinality(keys);
        k := k % cardinality(keys) + 1;
    end loop;
end $$;
comment on function drydock._occupied is
    'The pairs of a queue and a key that have a job. The keys of ready and throttled jobs are kinds; of resting ones, states.';

create or replace function drydock._queues_to_search(queues text[], resting text) returns text[]
language plpgsql as $$
begin
    if cardinality(queues) <= 16 then
        return queues;
    end if;
    return array(select o.queue from drydock._occupied('resting', queues, array[resting]) o);
end $$;
comment on function drydock._queues_to_search is 'Of many queues, those that have a scheduled, or a held, job. Of a few, all.';

create or replace function drydock._lanes(worker drydock.worker, queues text[], kinds text[], has_canary boolean)
returns drydock.lane[]
language plpgsql as $$
declare
    lanes drydock.lane[];
    queue text;
    kind text;
    fairness_path text;
begin
    foreach queue in array queues loop
        select l.path into fairness_path from drydock.limits l where l.scope = 'fairness' and l.key = queue;
        foreach kind in array kinds loop
            lanes := array_append(lanes, row(queue, kind, null, null, fairness_path)::drydock.lane);
        end loop;
    end loop;
    if has_canary then
        return drydock._with_canary_ranges(worker, lanes);
    end if;
    return lanes;
end $$;
comment on function drydock._lanes is 'The lane of each kind in each queue.';

create or replace function drydock._occupied_lanes(worker drydock.worker, queues text[], has_canary boolean)
returns drydock.lane[]
language plpgsql as $$
declare
    -- Ready ones first, so that a job which another claim throttles meanwhile is seen in one place or the other.
    lanes drydock.lane[] := array(
        select unnest(drydock._lanes(worker, array[o.queue], array_agg(distinct o.key), false))
        from unnest('{ready,throttled}'::text[]) s (source), drydock._occupied(s.source, queues, worker.kinds) o group by o.queue);
begin
    return case when has_canary and lanes <> '{}' then drydock._with_canary_ranges(worker, lanes) else lanes end;
end $$;
comment on function drydock._occupied_lanes is 'The lanes of a worker in these queues that have a ready or a throttled job.';
