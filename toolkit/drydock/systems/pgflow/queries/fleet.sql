-- The functions in dd_functions, with how long to wait where the database cannot tell, and their recent workers.
with fence as (
    select function_name, enabled, debounce, created_at, updated_at, last_invoked_at, is_process, scale,
        -- A heartbeat interval and a poll: the longest that a worker which is not busy goes unheard.
        2 * debounce as round_trip,
        -- A worker that is unheard for this long is dead, or is in a handler and reports before it polls.
        10 * debounce as silence,
        -- pgflow's own limit for a start to be answered.
        scale * interval '60s' as longest_start,
        -- How long a new worker must last to count as started.
        scale * interval '2s' as survival,
        -- pgflow never stops a handler. Supabase ends an instance 400 s after its start, and nothing ends a process.
        case when is_process then interval '1 day' else scale * interval '420s' end as lifetime,
        -- Up to 0.14.1, the last release without start_mode, a worker awaits its whole batch before a heartbeat.
        fields ->> 'start_mode' is null as awaits_batches,
        fields ->> 'invocation_status' as invocation_status, fields ->> 'invocation_error' as invocation_error
    from pgflow.worker_functions as function, to_jsonb(function) as fields,
        lateral (select fields ->> 'start_mode' is not distinct from 'process' as is_process,
            -- A debounce below the real worker's heartbeat can only be a stand-in's.
            case when debounce >= '5s' then 1 else extract(epoch from debounce)::float8 / 6 end as scale) as derived
    where function_name = any(:'dd_functions'::text[])
), worker as (
    select fence.*, worker_id, lower(queue_name) as queue, started_at, last_heartbeat_at as heard_at, deprecated_at,
        stopped_at,
        stopped_at is null and last_heartbeat_at > now() - round_trip as is_heard,
        stopped_at is null and last_heartbeat_at > now() - silence as is_present
    from fence join pgflow.workers using (function_name)
    where last_heartbeat_at > now() - interval '1 day'
        or worker_id in (select last_worker_id from pgflow.step_tasks where status = 'started')
)
