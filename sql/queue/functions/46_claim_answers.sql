-- The two forms of a claim's answer: JSON, for any client, and a packed one that is quicker on both sides.

create or replace function drydock._as_claimed(j drydock.live_job)
returns table (
    id bigint, kind text, queue text, payload text, attempt integer, max_attempts integer, claim_number integer, extra json
)
language sql stable as $$
    select j.id, j.kind, j.queue, j.payload::text, j.attempt, j.max_attempts, j.claim_number,
        case when j.crashes > 0 or j.postponements > 0 or j.interruptions > 0 or j.tags is not null
            or j.workflow_run is not null or j.traceparent is not null
            or coalesce(j.parent_id, j.children, j.shard_id) is not null
        then json_strip_nulls(json_build_object(
            'tags', j.tags, 'group_key', j.group_key, 'traceparent', j.traceparent, 'tracestate', j.tracestate,
            'workflow_run', j.workflow_run, 'stage', j.stage, 'parent_id', j.parent_id, 'children', j.children,
            'shard_id', j.shard_id, 'crashes', nullif(j.crashes, 0), 'alone', nullif(j.crashes >= 2, false),
            'postponements', j.postponements, 'interruptions', nullif(j.interruptions, 0)))
        when j.group_key is not null then json_build_object('group_key', j.group_key)
        end
$$;
comment on function drydock._as_claimed is 'A job as a worker receives it.';

create or replace function drydock._describe_claim(ids bigint[]) returns json
language plpgsql as $$
begin
    return (
        select array_to_json(array_agg(c order by j.priority, j.run_at, j.id))
        from drydock.live_job j, drydock._as_claimed(j) c where j.id = any(ids));
end $$;
comment on function drydock._describe_claim is 'Claimed jobs as the JSON that a worker receives.';

create or replace function drydock.claim(
    worker uuid, max_jobs integer, cursor text default null,
    out state text, out token bigint, out jobs json, out next_cursor text, out wait double precision
)
language plpgsql as $$
declare
    claimed record := drydock._claim(worker, max_jobs, cursor);
begin
    state := claimed.state;
    token := claimed.token;
    next_cursor := claimed.next_cursor;
    wait := claimed.wait;
    if token is not null then
        jobs := drydock._describe_claim(claimed.ids);
    end if;
end $$;
comment on function drydock.claim is
    'Claims up to max_jobs for a registered worker, if its state is active. Returns that state, one token for all the '
    'jobs, the jobs as a JSON array (null if none), a cursor to pass next time (it may be null), and the seconds until more work is due.';

create or replace procedure drydock.claim_and_commit(
    worker uuid, max_jobs integer, cursor text,
    out state text, out token bigint, out jobs text, out next_cursor text, out wait double precision
)
language plpgsql as $$
declare
    claimed record;
begin
    if pg_catalog.current_setting('transaction_isolation') <> 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    claimed := drydock.claim(worker, max_jobs, cursor);
    commit;
    state := claimed.state;
    token := claimed.token;
    jobs := claimed.jobs;
    next_cursor := claimed.next_cursor;
    wait := claimed.wait;
end $$;
comment on procedure drydock.claim_and_commit is
    'As claim, but commits before it answers. A query commits only once its answer is sent, so a client that froze '
    'before reading a large one would keep the fence''s lock. Call it outside a transaction.';

create or replace function drydock.claim_packed(
    worker uuid, max_jobs integer, cursor text default null,
    out state text, out token bigint, out columns text, out payloads text, out next_cursor text, out wait double precision
)
language plpgsql as $$
declare
    claimed record := drydock._claim(worker, max_jobs, cursor);
    places tid[] := claimed.places;
begin
    state := claimed.state;
    token := claimed.token;
    next_cursor := claimed.next_cursor;
    wait := claimed.wait;
    if token is not null then
        select json_build_array(array_agg(c.id), array_agg(c.kind), array_agg(c.queue), array_agg(c.attempt),
            array_agg(c.max_attempts), array_agg(c.claim_number), array_agg(c.extra)), string_agg(c.payload, E'\x1e')
        into columns, payloads from (
            select c.* from drydock.live_job j, drydock._as_claimed(j) c where j.ctid = any(places)
            order by j.priority, j.run_at, j.id
        ) c;
    end if;
end $$;
comment on function drydock.claim_packed is
    'As claim, but spares escaping each payload. `columns` is a JSON array of arrays: the ids, kinds, queues, attempts, '
    'max_attempts, claim numbers and extras. `payloads` are joined by the character 0x1E, which JSON cannot contain.';

create or replace procedure drydock.claim_packed_and_commit(
    worker uuid, max_jobs integer, cursor text,
    out state text, out token bigint, out columns text, out payloads text, out next_cursor text, out wait double precision
)
language plpgsql as $$
declare
    claimed record;
begin
    if pg_catalog.current_setting('transaction_isolation') <> 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    claimed := drydock.claim_packed(worker, max_jobs, cursor);
    commit;
    state := claimed.state;
    token := claimed.token;
    columns := claimed.columns;
    payloads := claimed.payloads;
    next_cursor := claimed.next_cursor;
    wait := claimed.wait;
end $$;
comment on procedure drydock.claim_packed_and_commit is 'To claim_packed what claim_and_commit is to claim.';
