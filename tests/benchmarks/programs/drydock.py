"""Drydock's producer, and the App that `drydock worker` runs."""

import asyncio
import random

import uvloop

from drydock import App
from tests.benchmarks.programs.shared import ORDER, count_call, note_delay, produce


async def work(job):
    count_call()


async def pick_up(job):
    note_delay(job.payload)


async def stay_busy(job):
    await asyncio.sleep(job.payload.get("seconds", ORDER["seconds"]) * random.uniform(0.5, 1.5))


app = App()
for kind in ORDER.get("kinds", ["job"]):
    app.job(kind)({"pick up": pick_up, "stay busy": stay_busy}.get(ORDER["do"], work))


async def main():
    from drydock import AsyncClient

    async with AsyncClient() as client:
        await produce(
            lambda payload: client.enqueue("job", payload),
            lambda payloads: client.enqueue_many([{"kind": "job", "payload": payload} for payload in payloads]),
        )


if __name__ == "__main__":
    uvloop.run(main())
