-- What a drain waits for. dd_told lists the workers that the run has deprecated, or is JSON's null if there are none.
, stopping as (
    select worker.*,
        -- A worker learns of its deprecation from its next heartbeat, and polls no more. Someone else may have
        -- stamped deprecated_at with their transaction's start, before a heartbeat that missed it.
        coalesce(heard_at > deprecated_at, false)
            and (not is_heard or :'dd_told'::jsonb @> to_jsonb(worker_id)) as has_left,
        is_process or bool_or(heard_at > started_at + lifetime) over (partition by function_name) as lives_on
    from worker
), step as (
    select flow_slug, step_slug, lower(coalesce(to_jsonb(steps) ->> 'queue_name', flow_slug)) as queue,
        coalesce(steps.opt_timeout, flows.opt_timeout) as timeout
    from pgflow.steps join pgflow.flows using (flow_slug)
), task as not materialized (
    select step_tasks.*, queue, timeout, format('task %s.%s[%s] of run %s', flow_slug, step_slug, task_index, run_id) as name
    from pgflow.step_tasks join step using (flow_slug, step_slug)
), work (kind, what, since, holder, queue, begun_by, timeout, has_failed) as (
    select 'task', name || ' was started', started_at, last_worker_id, queue, started_at, timeout, false
    from task where status = 'started' and :dd_stalled_at is null
    -- These left 'started' with no word from their handlers. No index finds them.
    union all
    select 'given up', name || ' was given up, but its handler was started', started_at, last_worker_id, queue, started_at, timeout, false
    from task where started_at > now() - interval '1 day' and (status in ('cancelled', 'skipped') or :dd_stalled_at is not null)
    -- A requeue forgets who held the task.
    union all
    select 'given up', name || ' was requeued, with no word from its handler,', :dd_requeued_at, null, queue, :dd_requeued_at, 0, false
    from task where :dd_requeued_at > now() - interval '1 day'
    :dd_messages
), blocker (kind, what, since, until, worker_id, has_failed) as (
    select 'polling', 'it has not answered its deprecation, and was last heard', heard_at, heard_at + silence, worker_id, false
    from stopping where is_present and not has_left and (deprecated_at is not null or not enabled)
    union all
    select kind, what, since, until, worker_id, has_failed
    from work join stopping on work.queue = stopping.queue and coalesce(holder = worker_id, started_at < begun_by),
        least(begun_by, heard_at + silence) as latest_claim,
        least(
            -- pgflow itself takes a task for stalled 30 s after its timeout.
            greatest(latest_claim + make_interval(secs => timeout + 30),
                case when lives_on then latest_claim else started_at end + lifetime),
            -- An Edge Function says that it has stopped without waiting for its handlers.
            stopped_at + case when is_process then '0s' else silence end) as until
    where now() < until and (deprecated_at is not null or not enabled or :'dd_told'::jsonb = 'null')
        and (kind <> 'message' or since < least(heard_at + silence, stopped_at + round_trip))
        -- A heartbeat between batches shows that the handlers before it have ended. A task that is still 'started'
        -- counts all the same: a failure to record one result ends a batch early.
        and not (awaits_batches and kind <> 'task' and (has_left or heard_at > begun_by))
)
