"""Measures Drydock beside its peers, on a throwaway server with default durability. Exits 1 if a goal is missed."""

import argparse
import compileall
import os
import platform
import re
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from drydock.db.connect import connect
from drydock.db.server import LocalServer
from tests.benchmarks import (
    comparison,
    enqueueing,
    features,
    gate,
    handlers,
    many_databases,
    migration_speed,
    migration_stall,
    on_call,
    operations,
    payloads,
    rollouts,
    soak,
    turns,
    volume,
    wide,
)
from tests.benchmarks.report import put_block
from tests.benchmarks.rig import ROOT, Rig
from tests.benchmarks.systems import find_peers

PAGE = ROOT / "runbooks" / "manual" / "performance.md"
WITH_PEERS = {
    "drain": comparison.drain,
    "drain-payloads": payloads.drain_payloads,
    "enqueue": comparison.enqueue,
    "enqueue-sizes": enqueueing.sizes,
    "pick-up": comparison.pick_up,
    "gate": gate.gate,
}
SECTIONS = WITH_PEERS | {
    "enqueue-options": enqueueing.options,
    "enqueue-interfaces": enqueueing.interfaces,
    "operations": operations.operations,
    "handlers": handlers.handlers,
    "transactions": handlers.transactions,
    "features": features.features,
    "backlog": volume.backlog,
    "snapshot": volume.snapshot,
    "turns": turns.turns,
    "wide": wide.wide,
    "rollouts": rollouts.rollouts,
    "many-databases": many_databases.many_databases,
    "fence": rollouts.fence,
    "migration": migration_stall.migration,
    "many-files": migration_speed.many_files,
    "commands": volume.commands,
    "on-call": on_call.on_call,
    "soak": soak.soak,
}


def read_options():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"By default all: {', '.join(SECTIONS)}.")
    parser.add_argument("--rounds", type=int, default=3, help="Each figure is the median of this many.")
    parser.add_argument("--scale", type=float, default=1, help="Shrinks the sizes, to try the benchmark out.")
    parser.add_argument("--publish", action="store_true", help="Writes the tables and the chart into the manual.")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if options.rounds < 1 or not 0 < options.scale <= 1:
        parser.error("--rounds must be 1 or more, and --scale above 0 and at most 1")
    if options.publish and (options.scale != 1 or options.rounds != 3):
        parser.error("--publish takes the full sizes and three rounds")
    return options


def describe_setup(server, peers):
    with connect(server.dsn()) as conn:
        postgres = conn.info.parameter_status("server_version").split()[0]
    cpuinfo = "".join(path.read_text() for path in Path("/proc").glob("cpuinfo"))
    processor = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo)), platform.machine())
    machine = (
        f"{os.cpu_count()} cores ({processor}), {psutil.virtual_memory().total / 2**30:.0f} GB, {platform.system()}"
    )
    software = [f"PostgreSQL {postgres}", f"Python {platform.python_version()}"]
    return (
        f"Measured on {machine}.\n{', '.join([*software, *(f'{peer} {version}' for peer, version in peers.items())])}."
    )


def show(name, block, is_published):
    print(f"\n{block}\n", flush=True)
    for words, is_met in getattr(block, "goals", {}).items():
        print(f"  {'met' if is_met else 'MISSED':6}  {words}", flush=True)
    if is_published:
        put_block(PAGE, name, str(block))
        if chart := getattr(block, "chart", None):
            PAGE.with_name(f"{name}.svg").write_text(chart)


def main():
    options = read_options()
    # So that the workers are ended then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # As pip does for the peers, and for a wheel. A checkout may otherwise be compiled at every start.
    compileall.compile_dir(ROOT / "toolkit", quiet=1)
    chosen = [name for name in SECTIONS if name in options.sections or not options.sections]
    tables = []
    with tempfile.TemporaryDirectory() as folder:
        peers = find_peers(folder) if WITH_PEERS.keys() & chosen else {}
        with LocalServer(durable=True, settings={"max_connections": "300"}) as server:
            show("setup", describe_setup(server, peers), options.publish and "drain" in chosen)
            rig = Rig(server, Path(folder), options.rounds, options.scale, list(peers))
            for name in chosen:
                print(name, flush=True)
                tables.append(SECTIONS[name](rig))
                show(name, tables[-1], options.publish)
    sys.exit(not all(all(table.goals.values()) for table in tables))


if __name__ == "__main__":
    main()
