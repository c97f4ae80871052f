// pg-boss's real worker. gate/node.py runs it.

export async function install({ PgBoss }, options) {
  const boss = await new PgBoss({ supervise: false, schedule: false, ...options }).start();
  await boss.stop();
}

export async function work({ PgBoss }, { queues, concurrency, poll = 0.5, boss: options }, handle, stopping) {
  const boss = new PgBoss({ application_name: process.env.PGAPPNAME, max: 3, useListenNotify: true, ...options });
  await boss.on("error", console.error).start();
  const pace = { includeMetadata: true, pollingIntervalSeconds: poll, notifyPollingIntervalSeconds: poll };
  for (const queue of queues.flatMap((queue) => Array(concurrency).fill(queue))) {
    const worker = await boss.work(queue, pace, async ([job]) => {
      await handle(job.id, job.retryCount + 1, job.data);
      // Otherwise each slot would take one job a poll.
      boss.notifyWorker(worker);
    });
  }
  await stopping;
  await boss.stop({ timeout: 3_600_000 });
}
