create or replace function drydock._group_head(key text) returns bigint
language plpgsql stable as $$
begin
    return (
        select j.id from drydock.live_job j where j.group_key = key and j.group_position is not null
        order by j.group_position limit 1);
end $$;
comment on function drydock._group_head is 'The only job of a group that may run: its holder, or else its oldest.';

create or replace function drydock._nudge(groups text[], gates text[], parents bigint[], queues text[]) returns void
language plpgsql as $$
begin
    groups := nullif(array_remove(groups, null), '{}');
    gates := nullif(array_remove(gates, null), '{}');
    parents := nullif(array_remove(parents, null), '{}');
    if num_nonnulls(groups, gates, parents) > 0 then
        insert into drydock.nudge (groups, gates, parents) values (groups, gates, parents);
        perform drydock._wake_queues(queues);
    end if;
end $$;
comment on function drydock._nudge is 'Asks the next claim to look again at these groups, gates and parents.';

create or replace function drydock._release_parents(parents bigint[], out groups text[], out queues text[])
language plpgsql as $$
declare
    free bigint[];
    locked bigint[];
begin
    free := array(
        select p.id from drydock.live_job p where p.id = any(parents) and p.state = 'waiting'
            and (select c.id from drydock.live_job c where c.parent_id = p.id limit 1) is null);
    locked := array(select j.id from drydock.live_job j where j.id = any(free) and j.state = 'waiting' for update skip locked);
    with released as (
        update drydock.live_job j
        set state = case when j.group_key is null then drydock._resting_state(j.run_at, null) else 'grouped' end,
            group_position = drydock._back_of_group(j.group_key), updated_at = clock_timestamp()
        where j.id = any(locked) returning j.group_key, j.queue
    )
    select array_agg(r.group_key), array_agg(r.queue) into groups, queues from released r;
    perform drydock._nudge(null, null, array(select unnest(free) except select unnest(locked)), null);
end $$;
comment on function drydock._release_parents is 'Lets the parents whose children have all finished run, or join their groups.';

create or replace function drydock._advance_groups(groups text[]) returns text[]
language plpgsql as $$
declare
    queues text[];
    missed text[];
begin
    -- Each head becomes its group's holder here, under the admission lock, and can then be claimed like a plain job.
    -- Within one statement a ctid is safe, and spares two index searches. A head that changed meanwhile is missed.
    with heads as materialized (
        select head.ctid as place, g.key from (select distinct unnest(groups) collate "C" order by 1) g (key), lateral (
            select j.ctid, j.state from drydock.live_job j where j.group_key = g.key and j.group_position is not null
            order by j.group_position limit 1
        ) head where head.state = 'grouped'
    ), freed as (
        update drydock.live_job j set state = drydock._resting_state(j.run_at, null), group_position = 0
        where j.ctid = any(array(
            select l.ctid from drydock.live_job l where l.ctid = any(array(select h.place from heads h))
            for update skip locked))
        returning j.queue, j.group_key
    )
    select array(select f.queue from freed f group by 1), case when (select count(*) from freed) < (select count(*) from heads)
        then array(select h.key from heads h except select f.group_key from freed f) end
    into queues, missed;
    if missed is not null then
        perform drydock._nudge(missed, null, null, null);
    end if;
    return nullif(queues, '{}');
end $$;
comment on function drydock._advance_groups is 'Makes each group''s head claimable, and returns their queues.';

create or replace function drydock._let_go(parents bigint[], groups text[]) returns text[]
language plpgsql as $$
declare
    total integer := cardinality(parents) + cardinality(groups);
    half_parents integer := least(cardinality(parents), total / 2);
    half_groups integer := total / 2 - half_parents;
    released record;
begin
    if parents = '{}' then
        return drydock._advance_groups(groups);
    end if;
    released := drydock._release_parents(parents);
    return released.queues || drydock._advance_groups(groups || released.groups);
-- Every claim comes through here, so one row must not fail it.
exception when integrity_constraint_violation or data_exception or plpgsql_error or data_corrupted then
    if total = 1 then
        raise warning 'Settling has passed over %: %', coalesce('job ' || parents[1], 'the group ' || groups[1]), sqlerrm;
        perform drydock._nudge(groups, null, parents, null);
        return null;
    end if;
    return drydock._let_go(parents[:half_parents], groups[:half_groups])
        || drydock._let_go(parents[half_parents + 1:], groups[half_groups + 1:]);
end $$;
comment on function drydock._let_go is
    'Releases parents and advances groups, and returns their queues. One that cannot be changed is left for the next call.';

create or replace function drydock._settle(first_id bigint default 0, last_id bigint default 9223372036854775807)
returns boolean
language plpgsql as $$
declare
    note drydock.nudge;
    groups text[] := '{}';
    gates text[];
    parents bigint[] := '{}';
    all_gates boolean := false;
    seen bigint[];
    queues text[];
    more boolean := false;
begin
    for note in select * from drydock.nudge n where n.id between first_id and last_id order by n.id limit 1000 loop
        seen := array_append(seen, note.id);
        groups := groups || note.groups;
        gates := gates || note.gates;
        parents := parents || note.parents;
        all_gates := all_gates or note.all_gates;
        more := cardinality(seen) = 1000 or cardinality(groups) > 2000;
        exit when more;
    end loop;
    if seen is null then
        return false;
    end if;
    delete from drydock.nudge n where n.id = any(seen);

    if parents <> '{}' or groups <> '{}' then
        queues := drydock._let_go(parents, groups);
    end if;
    if all_gates then
        gates := array(select t.gate from drydock.throttled_lane t);
    end if;
    if gates is not null then
        with opened as (
            update drydock.throttled_lane t set check_at = clock_timestamp()
            where t.gate = any(gates) and t.check_at > clock_timestamp() returning t.queue
        )
        select queues || array_agg(o.queue) into queues from opened o;
    end if;
    perform drydock._wake_queues(queues);
    return more;
end $$;
comment on function drydock._settle is
    'Acts on a bounded number of nudges, and says whether more remain. The caller holds the admission lock.';

create or replace function drydock._settle_if_free(first_id bigint default 0, last_id bigint default 9223372036854775807)
returns boolean
language plpgsql as $$
begin
    perform from drydock.nudge n where n.id between first_id and last_id order by n.id limit 1;
    if not found then
        return false;
    end if;
    return case when pg_try_advisory_xact_lock(drydock._lock_key('admission', ''))
        then drydock._settle(first_id, last_id) else true end;
end $$;
comment on function drydock._settle_if_free is 'Settles, unless there is no nudge or someone else holds the admission lock.';

create or replace function drydock._settle_latest(out freed bigint[], out more boolean)
language plpgsql as $$
declare
    first_id bigint := (select s.last_value - 200 from drydock.nudge_id_seq s);
    last_id bigint;
    groups text[];
    parents bigint[];
begin
    select max(named.id), array_agg(named.group_key), array_agg(named.parent) into last_id, groups, parents from (
        select n.id, unnest(coalesce(n.groups, '{null}')), unnest(n.parents) from drydock.nudge n
        where n.id >= first_id order by n.id limit 4000
    ) named (id, group_key, parent);
    if last_id is not null then
        -- A nudge that has committed since is left for the next claim, which will know what it names.
        more := drydock._settle_if_free(first_id, last_id);
        freed := array_remove(parents || array(select drydock._group_head(g.key) from unnest(groups) g (key) group by g.key), null);
    end if;
end $$;
comment on function drydock._settle_latest is
    'Settles the newest nudges, without a walk over the dead index entries of older ones. Returns the jobs that may be free.';

create or replace function drydock.settle() returns boolean
language plpgsql as $$
begin
    perform drydock._require_fresh_snapshots();
    return drydock._settle_if_free();
end $$;
comment on function drydock.settle is
    'Advances the groups, trees and limits that finished jobs have freed, and says whether more remains to do. Every '
    'claim does this; call it to bring statuses up to date while no worker runs.';

create or replace function drydock.child_results(id bigint)
returns table (child_id bigint, kind text, status text, result json, error text)
language sql stable as $$
    select c.child_id, c.kind, c.status, c.result, c.error from drydock.child_result c
    where c.parent_id = child_results.id order by c.child_id
$$;
comment on function drydock.child_results is 'How a job''s finished children ended, in the order they were enqueued.';

create or replace function drydock.child_results_after(id bigint, after_id bigint, max_bytes integer)
returns table (child_id bigint, kind text, status text, result json, error text)
language plpgsql stable as $$
declare
    bytes bigint := 0;
begin
    for child_id, kind, status, result, error in
        select c.child_id, c.kind, c.status, c.result, c.error from drydock.child_result c
        where c.parent_id = child_results_after.id and c.child_id > coalesce(after_id, 0) order by c.child_id
    loop
        return next;
        bytes := bytes + coalesce(octet_length(result::text), 0) + coalesce(octet_length(error), 0);
        exit when bytes >= max_bytes;
    end loop;
end $$;
comment on function drydock.child_results_after is
    'A page of child_results, which ends once the results reach max_bytes. Pass null, then the last child_id, as after_id.';
