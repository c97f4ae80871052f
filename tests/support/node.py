"""Packages from the npm registry, fetched into the tests' cache once."""

import fcntl
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.waiting import unavailable


def fetched(name, download):
    """The folder of that name in the cache. `download(scratch)` makes it, inside scratch, and returns it."""
    folder, failure = _fetch_once(name, download)
    if failure:
        unavailable(f"{name} cannot be fetched: {failure}")
    return folder


def npm(folder, *arguments):
    command = ["npm", *arguments, "--ignore-scripts"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, timeout=75)


def node_modules(package, release):
    """A folder for NODE_PATH, with that release. Skips unless the node on PATH is new enough for the queues."""
    if not _has_new_node():
        unavailable(f"{package} needs Node 22.18 or later on PATH")
    return fetched(f"{package}-{release}", _installer(f"{package}@{release}")) / "node_modules"


def on_node_path(package, release):
    """For a fixture to yield from."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE_PATH", str(node_modules(package, release)))
        yield


@functools.cache
def _installer(package):
    def install(scratch):
        (project := scratch / "project").mkdir()
        npm(project, "install", "--prefix=.", "--no-audit", "--no-fund", package)
        return project

    return install


@functools.cache
def _has_new_node():
    try:
        version = subprocess.check_output(["node", "--print", "process.versions.node"], text=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return tuple(map(int, version.split(".")[:2])) >= (22, 18)


@functools.cache
def _fetch_once(name, download):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drydock-tests"
    folder = cache / name
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=cache) as scratch:
                    download(Path(scratch)).rename(folder)
    except (OSError, subprocess.SubprocessError) as error:
        return None, f"{error} {getattr(error, 'stderr', '') or ''}"[:500]
    return folder, None
