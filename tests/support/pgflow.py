"""pgflow's real migrations, fetched from their registry, on stand-ins for Supabase's parts."""

import fcntl
import functools
import os
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

from drydock.systems.pgflow.sample.database import install_migrations, install_stand_ins, without_extensions
from tests.support.waiting import unavailable

PGFLOW = "0.18.0"
FILES_BY_SCHEMA = {"0.14": 20, "0.18": 29}


def migrations_folder():
    """All 29 files, unchanged but for the three CREATE EXTENSION lines. Do not write to it."""
    return _fetched() / "migrations"


def migration_files(schema="0.18"):
    return sorted(migrations_folder().glob("*.sql"))[: FILES_BY_SCHEMA[schema]]


def install_pgflow(dsn, schema="0.18"):
    """`schema` is "0.14" or "0.18". Nothing runs the cron jobs: call `pgflow.ensure_workers()` yourself."""
    files = migration_files(schema)
    install_stand_ins(dsn)
    install_migrations(dsn, files)


def _fetched():
    folder, failure = _fetch_once()
    if failure:
        unavailable(f"pgflow {PGFLOW} cannot be fetched: {failure}")
    return folder


@functools.cache
def _fetch_once():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drydock-tests"
    folder = cache / f"pgflow-{PGFLOW}"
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
    command = ["npm", "pack", "--ignore-scripts", f"@pgflow/core@{PGFLOW}"]
    subprocess.run(command, cwd=scratch, check=True, capture_output=True, text=True, timeout=75)

    unpacked = scratch / "unpacked"
    (unpacked / "migrations").mkdir(parents=True)
    with tarfile.open(next(scratch.glob("*.tgz"))) as package:
        for member in package:
            if re.fullmatch(r"package/dist/supabase/migrations/\w+\.sql", member.name):
                text = without_extensions(package.extractfile(member).read().decode())
                (unpacked / "migrations" / Path(member.name).name).write_bytes(text.encode())
    return unpacked
