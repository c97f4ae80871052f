-- name: last_versions
select distinct on (function_name) function_name, version, queues from {versions} as versions
where not retired and last_started_at is not null
    and function_name not in (select function_name from {workers} as worker where alive)
order by function_name, last_started_at desc

-- The live workers' versions or, with none alive, the last that ran.
-- name: current_versions
select function_name, version, queues from {workers} as worker where alive
union select * from {last_versions} -- if labelled

-- name: label_is_new
-- about: Functions that already run the new label, so that old and new workers could not be told apart
-- if: version
-- fail: {function_name} is already running version {version}, so old and new workers could not be told apart.
-- remedy: Give the new code a label of its own. To restart the same code, run restart-workers.
-- exit: 2
select function_name, version from {current_versions} where function_name = any(:function[]) and version = :version

-- name: label_has_run
-- about: Functions that have never run that version
-- if: labelled
-- fail: {function_name} has never run version {name}.
-- remedy: {known:version} For new code, run update-workers.
-- exit: 2
select * from unnest(:function) as function_name, concat(:keep) as name, lateral (
    select array(select version from {versions} as label
        where label.function_name = function_name.function_name and last_started_at is not null)
) as labels (known)
where name <> all(known)

-- name: another_label_may_claim
-- about: Functions that have nothing to go back from
-- if: labelled
-- fail: {version} is already the only version of {function_name} that may claim.
-- remedy: If its code is not in place, deploy it. To restart it, run restart-workers.
-- exit: 2
select function_name, min(version) as version from {versions} as versions
where function_name = any(:function) and last_started_at is not null and not retired
group by function_name having bool_and(version = :keep)

-- The workers that an earlier confirm saw may have died since, as while the run lay abandoned.
-- name: successor_is_up
-- about: Functions that would be left with no worker
-- if: keep, after_confirm
-- fail: {function_name} has no live {version} worker any more, so nothing was retired.
-- remedy: The old workers are still claiming. Start a new worker, then resume.
select function_name, :keep as version from {workers} as worker
where function_name = any(:function) and present and state = 'active'
group by function_name having not bool_or(version is not distinct from :keep)

-- Only what has to change, so that a long history of versions is not recorded again at each rollout.
-- name: versions_to_change
select function_name as name, version, not retired as value from {versions} as versions
where function_name = any(:function) and retired = (version is not distinct from :keep)
