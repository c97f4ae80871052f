"""Run the fault tests. They make their own server, and connect to nothing else."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.faults.campaign import LONG, SHORT, run_campaign
from tests.faults.sabotage import SABOTAGES, sabotage


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--long", action="store_true", help=f"at least {LONG.faults} faults and {LONG.jobs:,} jobs")
    parser.add_argument("--seed", type=int, default=1, help="decides the order of the faults, and their lengths")
    parser.add_argument("--without", choices=SABOTAGES, help="remove a safeguard first, to see the judge object")
    parser.add_argument("--keep", action="store_true", help="keep the record and the logs even if all is well")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith(("PG", "DRYDOCK_")) and name != "DRYDOCK_PG_BIN"]:
        del os.environ[name]

    folder = Path(tempfile.mkdtemp(prefix="drydock-faults-"))
    print(f"Seed {options.seed}. The record and the logs are in {folder}", flush=True)
    prepare = options.without and (lambda dsn: sabotage(dsn, options.without))
    report = run_campaign(folder, LONG if options.long else SHORT, options.seed, prepare)
    counts = {promise: len(cases) for promise, cases in report.violations.items()}
    for table in (report.faults | {"faults in all": sum(report.faults.values())}, report.figures, counts):
        print("", *(f"{number:>9,}  {name}" for name, number in table.items()), sep="\n")
    for promise, cases in report.broken.items():
        print(f"\nFAILED: {promise}", *cases, sep="\n  ")
    if not (report.broken or options.keep):
        shutil.rmtree(folder)
    return 1 if report.broken else 0


sys.exit(main())
