create or replace function drydock._reopen_gates() returns trigger
language plpgsql as $$
begin
    if drydock._is_copying() or tg_op = 'DELETE' and old.declared is null and old.override is null then
        return null;
    end if;
    insert into drydock.nudge (all_gates) values (true);
    perform drydock._wake_queues(array(select distinct t.queue from drydock.throttled_lane t));
    return null;
end $$;
comment on function drydock._reopen_gates is 'After a limit changes, asks the next claim to check every throttled job again.';

create or replace function drydock._rekey_fairness() returns trigger
language plpgsql as $$
begin
    if drydock._is_copying() then
        return null;
    end if;
    perform drydock._require_fresh_snapshots(), drydock._fence('queue', new.key);
    update drydock.live_job j set fairness_key = drydock._fairness_key(j.queue, j.payload, new.path)
    where j.id = any(array(
        select r.id from drydock.live_job r where r.state = 'running' and r.queue = new.key for update skip locked));
    return null;
end $$;
comment on function drydock._rekey_fairness is 'Makes the jobs already running count towards a new fairness path.';

create or replace trigger stamp before insert or update of override, override_burst, revision, changed_by, changed_at, reason
    on drydock.limits for each row execute function drydock._stamp();
create or replace trigger reopen after insert or update or delete on drydock.limits
    for each row execute function drydock._reopen_gates();
create or replace trigger rekey after insert or update of path on drydock.limits
    for each row when (new.scope = 'fairness') execute function drydock._rekey_fairness();

create or replace function drydock._check_limit(key text, amount double precision, burst double precision) returns void
language plpgsql as $$
begin
    if key is null or length(key) not between 1 and 255 then
        perform drydock._refuse('A limit''s key needs 1 to 255 characters.', 'Give a whole key, or its part before the first colon.');
    elsif amount not between 0 and 1e12 or burst not between 1e-6 and 1e12 then
        perform drydock._refuse(format('The limit for %L is out of range.', key),
            'Use an amount of 0 to 1e12, and a burst above 0.');
    end if;
end $$;
comment on function drydock._check_limit is 'Refuses a malformed limit.';

create or replace function drydock._declare_limit(
    scope text, key text, amount double precision, burst double precision, path text
) returns void
language plpgsql as $$
#variable_conflict use_variable
begin
    perform drydock._check_limit(key, amount, burst);
    -- Every worker declares at each start, so an unchanged limit must cost no lock.
    if not exists (
        select from drydock.limits l where l.scope = scope and l.key = key
            and (l.declared, l.declared_burst, l.path) is not distinct from (amount, burst, path))
    then
        insert into drydock.limits (scope, key, declared, declared_burst, path) values (scope, key, amount, burst, path)
        on conflict on constraint limits_pkey do update set declared = amount, declared_burst = burst, path = path;
    end if;
end $$;
comment on function drydock._declare_limit is 'Stores what code declares, leaving any override alone.';

create or replace function drydock._per_second(tokens double precision, per interval) returns double precision
language plpgsql as $$
begin
    if (per > '0') is not true then
        perform drydock._refuse('A rate''s period must be longer than zero.', 'Pass an interval such as ''1 minute''.');
    end if;
    return tokens / date_part('epoch', per);
end $$;
comment on function drydock._per_second is 'A rate in tokens a second.';

create or replace function drydock.declare_concurrency_limit(key text, max_running integer) returns void
language sql as $$
    select drydock._declare_limit('concurrency', key, max_running, null, null)
$$;
comment on function drydock.declare_concurrency_limit is
    'Caps the running jobs of a concurrency_key, or of each key that starts with it and a colon. Null withdraws the cap.';

create or replace function drydock.declare_rate_limit(
    key text, tokens double precision, per interval default '1 second', burst double precision default null
) returns void
language sql as $$
    select drydock._declare_limit('rate', key, drydock._per_second(tokens, per), coalesce(burst, nullif(tokens, 0)), null)
$$;
comment on function drydock.declare_rate_limit is
    'Gives a rate_key, or each key that starts with it and a colon, a bucket of `burst` tokens (by default `tokens`) that '
    'refills at `tokens` each `per`. Every claim takes the job''s rate_cost. Null tokens withdraws the limit.';

create or replace function drydock.declare_fairness(queue text, path text, max_running integer) returns void
language plpgsql as $$
begin
    perform drydock._check_name('queue name', queue);
    if path is null or length(path) > 255 or path !~ '^[^.]+(\.[^.]+)*$' then
        perform drydock._refuse(format('%L is not a dotted path.', left(path, 260)), 'Write it like: customer.id');
    end if;
    perform drydock._declare_limit('fairness', queue, max_running, null, path);
end $$;
comment on function drydock.declare_fairness is
    'Caps a queue''s running jobs for each value at a dotted payload path. Jobs without that value are not capped.';

create or replace function drydock.override_limit(
    scope text, key text, amount double precision, per interval default '1 second', burst double precision default null,
    actor text default null, reason text default null
) returns bigint
language plpgsql as $$
#variable_conflict use_variable
declare
    path text := (select l.path from drydock.limits l where l.scope = scope and l.key = key);
    new_revision bigint;
begin
    if (scope in ('concurrency', 'rate', 'fairness')) is not true then
        perform drydock._refuse(format('%L is not a kind of limit.', scope), 'Use concurrency, rate or fairness.');
    elsif scope = 'fairness' and path is null then
        perform drydock._refuse(format('The queue %L has no fairness path.', key), 'Declare one with drydock.declare_fairness.');
    end if;
    burst := case when scope = 'rate' and amount is not null then coalesce(burst, nullif(amount, 0)) end;
    amount := case when scope = 'rate' then drydock._per_second(amount, per) else amount end;
    perform drydock._check_limit(key, amount, burst);
    insert into drydock.limits as l (scope, key, override, override_burst, path, changed_by, reason)
    values (scope, key, amount, burst, path, actor, reason)
    on conflict on constraint limits_pkey do update
    set override = amount, override_burst = burst, revision = 0, changed_by = actor, reason = reason
    returning l.revision into new_revision;
    return new_revision;
end $$;
comment on function drydock.override_limit is
    'Sets an operator''s limit, which wins over whatever code declares until a null amount clears it. The scope is '
    'concurrency, rate or fairness; `per` and `burst` are for rates. Returns the new revision.';
