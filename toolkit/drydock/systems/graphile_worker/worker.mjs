// graphile-worker's real worker. gate/node.py runs it.

export async function install({ runMigrations }, options) {
  await runMigrations(options);
}

export async function work({ run }, { function: task, concurrency, worker: options }, handle, stopping) {
  process.env.NO_LOG_SUCCESS = "1";
  // Without a batch delay, a worker that stops does not wait for its last acknowledgement, and leaves that job locked.
  const worker = { maxPoolSize: 4, pollInterval: 500, completeJobBatchDelay: 0, failJobBatchDelay: 0, ...options };
  const runner = await run({
    concurrency,
    noHandleSignals: true,
    parsedCronItems: [],
    preset: { worker },
    taskList: { [task]: (payload, { job }) => handle(Number(job.id), job.attempts, payload) },
  });
  await Promise.race([stopping.then(() => runner.stop()), runner.promise]);
}
