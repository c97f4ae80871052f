-- Who may execute these three is the record of who was granted what. It follows renames, DROP OWNED and pg_dump.
do $$
declare
    access text;
    marker text;
begin
    foreach access in array array['producer', 'worker', 'operator'] loop
        marker := format('drydock._%s_access()', access);
        if to_regprocedure(marker) is null then
            execute format('create function %s returns void language sql as %L', marker, '');
            -- Default privileges must not pass for grants.
            execute format('revoke all on function %s from %s', marker, concat_ws(', ', 'public', (
                select string_agg(a.grantee::regrole::text, ', ') from pg_catalog.pg_proc p, aclexplode(p.proacl) a
                where p.oid = to_regprocedure(marker) and a.grantee not in (0, p.proowner))));
        end if;
        execute format('create or replace function %s returns void language sql as %L', marker, '');
        execute format('comment on function %s is %L', marker, format('Marks the roles that have %s access.', access));
    end loop;
end $$;

create or replace function drydock.grant_access(role name, access text) returns void
language plpgsql as $$
declare
    allowed text[] := array['enqueue', 'enqueue_many', 'enqueue_batch', 'enqueue_variants', 'enqueue_job', 'enqueue_lines',
        'create_shard', 'schedule_in_shard'];
    signature regprocedure;
begin
    if (access in ('producer', 'worker', 'operator')) is not true then
        perform drydock._refuse(format('%L is not a kind of access.', access), 'Use producer, worker or operator.');
    elsif not exists (select from pg_roles r where r.rolname = role) then
        perform drydock._refuse(format('There is no role named %L.', role), 'Create it first, with CREATE ROLE.');
    end if;
    execute format('grant usage on schema drydock to %I', role);
    execute format('grant select on drydock.schema_version, drydock.settings to %I', role);
    execute format('grant execute on function drydock.%I to %I', '_' || access || '_access', role);

    if access <> 'producer' then
        execute format('grant select on all tables in schema drydock to %I', role);
        allowed := allowed || array[
            'register_worker', 'heartbeat', 'stop_worker', 'worker_died', 'reserve_worker_starts', 'claim', 'complete',
            'complete_many', 'fail', 'defer', 'suspend', 'retry_later', 'reschedule', 'touch', 'release', 'release_unheld',
            'child_results', 'wake_job', 'maintain', 'rescue', 'prune_expired', 'settle', 'list_jobs', 'queue_counts',
            'declare_concurrency_limit', 'declare_rate_limit', 'declare_fairness', 'declare_schedule', 'due_schedules',
            'fire_schedule', 'acquire_shard', 'release_shard', 'due_in_shard', 'start_shard_attempt', 'remove_from_shard',
            'close_shard', 'list_shards', 'cancel_worker_start', 'end_claims', 'complete_or_raise',
            'claim_packed', 'claim_packed_and_commit', 'rescue_jobs',
            'claim_and_commit', 'report_trouble', 'defer_until', 'retry_at', 'child_results_after', 'job_errors'];
    end if;
    for signature in
        select p.oid from pg_proc p
        where p.pronamespace = 'drydock'::regnamespace and p.proname not like '\_%' and p.proname <> 'grant_access'
            and (access = 'operator' or p.proname = any(allowed))
    loop
        execute format('grant execute on routine %s to %I', signature, role);
    end loop;

    if access = 'operator' then
        execute format('grant insert, update, delete on drydock.worker_functions, drydock.function_versions, '
            'drydock.queues, drydock.limits, drydock.schedules to %I', role);
        execute format('grant update on drydock.settings to %I', role);
        execute format('grant select on all sequences in schema drydock to %I', role);
        if pg_has_role((select n.nspowner from pg_namespace n where n.nspname = 'drydock_ops'), 'usage') then
            execute format($grants$
                grant usage on schema drydock_ops to %1$I;
                grant select, insert, update, delete on all tables in schema drydock_ops to %1$I;
                grant usage, select on all sequences in schema drydock_ops to %1$I;
                grant execute on all functions in schema drydock_ops to %1$I;
                alter default privileges in schema drydock_ops grant select, insert, update, delete on tables to %1$I;
                alter default privileges in schema drydock_ops grant usage, select on sequences to %1$I;
                alter default privileges in schema drydock_ops grant execute on functions to %1$I
            $grants$, role);
        end if;
    end if;
end $$;
comment on function drydock.grant_access is
    'For the schema''s owner. A producer can only enqueue; a worker can also run and read jobs; an operator can do '
    'everything, runbooks included. Upgrades keep the grants and extend them to new functions.';

do $$
declare
    fn record;
begin
    for fn in
        select p.oid::regprocedure as signature, p.proname, p.provolatile from pg_catalog.pg_proc p
        where p.pronamespace = 'drydock'::regnamespace and (p.proname not like '\_%' or p.prorettype = 'trigger'::regtype)
            and p.prokind = 'f' -- A procedure with these options could not commit.
    loop
        execute format('alter function %s security definer set search_path = pg_catalog, pg_temp set jit = off '
            'set standard_conforming_strings = on', fn.signature);
        -- A queue's tables swing between empty and huge faster than their statistics, and a plan made for the one is
        -- kept for the other. So functions that write use indexes alone. Reports are planned afresh for each call.
        execute format(case when fn.provolatile = 'v'
            then 'alter function %s set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan'
            else 'alter function %s set plan_cache_mode = force_custom_plan' end, fn.signature);
    end loop;

    -- The fence is a trigger, and session_replication_role = replica would skip it.
    for fn in
        select t.tgrelid::regclass as on_table, t.tgname from pg_catalog.pg_trigger t join pg_catalog.pg_proc p on p.oid = t.tgfoid
        where p.pronamespace = 'drydock'::regnamespace and t.tgenabled = 'O'
    loop
        execute format('alter table %s enable always trigger %I', fn.on_table, fn.tgname);
    end loop;

    -- A grant by hand on all functions takes in the marks too. Only a real grant leaves these other traces.
    for fn in
        select p.oid::regprocedure as marker, a.grantee::regrole as grantee
        from pg_catalog.pg_proc p, aclexplode(p.proacl) a
        where p.pronamespace = 'drydock'::regnamespace and p.proname ~ '^_(producer|worker|operator)_access$'
            and a.grantee not in (0, p.proowner) and a.grantee in (
                select i.grantee from pg_catalog.pg_proc r, aclexplode(r.proacl) i
                where r.pronamespace = p.pronamespace and r.proname = '_refuse')
            and not (has_schema_privilege(a.grantee, 'drydock', 'usage') and case p.proname
                when '_producer_access' then has_table_privilege(a.grantee, 'drydock.schema_version', 'select')
                when '_worker_access' then has_table_privilege(a.grantee, 'drydock.live_job', 'select')
                else has_table_privilege(a.grantee, 'drydock.settings', 'update') and a.grantee in (
                    select o.grantee from pg_catalog.pg_default_acl d, aclexplode(d.defaclacl) o where d.defaclobjtype = 'f')
            end)
    loop
        execute format('revoke all on function %s from %s cascade', fn.marker, fn.grantee);
    end loop;

    revoke execute on all routines in schema drydock from public;
    for fn in
        select r.rolname, split_part(p.proname, '_', 2) as access
        from pg_catalog.pg_proc p, aclexplode(p.proacl) a, pg_catalog.pg_roles r
        where p.pronamespace = 'drydock'::regnamespace and r.oid = a.grantee and r.oid <> p.proowner
            and p.proname in ('_producer_access', '_worker_access', '_operator_access')
    loop
        perform drydock.grant_access(fn.rolname, fn.access);
    end loop;
end $$;
