// graphile-worker, under the same orders as the Python programs: see shared.py.
const { setTimeout: sleep } = require("node:timers/promises");
const { Logger, makeWorkerUtils, run, runMigrations } = require("graphile-worker");
const { order, report, now, countCall } = require("./shared.cjs");

const BATCH = 5000;
const WARM_UP = 20;
// By default it logs a line for each job, which none of the others does.
const options = { logger: new Logger(() => () => {}), preset: { worker: order.settings } };

const delays = [];
function noteDelay(payload) {
  delays.push(now() - payload.at);
  if (delays.length === 1) report({ first_call: now() });
  if (delays.length === 1 + WARM_UP + order.jobs) report({ delays: delays.slice(-order.jobs) });
}

async function singly(utils, jobs) {
  const began = now();
  for (let n = 0; n < jobs; n++) await utils.addJob("job", { n });
  return jobs / (now() - began);
}

async function inBatches(utils, jobs) {
  const began = now();
  for (let start = 0; start < jobs; start += BATCH) {
    const length = Math.min(BATCH, jobs - start);
    await utils.addJobs(Array.from({ length }, (_, n) => ({ identifier: "job", payload: { n: start + n } })));
  }
  return jobs / (now() - began);
}

async function produce(utils) {
  if (order.do === "fill") {
    await inBatches(utils, order.jobs);
  } else if (order.do === "wake") {
    await utils.addJob("job", { at: now() });
  } else if (order.do === "trickle") {
    for (let n = 0; n < WARM_UP + order.jobs; n++) {
      await sleep(8 + 8 * Math.random());
      await utils.addJob("job", { at: now() });
    }
  } else {
    await singly(utils, WARM_UP);
    await inBatches(utils, WARM_UP);
    report({ single: await singly(utils, order.singles), bulk: await inBatches(utils, order.jobs) });
  }
  await utils.release();
}

const handler = { work: countCall, "pick up": noteDelay }[order.do];
if (order.do === "install") runMigrations(options);
else if (handler) run({ ...options, taskList: { job: handler } });
else makeWorkerUtils(options).then(produce);
