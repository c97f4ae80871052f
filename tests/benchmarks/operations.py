"""Reading, changing and running jobs, one and a thousand to a call, through each interface."""

import asyncio
import time
from contextlib import contextmanager

from drydock import AsyncClient, Client
from tests.benchmarks.report import Table, ms
from tests.support.processes import DRYDOCK

_OPERATIONS = {"list_": "List", "cancel": "Cancel", "retry": "Retry", "work": "Claim and complete"}
_CALLS = {1: 100, 1000: 3}
"""For each number of jobs in a call, the calls that are timed."""


class Sql:
    def __init__(self, database):
        self._execute = database.conn.execute

    def list_(self, ids, worker):
        self._execute("select * from drydock.list_jobs(max_jobs => %s)", [len(ids)]).fetchall()

    def cancel(self, ids, worker):
        self._execute("select * from drydock.cancel_jobs(%s)", [ids]).fetchall()

    def retry(self, ids, worker):
        self._execute("select * from drydock.retry_jobs(%s)", [ids]).fetchall()

    def work(self, ids, worker):
        token, jobs = self._execute("select token, jobs from drydock.claim(%s, %s)", [worker, len(ids)]).fetchone()
        self._execute("select drydock.complete_many(%s, %s)", [[job["id"] for job in jobs], [token] * len(jobs)])


class Python:
    def __init__(self, client, wait=lambda answer: answer):
        self._client, self._wait = client, wait
        wait(client.get_job(1))

    def list_(self, ids, worker):
        self._wait(self._client.list_jobs(limit=len(ids)))

    def cancel(self, ids, worker):
        self._wait(self._client.cancel_many(ids))

    def retry(self, ids, worker):
        self._wait(self._client.retry_many(ids))

    def work(self, ids, worker):
        self._wait(self._client.complete_many(self._wait(self._client.claim(worker, len(ids))).jobs))


class Command:
    work = None

    def __init__(self, database):
        self._database = database

    def _run(self, *words):
        program = self._database.start([*DRYDOCK, "jobs", *map(str, words)])
        program.wait()
        program.finish()

    def list_(self, ids, worker):
        self._run("list", "--limit", len(ids))

    def cancel(self, ids, worker):
        self._run("cancel", "--yes", *ids)

    def retry(self, ids, worker):
        self._run("retry", "--yes", *ids)


@contextmanager
def _interfaces(database):
    with Client(database.dsn) as client, asyncio.Runner() as runner:
        async_client = AsyncClient(database.dsn)
        yield {
            "SQL": Sql(database),
            "`Client`": Python(client),
            "`AsyncClient`": Python(async_client, runner.get_loop().run_until_complete),
            "`drydock jobs`": Command(database),
        }
        runner.run(async_client.close())


def _seconds(database, interface, worker):
    figures = {}
    for size, calls in _CALLS.items():
        newest = "select array(select id from drydock.live_job order by id desc limit %s)"
        batches = []
        for _ in range(1 if isinstance(interface, Command) else calls):
            database.fill(size)
            batches.append(database.value(newest, size))
        for name, words in _OPERATIONS.items():
            if operation := getattr(interface, name):
                began = time.perf_counter()
                for ids in batches:
                    operation(ids, worker)
                figures[f"{words} {size:,}"] = (time.perf_counter() - began) / len(batches)
    return figures


def operations(rig):
    with rig.database() as database, _interfaces(database) as interfaces:
        database.fill(rig.sized(100_000))
        database.settle()
        with Client(database.dsn) as client:
            worker = client.register_worker("bench", "v1", kinds=["job"], lease="1h").id
        results = rig.interleave(interfaces, lambda name: _seconds(database, interfaces[name], worker))
    rows = [(row, *(ms(each[row]) if row in each else "" for each in results.values())) for row in results["SQL"]]
    return Table(("One call, beside 100,000 other jobs", *interfaces), rows)
