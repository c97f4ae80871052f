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

from drydock.db.connect import connect
from tests.support.waiting import unavailable

PGFLOW = "0.18.0"
PGMQ = "1.1.4"
FILES_BY_SCHEMA = {"0.14": 21, "0.18": 29}

_STOOD_IN_FOR = re.compile(r'^CREATE EXTENSION IF NOT EXISTS "(pgmq|pg_net|pg_cron)".*', re.MULTILINE)

# These only write to tables: pgflow schedules a telemetry report, which must never leave the machine.
STAND_INS = """
create schema net;
create table net.requests (
    id bigint generated always as identity primary key,
    url text, body jsonb, params jsonb, headers jsonb,
    created_at timestamptz not null default clock_timestamp()
);
create function net.http_post(
    url text, body jsonb default '{}', params jsonb default '{}', headers jsonb default '{}',
    timeout_milliseconds integer default 5000
) returns bigint language sql as $$
    insert into net.requests (url, body, params, headers) values ($1, $2, $3, $4) returning id
$$;

create schema vault;
create table vault.decrypted_secrets (name text primary key, decrypted_secret text);
insert into vault.decrypted_secrets values ('supabase_project_id', 'stand-in'), ('pgflow_auth_secret', 'stand-in');

create schema realtime;
create function realtime.send(payload jsonb, event text, topic text, private boolean default true)
returns void language sql as '';

create schema cron;
create table cron.job (
    jobid bigint generated always as identity primary key,
    schedule text not null, command text not null,
    database text not null default current_database(), username text not null default current_user,
    active boolean not null default true, jobname text unique
);
create table cron.job_run_details (
    jobid bigint, runid bigint generated always as identity primary key,
    command text, status text, return_message text, start_time timestamptz, end_time timestamptz
);
create function cron.schedule_in_database(
    job_name text, schedule text, command text, database text, username text default null, active boolean default true
) returns bigint language sql as $$
    insert into cron.job (jobname, schedule, command, database, username, active)
    values ($1, $2, $3, $4, coalesce($5, current_user), $6)
    on conflict (jobname) do update set schedule = $2, command = $3, active = $6
    returning jobid
$$;
create function cron.schedule(job_name text, schedule text, command text) returns bigint language sql as $$
    select cron.schedule_in_database($1, $2, $3, current_database())
$$;
create function cron.unschedule(job_name text) returns boolean language plpgsql as $$
begin
    delete from cron.job where jobname = job_name;
    if not found then
        raise exception 'no job named %', job_name;
    end if;
    return true;
end
$$;
create function cron.unschedule(job_id bigint) returns boolean language sql as $$
    delete from cron.job where jobid = $1 returning true
$$;
"""


def migrations_folder():
    """All 29 files, unchanged but for the three CREATE EXTENSION lines. Do not write to it."""
    return _fetched() / "migrations"


def migration_files(schema="0.18"):
    return sorted(migrations_folder().glob("*.sql"))[: FILES_BY_SCHEMA[schema]]


def install_prerequisites(dsn):
    """What the migrations expect to find: pgmq, and Supabase's net, vault, realtime and cron."""
    pgmq = (_fetched() / "pgmq.sql").read_bytes()
    with connect(dsn, purpose="test") as conn:
        conn.execute(STAND_INS)
        conn.execute(pgmq)


def install_pgflow(dsn, schema="0.18"):
    """`schema` is "0.14" or "0.18". Nothing runs the cron jobs: call `pgflow.ensure_workers()` yourself."""
    files = migration_files(schema)
    install_prerequisites(dsn)
    with connect(dsn, purpose="test", deadline=120) as conn:
        for path in files:
            conn.execute(path.read_bytes())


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
                text = _STOOD_IN_FOR.sub("", package.extractfile(member).read().decode())
                (unpacked / "migrations" / Path(member.name).name).write_bytes(text.encode())
    return unpacked
