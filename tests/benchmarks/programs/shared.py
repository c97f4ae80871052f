"""What the Python programs have in common: the handlers and the producers' timing. The .cjs files mirror it.

A program is told what to do in BENCH, as JSON, and reports in lines of JSON.
"""

import asyncio
import json
import os
import random
import time

ORDER = json.loads(os.environ["BENCH"])
JOBS = ORDER.get("jobs", 0)
BATCH = 5000
_WARM_UP = 20

_calls = 0
_delays = []


def report(**facts):
    print(json.dumps(facts), flush=True)


def count_call():
    global _calls
    _calls += 1
    if _calls == 1:
        report(first_call=time.time())
    if _calls == JOBS:
        report(last_call=time.time())


def note_delay(payload):
    _delays.append(time.time() - payload["at"])
    if len(_delays) == 1:
        report(first_call=time.time())
    if len(_delays) == 1 + _WARM_UP + JOBS:
        report(delays=_delays[-JOBS:])


async def produce(add_one, add_many):
    """Both take payloads as Python objects, so that encoding them is on the clock for everyone."""
    if ORDER["do"] == "fill":
        await _in_batches(add_many, JOBS)
    elif ORDER["do"] == "wake":
        await add_one({"at": time.time()})
    elif ORDER["do"] == "trickle":
        pauses = random.Random(0)
        for _ in range(_WARM_UP + JOBS):
            await asyncio.sleep(pauses.uniform(0.008, 0.016))
            await add_one({"at": time.time()})
    else:
        await _singly(add_one, _WARM_UP)
        await _in_batches(add_many, _WARM_UP)
        report(single=await _singly(add_one, ORDER["singles"]), bulk=await _in_batches(add_many, JOBS))


async def _singly(add_one, jobs):
    began = time.perf_counter()
    for n in range(jobs):
        await add_one({"n": n})
    return jobs / (time.perf_counter() - began)


async def _in_batches(add_many, jobs):
    began = time.perf_counter()
    for start in range(0, jobs, BATCH):
        await add_many([{"n": n} for n in range(start, min(start + BATCH, jobs))])
    return jobs / (time.perf_counter() - began)
