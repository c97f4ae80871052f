-- The claim is tested here and not under WHEN, where it would keep the queue from changing those columns' types.
create or replace function <<gate>>.gate_<<number>>() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $body$
#variable_conflict use_column
declare
    _is_claim boolean;
    _is_expiry boolean;
    _id text;
    _queue text;
    _worker text;
begin
    begin
        _is_claim := (<<claim>>);
        if _is_claim then
            select (<<queue>>)::text, (<<worker>>)::text into _queue, _worker from (select new.*) as job;
            -- Taking a job over does not stop its first handler.
            _is_expiry := (select (<<was_running>>) from (select old.*) as job);
        else
            _is_expiry := (<<expiry>>);
        end if;
        if _is_expiry then
            select (<<id>>)::text, (<<queue>>)::text into _id, _queue from (select new.*) as job;
        end if;
    exception when syntax_error_or_access_rule_violation or data_exception or cardinality_violation then
        -- The queue is changing its table. That must go on working, and preflight refuses a shape that has changed.
        null;
    end;
    if _is_claim and not <<gate>>.may_claim(_queue, _worker) then
        return null;
    elsif _id is not null then
        insert into <<gate>>.expiries values (_id, _queue, now());
    end if;
    return new;
end $body$;

create or replace trigger <<gate>> before update on <<table>>
    for each row when (current_setting('<<gate>>.open', true) is distinct from 'yes')
    execute function <<gate>>.gate_<<number>>();
