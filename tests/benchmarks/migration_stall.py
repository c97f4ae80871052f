"""How long other queries stall while an ALTER TABLE waits behind a slow reader."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from drydock.db.connect import connect
from tests.benchmarks.report import Table, ms
from tests.support.processes import DRYDOCK
from tests.support.waiting import wait_until_blocked_by


def probe(dsn, stop):
    """The latency of a point query, made every 2 ms."""
    latencies = []
    with connect(dsn) as conn:
        while not stop.wait(0.002):
            began = time.perf_counter()
            conn.execute("select id from accounts where id = 1")
            latencies.append(time.perf_counter() - began)
    return latencies


def measure(dsn, command, reader_seconds):
    """The reader stays for `reader_seconds` from the moment that the ALTER TABLE first waits for it."""
    stop = threading.Event()
    with connect(dsn) as observer, connect(dsn) as reader, ThreadPoolExecutor() as pool:
        observer.execute("create table accounts (id int primary key); insert into accounts values (1)")
        probing = pool.submit(probe, dsn, stop)
        try:
            with reader.transaction():
                reader.execute("select count(*) from accounts")
                migration = pool.submit(subprocess.run, command, capture_output=True, check=True)
                wait_until_blocked_by(observer, reader)
                time.sleep(reader_seconds)
            migration.result()
        finally:
            stop.set()
        observer.execute("select note from accounts")
        latencies = probing.result()
        return {"stall": max(latencies), "served": len(latencies)}


def migration(rig):
    file = rig.folder / "migrations" / "0001_add_note.sql"
    file.parent.mkdir()
    file.write_text("alter table accounts add column note text;")
    commands = {
        "psql": [rig.server.bindir / "psql", "-X", "-f", file, "-d"],
        "`drydock migrate up`": [*DRYDOCK, "migrate", "up", file.parent, "--dsn"],
    }

    def run(name):
        with rig.database() as database:
            return measure(database.dsn, [*commands[name], database.dsn], 5 * rig.scale)

    results = rig.interleave(commands, run)
    return Table(
        ("`ALTER TABLE` behind a 5 s reader", "Longest stall of another query", "Queries served"),
        [(name, ms(figures["stall"]), f"{figures['served']:,.0f}") for name, figures in results.items()],
        {"No stall over 150 ms": results["`drydock migrate up`"]["stall"] <= 0.150},
    )
