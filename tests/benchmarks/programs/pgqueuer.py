import json

import asyncpg
import uvloop
from pgqueuer import QueueManager
from pgqueuer.db import AsyncpgDriver, AsyncpgPoolDriver
from pgqueuer.queries import Queries

from tests.benchmarks.programs.shared import ORDER, count_call, note_delay, produce


async def work(job):
    count_call()


async def read(job):
    json.loads(job.payload)
    count_call()


async def pick_up(job):
    note_delay(json.loads(job.payload))


async def main():
    settings = dict(ORDER["settings"])
    if size := settings.pop("pool", None):
        queries = Queries(AsyncpgPoolDriver(await asyncpg.create_pool(min_size=size, max_size=size)))
    else:
        queries = Queries(AsyncpgDriver(await asyncpg.connect()))

    def add_many(payloads):
        encoded = [json.dumps(payload).encode() for payload in payloads]
        return queries.enqueue(["job"] * len(encoded), encoded, [0] * len(encoded))

    if ORDER["do"] == "install":
        await queries.install()
    elif handler := {"work": work, "read": read, "pick up": pick_up}.get(ORDER["do"]):
        manager = QueueManager(queries)
        manager.entrypoint("job")(handler)
        await manager.run(**settings)
    else:
        await produce(lambda payload: queries.enqueue("job", json.dumps(payload).encode()), add_many)


if __name__ == "__main__":
    uvloop.run(main())
