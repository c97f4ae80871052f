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
