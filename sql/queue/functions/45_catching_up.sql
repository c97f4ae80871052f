-- What a claim does before it looks for jobs: it finds what has come due or free, and where its cursor should stand.

create or replace function drydock._next_due(queues text[], resting text) returns timestamptz
language plpgsql as $$
declare
    queue_name text;
    due timestamptz;
    earliest timestamptz;
begin
    foreach queue_name in array drydock._queues_to_search(queues, resting) loop
        select j.run_at into due from drydock.live_job j
        where j.state in ('scheduled', 'held') and j.queue = queue_name and j.state = resting order by j.run_at limit 1;
        earliest := least(earliest, due);
    end loop;
    return nullif(earliest, 'infinity');
end $$;
comment on function drydock._next_due is 'When the first scheduled, or first held, job of these queues is due.';

create or replace function drydock._calm_until(queues text[]) returns timestamptz
language plpgsql as $$
declare
    queue_name text;
    earliest timestamptz := 'infinity';
begin
    foreach queue_name in array queues loop
        select least(earliest,
            (select '-infinity'::timestamptz from drydock.nudge n order by n.id limit 1),
            (select '-infinity'::timestamptz from drydock.throttled_lane t where t.queue = queue_name limit 1),
            (select j.run_at from drydock.live_job j where j.queue = queue_name and j.state = 'scheduled' order by 1 limit 1),
            (select j.run_at from drydock.live_job j where j.queue = queue_name and j.state = 'held' order by 1 limit 1))
        into earliest;
    end loop;
    return earliest;
end $$;
comment on function drydock._calm_until is
    'Until when a claim can skip _rescan, shards and throttled jobs: nothing in these queues is due, noted or throttled.';

create or replace function drydock._make_due_jobs_ready(queues text[]) returns void
language plpgsql as $$
declare
    at timestamptz := clock_timestamp();
begin
    queues := drydock._queues_to_search(queues, 'scheduled');
    update drydock.live_job j set state = 'ready'
    where j.id = any(array(
        select due.id from unnest(queues) q (name), lateral (
            select s.id from drydock.live_job s where s.state = 'scheduled' and s.queue = q.name and s.run_at <= at
            order by s.run_at limit 1000 for update skip locked
        ) due));
    perform drydock._wake_queues(queues);
end $$;
comment on function drydock._make_due_jobs_ready is 'Moves a bounded number of due jobs into the ready index.';

create or replace function drydock._lately(at timestamptz) returns timestamptz
language sql stable as $$
    select at - interval '100 milliseconds'
$$;
comment on function drydock._lately is 'Where a cursor that has seen all the jobs stops, short of those that have yet to commit.';

create or replace function drydock._next_rescan(spent interval, was_slow boolean) returns timestamptz
language sql volatile as $$
    select case when spent > '5 milliseconds'
        then clock_timestamp() + case when was_slow then least(spent * 10, '10 seconds') else '0' end end
$$;
comment on function drydock._next_rescan is
    'While an old snapshot keeps dead index entries, searching from the front is slow, so rescans are spaced to take a tenth '
    'of the time. One slow search may only have lost the CPU, so that takes two in a row. Null if this one was quick.';

create or replace function drydock._rescan(
    inout lanes drydock.lane[], queues text[], inout position_ drydock.claim_cursor,
    worker drydock.worker default null, has_canary boolean default false, out next_due timestamptz, out more boolean
)
language plpgsql as $$
declare
    was_slow boolean := position_.rescan_at is not null;
    began timestamptz;
    spent interval;
    head record;
begin
    more := drydock._settle_if_free();
    began := clock_timestamp();
    next_due := drydock._next_due(queues, 'scheduled');
    spent := clock_timestamp() - began;
    if next_due <= began then
        perform drydock._make_due_jobs_ready(queues);
        next_due := drydock._next_due(queues, 'scheduled');
    end if;

    began := clock_timestamp();
    lanes := coalesce(lanes, drydock._occupied_lanes(worker, queues, has_canary));
    select first.* into head from unnest(lanes) l, lateral (
        select j.priority, j.run_at, j.id from drydock.live_job j
        where j.state = 'ready' and j.queue = l.queue and j.kind = l.kind and drydock._is_in_range(j, l.low, l.high)
        order by j.priority, j.run_at, j.id limit 1
    ) first order by 1, 2, 3 limit 1;
    if found then
        position_ := row(head.priority, head.run_at, head.id, null);
    elsif position_.id is null or (position_.priority, position_.id) = (-2147483648, 0) then
        position_ := row(0, drydock._lately(began), 0, null);
    end if;
    position_.rescan_at := drydock._next_rescan(spent + (clock_timestamp() - began), was_slow);
end $$;
comment on function drydock._rescan is
    'Brings due and freed jobs into the ready index, and moves the cursor to the first ready job. Finds the lanes if null.';

create or replace function drydock._next_gate_check(lanes drydock.lane[]) returns timestamptz
language plpgsql as $$
begin
    return nullif((
        select min(first.check_at) from unnest(lanes) l, lateral (
            select t.check_at from drydock.throttled_lane t where t.queue = l.queue and t.kind = l.kind
            order by t.check_at limit 1
        ) first), 'infinity');
end $$;
comment on function drydock._next_gate_check is 'When a gate with throttled jobs in these lanes may next have room.';
