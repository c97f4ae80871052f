-- All that Drydock adds for one queue, but for the triggers on its tables. Installing again applies this again.
-- Only function bodies name the queue's columns, so nothing here stands in the way of the queue's own migrations.

create table if not exists <<gate>>.installation (
    only_row boolean primary key default true check (only_row),
    format integer not null default 1,
    name text not null,
    description text not null,
    queue_schema text not null,
    tables text[] not null,
    digest text not null,
    checksum text,
    fences bigint not null default 0
);

create table if not exists <<gate>>.settings (
    field text not null check (field in ('enabled', 'paused', 'retired')),
    name text not null,
    version text not null default '',
    value boolean not null,
    revision bigint not null default 0,
    changed_by text,
    changed_at timestamptz,
    reason text,
    primary key (field, name, version)
);

-- Sessions that have asked for jobs. Each writes only its own rows: one for its polls, and one for each worker.
create table if not exists <<gate>>.seen (
    pid integer not null,
    application_name text not null,
    function_name text not null,
    version text not null,
    worker text not null,
    queues text[] not null,
    first_at timestamptz not null,
    seen_at timestamptz not null,
    address inet default inet_client_addr(),
    primary key (pid, application_name, worker)
);
create index if not exists seen_first_at on <<gate>>.seen (first_at);

-- Jobs that the queue gave up waiting for, where their rows do not show it.
create table if not exists <<gate>>.expiries (id text, queue text, expired_at timestamptz not null);

-- A pooler may add " - HOST" to the name.
create or replace function <<gate>>.label() returns text[] language sql stable as $body$
    select coalesce(regexp_match(current_setting('application_name'),
        '^([A-Za-z0-9][A-Za-z0-9_.:/+-]*)@([A-Za-z0-9][A-Za-z0-9_.:@/+-]*)(?: - .*)?$'), '{default,unlabelled}')
$body$;

-- At most once a second for each session and worker. A poll names no queue, so it does not stand in for a claim.
create or replace function <<gate>>.note(claimant text, queue text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $body$
declare
    second text := current_setting('application_name') || date_trunc('second', statement_timestamp());
    noted text := coalesce(current_setting('<<gate>>.claimants', true), '');
begin
    if starts_with(noted, second) and (claimant is null or strpos(noted, '|' || claimant || '|') > 0) then
        return;
    end if;
    perform set_config('<<gate>>.polled', second, false), set_config('<<gate>>.claimants',
        concat(case when starts_with(noted, second) then noted else second end, '|' || claimant || '|'), false);
    perform <<gate>>.record_session(coalesce(claimant, ''), queue);
end $body$;

-- Neither waiting nor failing here may hold up a claim. A job whose worker is not known counts in every drain.
create or replace function <<gate>>.record_session(claimant text, queue text) returns void
language plpgsql set lock_timeout = '10ms' as $body$
declare
    is_new boolean;
begin
    insert into <<gate>>.seen
    select pg_backend_pid(), current_setting('application_name'), label[1], label[2], claimant,
        array_remove(array[queue], null), at, at
    from <<gate>>.label() as label, clock_timestamp() as at
    on conflict (pid, application_name, worker) do update set seen_at = excluded.seen_at,
        queues = case when seen.queues @> excluded.queues then seen.queues else excluded.queues || seen.queues[:99] end
    returning first_at = seen_at into is_new;
    -- The minute's first new row clears up. A serializable transaction that read the table could be failed by another.
    if is_new and current_setting('transaction_isolation') <> 'serializable' then
        perform <<gate>>.forget_old_sessions() where not exists (
            select from <<gate>>.seen where first_at >= date_trunc('minute', statement_timestamp()) offset 1);
    end if;
exception when others then
    null;
end $body$;

-- The last row of each label stays, so that a later rollout retires it.
create or replace function <<gate>>.forget_old_sessions() returns void language plpgsql as $body$
begin
    delete from <<gate>>.expiries where ctid = any(array(
        select ctid from <<gate>>.expiries where expired_at < now() - interval '2 days' for update skip locked));
    with old as (
        select ctid as place, (function_name, version, seen_at) in (
            select function_name, version, max(seen_at) from <<gate>>.seen group by 1, 2) as is_last
        from <<gate>>.seen where seen_at < greatest(now() - interval '1 hour', (
            select least(seen_at, now() - interval '2 minutes') from <<gate>>.seen order by seen_at desc offset 4999 limit 1))
        for update skip locked
    ), forgotten as (
        delete from <<gate>>.seen where ctid = any(array(select place from old where not is_last))
    )
    -- Its worker's id may have been used since, in a row that is gone.
    update <<gate>>.seen set worker = 'forgotten ' || seen_at
    where ctid = any(array(select place from old where is_last)) and not starts_with(worker, 'forgotten ');
exception when serialization_failure or lock_not_available or unique_violation then
    null;
end $body$;

-- Rises with every fence, and can be read without a query or a snapshot.
create sequence if not exists <<gate>>.fences;

-- While this stays the same, a session that was found free to claim still is. Read it under the lock.
create or replace function <<gate>>.moment(claimant text) returns text language sql as $body$
    select concat(pg_sequence_last_value('<<gate>>.fences'), '|', claimant, '|', current_setting('application_name'),
        date_trunc('second', statement_timestamp()))
$body$;

create or replace function <<gate>>.may_claim(queue text, claimant text) returns boolean
language plpgsql set lock_timeout = 0 as $body$
declare
    label text[] := <<gate>>.label();
    is_barred boolean;
begin
    -- Held until the claim commits. A fence takes it exclusively, and so waits for the claims under way.
    perform pg_advisory_xact_lock_shared(1146373972, hashtext('<<gate>>'));
    if current_setting('transaction_isolation') <> 'read committed' then
        begin
            perform from <<gate>>.installation for share;
            -- A snapshot from before the gate shows no setting. A dump of the schema alone also leaves no row.
            if not found and not exists (select from pg_catalog.pg_namespace where nspname = '<<gate>>') then
                return false;
            end if;
        exception when serialization_failure then
            -- A fence has gone up since this snapshot was taken. The worker asks again, with a new one.
            return false;
        end;
    end if;
    select bool_or(field <> 'paused' or (name = queue) is not false) into is_barred from <<gate>>.settings
    where value = (field <> 'enabled') and (field = 'paused' or name = label[1] and version in ('', label[2]));
    if is_barred is null then
        perform set_config('<<gate>>.free', <<gate>>.moment(claimant), false), <<open>>;
    end if;
    perform <<gate>>.note(coalesce(claimant, ''), queue);
    return is_barred is not true;
end $body$;

-- A poll that finds no job updates no row, so only a trigger on the statement sees it.
-- Every name has its schema, because setting search_path, or a WHEN clause, would cost each update more than the rest.
create or replace function <<gate>>.note_poll() returns trigger language plpgsql security definer as $body$
begin
    if (case when pg_catalog.texteq(pg_catalog.current_setting('<<gate>>.polled', true), pg_catalog.concat(
            pg_catalog.current_setting('application_name'), pg_catalog.date_trunc('second', pg_catalog.statement_timestamp())))
        then false else pg_catalog.texticregexeq(pg_catalog.current_query(), <<poll_literal>>) end)
    then
        perform <<gate>>.note(null, null) where not pg_catalog.starts_with(pg_catalog.current_setting('application_name'), 'drydock ');
    end if;
    return null;
end $body$;

create or replace function <<gate>>.wake() returns void language plpgsql set search_path = <<path>> as $body$
begin
    execute <<wake_literal>>;
end $body$;

-- Waits for the claims under way, and holds up new ones until the transaction ends. So neither may last.
create or replace function <<gate>>.hold_claims() returns void language plpgsql as $body$
declare
    patience text := coalesce(nullif(current_setting('lock_timeout'), '0'), '5s');
    began timestamptz := clock_timestamp();
begin
    perform set_config('lock_timeout', patience, true), set_config('idle_in_transaction_session_timeout',
        coalesce(nullif(current_setting('idle_in_transaction_session_timeout'), '0'), '20s'), true);
    perform pg_advisory_xact_lock(1146373972, hashtext('<<gate>>'));
    perform nextval('<<gate>>.fences');
    -- A claim whose snapshot is older than this learns of it when it locks the row.
    update <<gate>>.installation set fences = fences + 1;
exception when lock_not_available then
    raise exception 'A claim has not committed within %, so nothing was changed and claims go on', patience
        using errcode = 'object_in_use', hint = 'A worker is frozen, or runs a job inside its claim. Let it end, or end it, and try again.' || coalesce((
            select string_agg(format(e'\nselect pg_terminate_backend(%s);  -- %s', pid, application_name), '')
            from pg_catalog.pg_locks join pg_catalog.pg_stat_activity using (pid)
            where (locktype, classid, objid) = ('advisory', 1146373972, hashtext('<<gate>>')::oid)
                and granted and datname = current_database() and (xact_start > began) is not true), '');
end $body$;

create or replace function <<gate>>.stamp() returns trigger language plpgsql as $body$
begin
    if tg_op = 'INSERT' and new.value = (new.field = 'enabled') then
        return new;
    end if;
    -- These come before the lock, under which nothing may wait for a worker. A notification is sent at the commit.
    perform <<gate>>.forget_old_sessions();
    begin
        perform <<gate>>.wake();
    exception when others then
        raise warning 'The workers could not be woken, and go on at their next poll: %', sqlerrm;
    end;
    perform <<gate>>.hold_claims() where new.value = (new.field <> 'enabled');
    -- Whoever raised a fence acts on it next, so a crash must not take it down again.
    perform set_config('synchronous_commit', 'on', true) where current_setting('synchronous_commit') = 'off';
    -- set() passes revision -1 to vouch for changed_by and reason. Any other write keeps only what it changed itself.
    if tg_op = 'UPDATE' and new.revision <> -1 then
        new.changed_by := nullif(new.changed_by, old.changed_by);
        new.reason := nullif(new.reason, old.reason);
    end if;
    new.changed_by := coalesce(new.changed_by, session_user);
    new.changed_at := clock_timestamp();
    new.revision := coalesce(old.revision, 0) + 1;
    return new;
end $body$;

create or replace trigger stamp before insert or update on <<gate>>.settings
    for each row execute function <<gate>>.stamp();

create or replace function <<gate>>.checksum() returns text language sql stable as $body$
    select encode(sha256(convert_to(string_agg(concat(proname, prosrc, prosecdef), '' order by proname), 'UTF8')), 'hex')
    from pg_catalog.pg_proc where pronamespace = '<<gate>>'::regnamespace
$body$;

-- Why a fence would not hold.
create or replace function <<gate>>.faults() returns table (fault text) language sql stable rows 1 set jit = off as $body$
    select format('the table %s no longer exists', gated)
    from <<gate>>.installation, unnest(tables) as gated where to_regclass(gated) is null
    union all
    select format('the trigger <<gate>> on %s has been %s', part, case when tgname is null then 'dropped' else 'disabled' end)
    from <<gate>>.installation, unnest(tables) as gated,
        lateral (select to_regclass(gated) union select relid from pg_partition_tree(to_regclass(gated))) as parts (part)
        left join pg_catalog.pg_trigger on (tgrelid, tgname) = (part, '<<gate>>')
    where part is not null and (tgenabled in ('O', 'A')) is not true
    union all
    select 'a function in the schema <<gate>> has been changed' from <<gate>>.installation where checksum <> <<gate>>.checksum()
    union all
    select 'the trigger stamp on <<gate>>.settings has been dropped or disabled' where not exists (
        select from pg_catalog.pg_trigger
        where (tgrelid, tgname) = ('<<gate>>.settings'::regclass, 'stamp') and tgenabled in ('O', 'A'))
$body$;

create or replace function <<gate>>.set(
    field text, name text, version text, value boolean, actor text default null, reason text default null
) returns void language plpgsql as $body$
#variable_conflict use_variable
begin
    if value = (field <> 'enabled') and exists (select from <<gate>>.faults()) then
        raise exception 'That would stop no claim, because %', (select min(fault) from <<gate>>.faults())
            using hint = <<install_literal>>;
    end if;
    insert into <<gate>>.settings (field, name, version, value) values (field, name, version, field = 'enabled')
    on conflict do nothing;
    update <<gate>>.settings as setting set value = value, revision = -1, changed_by = actor, reason = reason
    where (setting.field, setting.name, setting.version) = (field, name, version);
end $body$;

create or replace view <<gate>>.functions as
select name as function_name, coalesce(value, true) as enabled, coalesce(revision, 0) as revision, changed_by, changed_at, reason
from (select 'default' union select function_name from <<gate>>.seen
    union select name from <<gate>>.settings where field <> 'paused') as known (name)
    left join (select * from <<gate>>.settings where field = 'enabled') as setting using (name);

create or replace view <<gate>>.queues as
select name as queue, value as paused, revision, changed_by, changed_at, reason from <<gate>>.settings where field = 'paused';

create or replace view <<gate>>.versions as
select function_name, version, coalesce(value, false) as retired, null::float8 as share, last_started_at, created_at,
    '{}'::text[] as kinds, '{}'::text[] as queues, coalesce(revision, 0) as revision, changed_by, changed_at, reason
from (select function_name, version, max(seen_at) as last_started_at, min(first_at) as created_at
    from <<gate>>.seen group by 1, 2) as seen
    full join (select name as function_name, * from <<gate>>.settings where field = 'retired') as setting
    using (function_name, version);

-- A pool closes the connections of a busy worker. Its listener, which is as old and on the same host, stands for them.
create or replace view <<gate>>.sessions as
with listeners as materialized (
    select application_name, client_addr, backend_start from pg_catalog.pg_stat_activity
    where datname = current_database() and query ~* <<listener_literal>>)
select seen.*, connected_since, connected_since is not null as is_connected
from <<gate>>.seen, least(
    case when (pid, application_name) in (select pid, application_name from pg_catalog.pg_stat_activity) then first_at end,
    (select min(backend_start) from listeners where application_name = seen.application_name
        and client_addr is not distinct from address and backend_start < first_at + interval '1 second')) as connected_since;

-- A row for each label. Neither a pool of connections nor a pooler lets processes be counted.
create or replace view <<gate>>.labels as
select function_name, version, min(first_at) as started_at, max(seen_at) as heartbeat_at,
    case when retired then 'retired' when enabled then 'active' else 'fenced' end as state,
    bool_or(seen_at > statement_timestamp() - case when is_connected then interval '2 minutes' else '2 seconds' end) as present,
    coalesce(array_agg(distinct queue) filter (where queue is not null), '{}') as queues
from <<gate>>.sessions left join unnest(queues) as queue on true
    join (select function_name, version, retired from <<gate>>.versions) as versions using (function_name, version)
    join <<gate>>.functions using (function_name)
group by function_name, version, retired, enabled;
