-- The claim is tested here and not under WHEN, where it would keep the queue from changing those columns' types.
-- PostgreSQL sets each expression up anew in each transaction, so the usual path has few.
-- Each names the table, or a session would keep its plan after a column's type has changed, and then fail to see claims.
create or replace function <<gate>>.gate_<<number>>() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $body$
#variable_conflict use_column
declare
    _is_claim boolean;
    _queue text;
    _worker text;
    _expired text;
begin
    begin
        _is_claim := <<replanned>> and (<<claim>>);
        if _is_claim then
            -- Taking a job over does not stop its first handler.
            select (<<queue>>)::text, (<<worker>>)::text, <<taken_over>> into _queue, _worker, _expired
            from (select new.*) as job where <<replanned>>;
        elsif <<replanned>> and (<<expiry>>) then
            select (<<queue>>)::text, (<<id>>)::text into _queue, _expired
            from (select new.*) as job where <<replanned>>;
        else
            return new;
        end if;
    exception when syntax_error_or_access_rule_violation or data_exception or cardinality_violation then
        -- The queue is changing its table. That must go on working, and preflight refuses a shape that has changed.
        null;
    end;
    if not (case when _is_claim is not true then true
        when case when pg_try_advisory_xact_lock_shared(1146373972, hashtext('<<gate>>'))
            then current_setting('<<gate>>.free', true) = <<gate>>.moment(_worker) end then <<open>> is not null
        else <<gate>>.may_claim(_queue, _worker) end)
    then
        return null;
    elsif _expired is not null then
        insert into <<gate>>.expiries values (_expired, _queue, now());
    end if;
    return new;
end $body$;

create or replace trigger <<gate>> before update on <<table>>
    for each row <<unless_open>> execute function <<gate>>.gate_<<number>>();
