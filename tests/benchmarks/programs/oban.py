import asyncio

import oban
import uvloop
from oban.schema import install
from psycopg_pool import AsyncConnectionPool

from tests.benchmarks.programs.shared import ORDER, count_call, produce


@oban.worker()
class Job:
    async def process(self, job):
        count_call()


async def main():
    async with AsyncConnectionPool(open=False) as pool:
        if ORDER["do"] == "install":
            await install(pool)
        elif ORDER["do"] == "work":
            async with oban.Oban(pool=pool, queues={"default": ORDER["settings"]["limit"]}):
                await asyncio.Event().wait()
        else:
            client = oban.Oban(pool=pool)
            await produce(Job.enqueue, lambda many: client.enqueue_many([Job.new(payload) for payload in many]))


if __name__ == "__main__":
    uvloop.run(main())
