// pg-boss, which is only installed, filled and drained.
const { PgBoss } = require("pg-boss");
const { order, countCall } = require("./shared.cjs");

async function main() {
  const boss = await new PgBoss({}).on("error", console.error).start();
  if (order.do === "work") {
    for (let n = 0; n < order.settings.workers; n++) {
      const worker = await boss.work("job", { batchSize: order.settings.batchSize }, async (jobs) => {
        jobs.forEach(countCall);
        // Otherwise it rests until its next poll.
        boss.notifyWorker(worker);
      });
    }
    return;
  }
  if (order.do === "install") await boss.createQueue("job");
  else await boss.insert("job", Array.from({ length: order.jobs }, (_, n) => ({ data: { n } })));
  await boss.stop();
}

main();
