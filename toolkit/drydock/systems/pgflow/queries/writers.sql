-- The functions' rows, and whether a starting worker may have made the last write to each. A worker's write is an
-- upsert, which leaves its own lock in xmax where a plain update leaves 0. The next lock replaces that mark, and then
-- only the registration that followed tells.
with written as (
    select function.*, xmin::text as version, case
        when xmax = xmin then true
        when xmax::text = '0' then false
        when exists (select from pgflow.workers
            where workers.function_name = function.function_name and started_at >= updated_at) then true
        end as is_by_a_worker
    from pgflow.worker_functions as function
)
