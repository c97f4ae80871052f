"""What one run over many databases costs, when no handler, deploy or start-up takes any time."""

import json
import time
from contextlib import ExitStack

from tests.benchmarks.report import Table
from tests.support.processes import DRYDOCK
from tests.support.runs import SqlWorker

_CONNECTIONS = """
    select coalesce(max(open), 0) from (
        select count(*) as open from pg_stat_activity where application_name ~ '^drydock executor'
        group by datid) each"""
_FENCED = """
    select date_part('epoch', max(finished_at) - min(started_at))
    from drydock_ops.steps where id in ('fence', 'restore')"""


def _update_workers(rig, count):
    with ExitStack() as stack:
        databases = [stack.enter_context(rig.database()) for _ in range(count)]
        for database in databases:
            SqlWorker(database.conn, "bench", "v1", lease="10min")
        listed = {f"tenant-{number}": {"dsn": database.dsn} for number, database in enumerate(databases)}
        environment = {"databases": listed, "env": {"PGDATABASE": None}}
        (rig.folder / "drydock.yaml").write_text(json.dumps({"environments": {"all": environment}}))
        begun, shipped, first = rig.folder / "begun", rig.folder / "shipped", databases[0]
        begun.unlink(missing_ok=True)
        shipped.unlink(missing_ok=True)
        first.conn.execute("checkpoint")
        deploy = f"touch {begun}; until [ -e {shipped} ]; do sleep 0.01; done"
        params = ("-pfunction=bench", "-pversion=v2", f"-pdeploy={deploy}")
        began, most, deploying = time.perf_counter(), 0, 0.0
        new_workers, heard_at = [], {}
        running = first.start([*DRYDOCK, "run", "update-workers", "--env", "all", "--yes", *params])
        while running.poll() is None:
            most = max(most, first.value(_CONNECTIONS))
            if begun.exists() and not shipped.exists():
                deploying = time.perf_counter()
                new_workers = [SqlWorker(database.conn, "bench", "v2", lease="10min") for database in databases]
                for database in databases:
                    database.conn.execute("listen drydock")
                shipped.touch()
                deploying = time.perf_counter() - deploying
            for worker in new_workers:
                # As a real worker does: when its function changes, and every two seconds.
                if list(worker.conn.notifies(timeout=0)) or time.monotonic() - heard_at.get(worker, 0) > 2:
                    heard_at[worker] = time.monotonic()
                    worker.heartbeat()
            time.sleep(0.1)
        took = time.perf_counter() - began - deploying
        running.finish()
        fenced = max(database.value(_FENCED) for database in databases) - deploying
        return {"seconds": took, "fenced": fenced, "connections": most}


def many_databases(rig):
    counts = {count: max(int(count * rig.scale), 2) for count in (25, 100)}
    few, many = rig.interleave(counts, lambda count: _update_workers(rig, counts[count])).values()
    growth, most = many["seconds"] / few["seconds"], max(few["connections"], many["connections"])
    return Table(
        ("`update-workers` over databases on one server", "Result"),
        [
            ("The whole command for 100 databases, less the deploy", f"{many['seconds']:.1f} s"),
            ("The longest that one of them is fenced, less the deploy", f"{many['fenced']:.1f} s"),
            ("The whole command, against 25 databases", f"{growth:.1f} times"),
            ("The most connections seen to one database", f"{most:g}"),
        ],
        {"100 databases in 5 s": many["seconds"] <= 5, "Linear growth": growth <= 4, "One connection each": most <= 1},
    )
