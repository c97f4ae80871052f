-- name: readmission
select function_name as name, version, false as value from {versions} as versions
where (function_name, version) = (:function, :version) and retired

-- name: new_share
-- if: shareable
select :function as name, :version as version, :share::float8 as value where :share::float8 is distinct from (
    select share from {versions} as versions where (function_name, version) = (:function, :version))

-- name: other_versions
select version from {versions} as versions
where function_name = :function and version <> :version and not retired and last_started_at is not null

-- name: other_live_workers
select * from {workers} as worker where alive and function_name = :function and version <> :version

-- The new version is kept out only if something else can run the jobs, or will once it is started.
-- name: rollback
select :function as name, :version as version, true as value
where exists (select from {other_versions}) and (:has_failed or exists (select from {other_live_workers})
    or exists (select from {versions} as versions where (function_name, version) = (:function, :version) and share is not null))

-- Someone who disables the function during the run may be stopping the new version, so that is no excuse.
-- name: left_disabled
select from {functions} as function where function_name = :function and not enabled and function_name = any(:found_disabled)

-- name: new_worker_is_up
-- expect: the verdict pass. If it comes in time, leave out the rest of this step
-- pass: No room is needed for {workers:worker} of {version}.
-- fail: No {version} worker yet.
-- not applicable: Function {function_name} is disabled, so no worker is expected.
select case when exists (select from {left_disabled}) then 'not applicable' when count(*) > 0 then 'pass' else 'fail' end as verdict,
    :function as function_name, :version as version, count(*) as workers
from {workers} as worker where alive and (function_name, version) = (:function, :version)

-- name: spare_worker
select * from {other_live_workers} as old
where exists (select from {other_live_workers} as other where other.id <> old.id and other.queues @> old.queues)
    and (select verdict from {new_worker_is_up}) = 'fail'
order by running limit 1

-- name: deprecate_spare_worker
-- expect: the worker that was told to exit, if one can be spared

-- name: has_samples
-- about: A share with no samples to judge it by
-- if: share
-- fail: 0 samples are too few.
-- remedy: Ask for at least 1.
-- exit: 2
select :samples as samples where :samples = 0

-- name: has_baseline
-- about: Why there would be nothing to compare the new version with
-- fail: There is nothing to compare {version} with: {obstacle}.
-- remedy: Nothing was changed. Get the old version claiming first, or run update-workers.
select :version as version, obstacle from (
    select case when not (select enabled from {functions} as function where function_name = :function) then :function || ' is disabled'
        when count(*) = 0 then :function || ' has no live worker of another version'
        when bool_and(queue in (select queue from {queues} as queues where paused)) then format('queue %s is paused', string_agg(distinct queue, ', '))
    end from {other_live_workers}, unnest(queues) as queue
) as found (obstacle)
where :samples > 0 and obstacle is not null

-- name: note_since
select clock_timestamp() as since

-- name: is_proven
-- expect: the verdict pass. With fail, keep the new version out as below
-- not applicable: Function {function_name} is disabled, so {version} is unproven.
select case when :samples = 0 and exists (select from {left_disabled}) then 'not applicable' else verdict end as verdict,
    summary, verdict = 'fail' as final, :function as function_name, :version as version
from {trial}
