-- The parts of the next query that depend on the release and on the queues.
select coalesce(min(attname::text) filter (where attname = 'last_requeued_at'), 'null::timestamptz') as requeued_at,
    coalesce(min(attname::text) filter (where attname = 'permanently_stalled_at'), 'null::timestamptz') as stalled_at,
    -- A queue without a flow has no tasks: a message that was read may be in a handler. Older pgmq has no
    -- last_read_at, but a message stays hidden until vt, so it was read no later than that.
    -- A read locks the row first, which leaves a mark in xmax, and a retry does not. That is only a hint: a handler
    -- that extends its own time makes the same write.
    (select coalesce(string_agg(format($part$
        union all select 'message', format('message %%s of queue %%s %%smay be in a handler; it was enqueued', msg_id, %1$L,
                case when xmax::text = '0' then 'probably awaits a retry, but ' end),
            enqueued_at, null, %1$L, coalesce((to_jsonb(queued) ->> 'last_read_at')::timestamptz, vt), 0,
            read_ct > 1 or xmax::text = '0'
        from pgmq.%2$I as queued where read_ct > 0 $part$, name, 'q_' || name), ''), '')
    from pgmq.meta, lower(queue_name) as name
    where name in (select lower(queue_name) from pgflow.workers where function_name = any(:'dd_functions'::text[]))
        and name not in (select lower(coalesce(to_jsonb(step) ->> 'queue_name', flow_slug)) from pgflow.steps as step)
    ) as messages
from pg_catalog.pg_attribute where attrelid = 'pgflow.step_tasks'::regclass
