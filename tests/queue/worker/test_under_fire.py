"""Several worker processes under SIGKILL, judged by a record that the handlers keep outside the queue."""

import random
from collections import defaultdict
from itertools import pairwise

from tests.support.waiting import scalar, wait_until

APP = """
import asyncio, os, time
from drydock import App

app = App()
app.concurrency_limit("two", 2)
app.fairness("default", "tenant", 3)
record = os.open("record", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def note(job, word):
    os.write(record, f"{word} {job.id} {job.claim_number} {os.getpid()}\\n".encode())

@app.job("sync", backoff=0)
def sync(job):
    note(job, "start")
    time.sleep(0.01)
    note(job, "end")
    if job.id % 7 == 0 and job.attempt == 1:
        raise ValueError
    with job.transaction() as conn:
        conn.execute("insert into effects values (%s)", [job.id])
        job.complete(job.claim_number)

@app.job("async")
async def asynchronous(job):
    note(job, "start")
    await asyncio.sleep(0.01)
    note(job, "end")
    return job.claim_number
"""
WORKER = [
    "worker",
    "jobs:app",
    "--function",
    "mail",
    "--version",
    "v1",
    "--lease",
    "3s",
    "--poll-interval",
    "100ms",
    "--sweep-interval",
    "100ms",
]
KILLS = 8


def spec(rng):
    keys = [{}, {"group_key": f"g{rng.randrange(6)}"}, {"concurrency_key": "two"}, {"payload": {"tenant": "t"}}]
    return {"kind": rng.choice(["sync", "async"])} | rng.choice(keys) | rng.choice(keys)


def test_nothing_is_lost_reordered_or_over_its_limit(cli, conn, jobs, tmp_path):
    rng, record, specs = random.Random(3), tmp_path / "record", {}
    (tmp_path / "jobs.py").write_text(APP)
    record.touch()
    conn.execute("create table effects (id bigint); update drydock.settings set max_crashes = 100")
    workers = [cli.start(*WORKER) for _ in range(3)]

    def add(number):
        batch = [spec(rng) for _ in range(number)]
        specs.update(zip(jobs.add_all(batch), batch, strict=True))

    for _ in range(KILLS):
        victim = workers.pop(0)
        victim.wait_for_output("Claiming")
        seen = len(record.read_text())
        add(60)
        wait_until(lambda v=victim, s=seen: f" {v.pid}\n" in record.read_text()[s:] or add(1))
        with record.open("a") as appended:
            # Noted before the kill, so that no rescue can come ahead of it.
            print("kill 0 0", victim.pid, file=appended)
        victim.kill()
        workers.append(cli.start(*WORKER))
    jobs.wait_for_count("completed", len(specs))

    running, killed, order, ended = set(), set(), defaultdict(list), set()
    for word, *numbers in map(str.split, record.read_text().splitlines()):
        job_id, claim, pid = run = tuple(map(int, numbers))
        if word == "kill":
            killed.add(pid)
        elif word == "end":
            running.discard(run)
            ended.add((job_id, claim))
        else:
            running = {each for each in running | {run} if each[2] not in killed}
            beside = [specs[each[0]] for each in running]
            assert sum("concurrency_key" in each for each in beside) <= 2
            assert sum("payload" in each for each in beside) <= 3
            if group := specs[job_id].get("group_key"):
                assert sum(each.get("group_key") == group for each in beside) <= 1
                order[group].append(job_id)
    assert all(earlier <= later for ids in order.values() for earlier, later in pairwise(ids))
    accepted = conn.execute("select id, result, claim_number from drydock.jobs").fetchall()
    assert all(result == claim and (job_id, claim) in ended for job_id, result, claim in accepted)
    effects = sorted(job_id for (job_id,) in conn.execute("select id from effects"))
    assert effects == sorted(job_id for job_id, each in specs.items() if each["kind"] == "sync")
    assert scalar(conn, "select sum(crashes) from drydock.jobs") > 0
    assert scalar(conn, "select deadlocks from pg_stat_database where datname = current_database()") == 0
