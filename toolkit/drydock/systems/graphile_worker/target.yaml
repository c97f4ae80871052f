name: graphile-worker
table: _private_jobs
columns: [id, job_queue_id, task_id, run_at, attempts, max_attempts, last_error, updated_at, locked_at, locked_by]
claim: old.locked_at is null and new.locked_at is not null
# A claim also locks the job's named queue. Both must be skipped or neither, so a queue here cannot mean a task.
queue: coalesce((select queue_name from {schema}._private_job_queues where id = job.job_queue_id), 'default')
worker: locked_by
also:
  - table: _private_job_queues
    claim: old.locked_at is null and new.locked_at is not null
    queue: queue_name
    worker: locked_by
queues: select 'default' union select queue_name from _private_job_queues
claims_in_batches: true
running: locked_at is not null
waiting: locked_at is null and attempts < max_attempts
dead: locked_at is null and attempts >= max_attempts
kind: (select identifier from _private_tasks where id = job.task_id)
due_at: run_at
claimed_at: locked_at
error: last_error
# A failure leaves only the time of the next attempt, so take the back-off from that. A change by hand sets updated_at.
failed_at: >-
  case when locked_at is null and attempts > 0 then (select greatest(updated_at, case when at <= now() then at end)
    from (select run_at - exp(least(attempts, 10)) * interval '1 second') as failure (at)) end
# graphile-worker's own limit for a lock.
abandoned: locked_at < now() - interval '4 hours'
# A job whose lock expires is made due at once. One that fails is due 2.7 seconds later at the soonest.
expiry: >-
  old.locked_at is not null and new.locked_at is null
  and new.run_at > old.run_at and new.run_at < now() + interval '2 seconds'
retry: select reschedule_jobs(array[{job}], run_at => now(), attempts => 0)
# force_unlock_workers would also free the other jobs of a worker that is alive.
requeue: >-
  with freed as (
    update {table} set locked_at = null, locked_by = null, updated_at = now(),
      last_error = concat('Taken back from ', locked_by, ' at ', now()) where id = {job} returning job_queue_id)
  update _private_job_queues set locked_at = null, locked_by = null where id = (select job_queue_id from freed)
listener: ^LISTEN "jobs:insert"
wake: >-
  select pg_notify('jobs:insert', '{"count": 1000}')
labels: "Start each worker with PGAPPNAME=FUNCTION@VERSION, as in: PGAPPNAME=default@v2 npx graphile-worker."
