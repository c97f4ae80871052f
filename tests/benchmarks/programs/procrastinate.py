import logging

import procrastinate
import uvloop

from tests.benchmarks.programs.shared import ORDER, count_call, note_delay, produce


async def work(**payload):
    count_call()


async def pick_up(**payload):
    note_delay(payload)


async def main():
    # It warns of any App that is made in __main__.
    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    app = procrastinate.App(connector=procrastinate.PsycopgConnector())
    task = app.task(name="job")(pick_up if ORDER["do"] == "pick up" else work)
    async with app.open_async():
        if ORDER["do"] == "install":
            await app.schema_manager.apply_schema_async()
        elif ORDER["do"] in ("work", "pick up"):
            await app.run_worker_async(**ORDER["settings"])
        else:
            await produce(lambda payload: task.defer_async(**payload), lambda many: task.batch_defer_async(*many))


if __name__ == "__main__":
    uvloop.run(main())
