"""What the Python programs have in common: the handlers and the producers' timing. The .cjs files mirror it.

A program is told what to do in BENCH, as JSON, and reports in lines of JSON.
"""

import asyncio
import functools
import json
import os
import random
import string
import time

ORDER = json.loads(os.environ["BENCH"])
JOBS = ORDER.get("jobs", 0)
PAYLOAD_BYTES = ORDER.get("payload_bytes", 0)
BATCH = ORDER.get("batch", min(5000, 5_000_000 // max(PAYLOAD_BYTES, 1)))
"""By default 5,000 jobs, or as many as make 5 MB."""
_WARM_UP = 20

_calls = 0
_delays = []


def report(**facts):
    print(json.dumps(facts), flush=True)


def payload_of(n):
    """About `payload_bytes` of JSON, which compresses as an application's would. Without that order, only a number."""
    return {"n": n} | _DOCUMENTS[n % len(_DOCUMENTS)] if PAYLOAD_BYTES else {"n": n}


def _document(chance, vocabulary):
    def words(count):
        return " ".join(chance.choices(vocabulary, k=count))

    document = {"id": f"{chance.getrandbits(128):032x}", "email": f"{words(1)}@example.com", "note": None, "lines": []}
    size = len(_compact(document))
    while size < PAYLOAD_BYTES - 100:
        line = {
            "sku": chance.randrange(10**8), "price": chance.randrange(10**5) / 100, "gift": chance.random() < 0.5,
            "labels": words(2).split(), "text": words(chance.randint(5, 25)),
        }  # fmt: skip
        document["lines"].append(line)
        size += len(_compact(line)) + 1
    return document


def _documents():
    chance = random.Random(0)
    vocabulary = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 10))) for _ in range(2000)]
    return [_document(chance, vocabulary) for _ in range(16)]


_compact = functools.partial(json.dumps, separators=(",", ":"))
# Made beforehand, so that inventing them is on nobody's clock.
_DOCUMENTS = _documents() if PAYLOAD_BYTES else []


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
        await add_one(payload_of(n))
    return jobs / (time.perf_counter() - began)


async def _in_batches(add_many, jobs):
    began = time.perf_counter()
    for start in range(0, jobs, BATCH):
        await add_many([payload_of(n) for n in range(start, min(start + BATCH, jobs))])
    return jobs / (time.perf_counter() - began)
