-- Workers whose instances may still run, and start no other: those up to 0.14.1. One that leaves pgflow_version
-- empty is older than its schema, and may be that old.
, single_use as (
    select worker.* from worker join pgflow.workers as registration using (worker_id)
    where not is_process and worker.stopped_at is null and now() < heard_at + lifetime
        and (awaits_batches or to_jsonb(registration) -> 'pgflow_version' = 'null')
)
