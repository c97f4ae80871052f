-- The stamp is taken again after any wait for the row, so a later heartbeat is exactly one that saw it. Silent workers
-- are included: one that is only slow must find itself deprecated when it reports.
with told as (
    update pgflow.workers set deprecated_at = clock_timestamp()
    where function_name = any(:'dd_functions'::text[]) and deprecated_at is null and stopped_at is null
    returning worker_id, last_heartbeat_at
)
select coalesce(jsonb_agg(worker_id), '[]') as deprecated from told where last_heartbeat_at > now() - interval '1 day'
