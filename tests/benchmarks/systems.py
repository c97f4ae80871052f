"""The queues that are compared, and their settings."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

GRAPHILE_VERSION, PG_BOSS_VERSION = "0.18.0", "12.40.0"


@dataclass(frozen=True, eq=False)
class System:
    name: str
    program: tuple[str, ...]
    is_drained: str
    best: dict
    best_in_words: str
    drain_jobs: tuple[int, int]
    """At its best settings and at its defaults. The slow ones get fewer, to keep the run short."""

    def __str__(self):
        return self.name

    def database(self, rig):
        return rig.database(None if self is DRYDOCK else self.program)

    def produce(self, database, do, **order):
        return database.start(self.program, do=do, settings={}, **order).finish()

    def start_worker(self, database, settings, **order):
        if self is DRYDOCK:
            return database.start_worker(*(f"--{name}={value}" for name, value in settings.items()), **order)
        return database.start(self.program, settings=settings, **order)


def _python(module):
    return (sys.executable, "-m", f"tests.benchmarks.programs.{module}")


def _node(name):
    return ("node", str(Path(__file__).parent / "programs" / f"{name}.cjs"))


DRYDOCK = System(
    "Drydock", _python("drydock"), "select not exists (select from drydock.jobs where not finished)",
    {"concurrency": 100, "prefetch": 2000}, "`--concurrency 100 --prefetch 2000`", (50_000, 50_000),
)  # fmt: skip
PGQUEUER = System(
    "PgQueuer", _python("pgqueuer"), "select not exists (select from pgqueuer)",
    {"batch_size": 2000, "pool": 4}, "batch 2000, pool of 4", (50_000, 5000),
)  # fmt: skip
PROCRASTINATE = System(
    "Procrastinate", _python("procrastinate"),
    "select not exists (select from procrastinate_jobs where status <> 'succeeded')",
    {"concurrency": 50}, "concurrency 50", (1000, 500),
)  # fmt: skip
GRAPHILE = System(
    "graphile-worker", _node("graphile"),
    "select not exists (select from graphile_worker._private_jobs)",
    {"concurrentJobs": 24, "maxPoolSize": 25, "localQueue": {"size": 500},
     "completeJobBatchDelay": 0, "failJobBatchDelay": 0},
    "24 jobs, local queue 500, batched completion", (50_000, 1000),
)  # fmt: skip
OBAN = System(
    "Oban", _python("oban"), "select not exists (select from oban_jobs where state <> 'completed')",
    {"limit": 500}, "limit 500", (8000, 0),
)  # fmt: skip
PG_BOSS = System(
    "pg-boss", _node("pg_boss"),
    "select not exists (select from pgboss.job where name = 'job' and state <> 'completed')",
    {"workers": 2, "batchSize": 500}, "2 workers, batch 500", (30_000, 0),
)  # fmt: skip


def gated_systems(peers):
    """The peers, and the two queues that are only measured with and without a gate."""
    if not (has_oban := util.find_spec("oban")):
        print("Leaving out Oban, which needs Python 3.12 or later.", file=sys.stderr)
    return [*peers, *[PG_BOSS] * (GRAPHILE in peers), *[OBAN] * bool(has_oban)]


def find_peers(folder):
    """Each peer that can run here, with its version. The npm packages are installed into `folder`."""
    try:
        peers = {PGQUEUER: metadata.version("pgqueuer"), PROCRASTINATE: metadata.version("procrastinate")}
    except metadata.PackageNotFoundError as missing:
        sys.exit(f"{missing.name} is not installed. Install the peers with: pip install -e '.[bench]'")
    node = shutil.which("npm") and subprocess.check_output(["node", "-p", "process.versions.node"], text=True)
    if not node or int(node.split(".")[0]) < 22:
        print("Leaving out graphile-worker and pg-boss, which need Node 22 or later and npm.", file=sys.stderr)
        return peers
    packages = [f"graphile-worker@{GRAPHILE_VERSION}", f"pg-boss@{PG_BOSS_VERSION}"]
    subprocess.run(
        ["npm", "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", folder, *packages], check=True
    )
    return peers | {GRAPHILE: f"{GRAPHILE_VERSION} on Node {node.split('.')[0]}"}
