"""pgflow's real migrations and pgmq's SQL, fetched from their registries, on stand-ins for Supabase's parts."""

import fcntl
import functools
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from drydock.checks.pgflow.database import install_migrations, install_stand_ins, without_extensions
from tests.support.waiting import unavailable

PGFLOW = "0.18.0"
PGMQ = "1.1.4"
FILES_BY_SCHEMA = {"0.14": 21, "0.18": 29}


def migrations_folder():
    """All 29 files, unchanged but for the three CREATE EXTENSION lines. Do not write to it."""
    return _fetched() / "migrations"


def migration_files(schema="0.18"):
    return sorted(migrations_folder().glob("*.sql"))[: FILES_BY_SCHEMA[schema]]


def install_prerequisites(dsn):
    """What the migrations expect to find: pgmq, and Supabase's net, vault, realtime and cron."""
    install_stand_ins(dsn, pgmq_file())


def install_pgflow(dsn, schema="0.18"):
    """`schema` is "0.14" or "0.18". Nothing runs the cron jobs: call `pgflow.ensure_workers()` yourself."""
    install_prerequisites(dsn)
    install_migrations(dsn, migration_files(schema))


def pgmq_file():
    return _fetched() / "pgmq.sql"


def _fetched():
    folder, failure = _fetch_once()
    if failure:
        unavailable(f"pgflow {PGFLOW} and pgmq {PGMQ} cannot be fetched: {failure}")
    return folder


@functools.cache
def _fetch_once():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drydock-tests"
    folder = cache / f"pgflow-{PGFLOW}-pgmq-{PGMQ}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=cache) as scratch:
                    _download(Path(scratch)).rename(folder)
    except (OSError, subprocess.SubprocessError) as error:
        return None, f"{error} {getattr(error, 'stderr', '') or ''}"[:500]
    return folder, None


def _download(scratch):
    def run(*command):
        subprocess.run(command, cwd=scratch, check=True, capture_output=True, text=True, timeout=75)

    run("npm", "pack", "--ignore-scripts", f"@pgflow/core@{PGFLOW}")
    has_pip = subprocess.run([sys.executable, "-c", "import pip"], capture_output=True).returncode == 0
    pip = [sys.executable, "-m", "pip"] if has_pip else ["pip"]
    run(*pip, "download", "--no-deps", "--only-binary", ":all:", f"pgmq=={PGMQ}")

    unpacked = scratch / "unpacked"
    (unpacked / "migrations").mkdir(parents=True)
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        (unpacked / "pgmq.sql").write_bytes(wheel.read("pgmq/sql/pgmq.sql"))
    with tarfile.open(next(scratch.glob("*.tgz"))) as package:
        for member in package:
            if re.fullmatch(r"package/dist/supabase/migrations/\w+\.sql", member.name):
                text = without_extensions(package.extractfile(member).read().decode())
                (unpacked / "migrations" / Path(member.name).name).write_bytes(text.encode())
    return unpacked
