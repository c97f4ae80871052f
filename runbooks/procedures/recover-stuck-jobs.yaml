name: recover-stuck-jobs
summary: Get jobs back from workers that died or hang.
description: |
  Live workers rescue a dead one's jobs by themselves. Use this when none is left to do it, or, with `running_for`, when
  a handler hangs inside a worker that still heartbeats. It holds no function or queue, so it can free the jobs that
  block another run's drain.

  A handler is told to stop when its job is taken back, but one that ignores this can overlap the next attempt. If that
  would do harm, stop its worker instead.
params:
  running_for: {type: duration, optional: true, sample: 1m, help: Also take back jobs that have run longer than this.}
  queue: {type: queue, many: true, optional: true, help: "Take back and check only in these queues."}
steps:
  - id: rescue
    why: A lease that has run out means that the worker died, froze or lost the database.
    rescue_jobs: {}
  - id: take-back
    when: running_for is not none
    why: A hung handler's lease never runs out, because its worker goes on renewing it.
    take_back_jobs: {running_for: "{{ running_for }}", queue: "{{ queue }}"}
  - id: served
    why: A job that is back in its queue still needs a worker.
    check_served: {queue: "{{ queue }}"}
    on_failure: warn
if_wrong: No job is lost, and resuming is safe. A job that has crashed too often is dead; see replay-dead-jobs.
