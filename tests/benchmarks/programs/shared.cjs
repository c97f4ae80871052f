// What the Node programs have in common: see shared.py.
const order = JSON.parse(process.env.BENCH);

const report = (facts) => console.log(JSON.stringify(facts));
const now = () => (performance.timeOrigin + performance.now()) / 1000;

let calls = 0;
function countCall() {
  if (++calls === 1) report({ first_call: now() });
  if (calls === order.jobs) report({ last_call: now() });
}

module.exports = { order, report, now, countCall };
