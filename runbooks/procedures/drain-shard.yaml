name: drain-shard
summary: Close a shard to new jobs, and wait until its jobs have finished.
description: |
  Each job still runs at its own time. Closing cannot be undone, so the run is refused if the shard could not drain:
  if nothing is claiming its jobs, or one is due after the timeout. Give producers another shard for the same window
  first, since a closed shard answers them "not scheduled".
params:
  shard: {type: integer, sample: 1, help: "The shard's id, from drydock.shards."}
  timeout: {type: duration, default: 30m, help: How long its jobs may take.}
steps:
  - id: close
    why: Closing waits for the jobs that are being added, so an empty shard then stays empty.
    close_shard: {shard: "{{ shard }}"}
  - id: drain
    why: A shard is done with only when its last job is, retries included.
    await_shard: {shard: "{{ shard }}", timeout: "{{ timeout }}"}
    if_wrong: >-
      The shard is closed, and its jobs still run. Start a worker for them or cancel them, then resume. To wait longer,
      resume with -p timeout=2h. Abort ends the run and leaves the shard closed.
