"""How long other queries stall while an ALTER TABLE waits behind a slow reader.

    python -m tests.benchmarks.migration_stall [--reader SECONDS] [--rounds N]

Exits 1 if Drydock stalls a query for more than 150 ms, or a migration is not applied.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from drydock.db.connect import connect
from drydock.db.server import LocalServer
from tests.support.processes import DRYDOCK
from tests.support.waiting import wait_until_blocked_by

LONGEST_STALL = 0.150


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
                migration = pool.submit(subprocess.run, command, capture_output=True)
                wait_until_blocked_by(observer, reader)
                time.sleep(reader_seconds)
            released = time.perf_counter()
            migration.result()
            delay = time.perf_counter() - released
        finally:
            stop.set()
        applied = len(observer.execute("table accounts").description) == 2
        latencies = probing.result()
        return max(latencies), len(latencies), delay if applied else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reader", type=float, default=5, metavar="SECONDS")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    passed = True
    with LocalServer(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "0001_add_note.sql")
        file.write_text("alter table accounts add column note text;")
        commands = {
            "psql": [server.bindir / "psql", "-X", "-f", file, "-d"],
            "drydock": [*DRYDOCK, "migrate", "up", folder, "--dsn"],
        }
        print(f"{'':8} {'longest stall':>14} {'queries served':>15} {'done after the reader':>22}")
        for round_number in range(options.rounds):
            for name, command in commands.items():
                dsn = server.create_database(f"{name}_{round_number}")
                stall, served, delay = measure(dsn, [*command, dsn], options.reader)
                done = "not applied" if delay is None else f"{delay * 1000:,.0f} ms"
                print(f"{name:8} {stall * 1000:11,.0f} ms {served:15,} {done:>22}", flush=True)
                passed &= delay is not None and (name == "psql" or stall <= LONGEST_STALL)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
