create or replace function drydock._take_out_of_runs(ids bigint[]) returns integer
language plpgsql as $$
declare
    run text;
    running bigint[];
    stopped integer := 0;
begin
    -- These ask about the stage, since asking about the run could make the planner read the whole index of runs.
    -- A running job leaves the run at once, but keeps its stage, its group and its slots until its handler has stopped.
    for run, running in
        with stopping as (
            insert into drydock.stopping_stage as s (workflow_run, stage, job_id)
            select j.workflow_run, j.stage, j.id from drydock.live_job j
            where j.id = any(ids) and j.stage is not null and j.token is not null
            on conflict (workflow_run, stage) do update set job_id = excluded.job_id returning s.workflow_run, s.job_id
        )
        select s.workflow_run, array_agg(s.job_id) from stopping s group by 1
    loop
        update drydock.live_job j set workflow_run = null, stage = null, waits_for = 0 where j.id = any(running);
        perform drydock._cancel(running, format('Removed from workflow run %s.', run));
        stopped := stopped + cardinality(running);
    end loop;
    return stopped + drydock._delete_waiting_jobs(array(
        select j.id from drydock.live_job j where j.id = any(ids) and j.stage is not null));
end $$;
comment on function drydock._take_out_of_runs is 'Takes locked, live jobs out of their workflow runs, and returns how many.';

create or replace function drydock._remove_stages(run text, stages text[]) returns integer
language plpgsql as $$
declare
    ids bigint[];
begin
    ids := case when stages is null
        then array(select j.id from drydock.jobs j where j.workflow_run = run)
        else array(select j.id from drydock.jobs j where j.workflow_run = run and j.stage = any(stages)) end;
    if ids = '{}' then
        return 0;
    end if;
    perform drydock._try_lock_jobs(ids);
    return drydock._take_out_of_runs(array(select j.id from drydock.live_job j where j.id = any(ids) and j.workflow_run = run))
        + drydock._delete_jobs(array(select f.id from drydock.finished_job f where f.id = any(ids) and f.workflow_run = run));
end $$;
comment on function drydock._remove_stages is 'Takes the jobs of some or all stages out of a run. Raises DD002 if one is busy.';

create or replace function drydock.delete_workflow_stages(workflow_run text, stages text[] default null) returns integer
language plpgsql as $$
begin
    loop
        begin
            return drydock._remove_stages(workflow_run, stages);
        exception when sqlstate 'DD002' then
            perform drydock._await_job(sqlerrm::bigint);
        end;
    end loop;
end $$;
comment on function drydock.delete_workflow_stages is
    'Deletes a run''s jobs of these stages (null: all), live or finished. A running one leaves the run and is cancelled. '
    'Returns how many.';

create or replace function drydock.cancel_workflow(workflow_run text, reason text default null) returns integer
language plpgsql as $$
#variable_conflict use_variable
declare
    ids bigint[] := array(select j.id from drydock.live_job j where j.workflow_run = workflow_run);
begin
    perform drydock._lock_jobs(ids);
    return drydock._cancel(ids, reason);
end $$;
comment on function drydock.cancel_workflow is 'Cancels a workflow run''s unfinished jobs, and returns how many.';
