"""pgflow's real migrations, fetched from their registry, on stand-ins for Supabase's parts."""

import re
import tarfile
from pathlib import Path

from drydock.systems.pgflow.sample.database import install_migrations, install_stand_ins, without_extensions
from tests.support.node import fetched, npm

PGFLOW = "0.18.0"
FILES_BY_SCHEMA = {"0.14": 20, "0.18": 29}


def migrations_folder():
    """All 29 files, unchanged but for the three CREATE EXTENSION lines. Do not write to it."""
    return fetched(f"pgflow-{PGFLOW}", _download) / "migrations"


def migration_files(schema="0.18"):
    return sorted(migrations_folder().glob("*.sql"))[: FILES_BY_SCHEMA[schema]]


def install_pgflow(dsn, schema="0.18"):
    """`schema` is "0.14" or "0.18". Nothing runs the cron jobs: call `pgflow.ensure_workers()` yourself."""
    files = migration_files(schema)
    install_stand_ins(dsn)
    install_migrations(dsn, files)


def _download(scratch):
    npm(scratch, "pack", f"@pgflow/core@{PGFLOW}")

    unpacked = scratch / "unpacked"
    (unpacked / "migrations").mkdir(parents=True)
    with tarfile.open(next(scratch.glob("*.tgz"))) as package:
        for member in package:
            if re.fullmatch(r"package/dist/supabase/migrations/\w+\.sql", member.name):
                text = without_extensions(package.extractfile(member).read().decode())
                (unpacked / "migrations" / Path(member.name).name).write_bytes(text.encode())
    return unpacked
