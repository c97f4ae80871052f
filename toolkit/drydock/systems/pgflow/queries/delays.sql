-- What a drain would wait out even if every worker stopped now. The fence stops no claim, so the workers that are
-- alive may as well go on meanwhile. This wait began at dd_began.
, delay (what, since, until, worker_id, is_heard) as (
    select what, since, until, null::uuid, null::boolean from start
    union all
    select what, since, until, worker_id, is_heard
    from blocker join worker using (worker_id)
    where not enabled and exists (
        select from worker as other
        where other.is_present and other.deprecated_at is null and (
            kind = 'given up'
            -- After 0.14.1 nothing proves that a handler has failed, and only a worker that still polls can clear it.
            or has_failed and not worker.awaits_batches
            -- It may be dead. One that has reported since the wait began is only in another long batch.
            or other.worker_id <> worker.worker_id and not worker.is_heard
                and (worker.heard_at < :'dd_began'::timestamptz or worker.stopped_at is not null)))
)
