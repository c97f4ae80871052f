import os
import subprocess

import pytest

from drydock.engine.planning.loader import load_runbook
from drydock.render.psql.script import write_script
from drydock.targets.registry import find_target


def script_of(runbook, given=None, target="native"):
    return write_script(load_runbook(runbook), given or {}, find_target(target)).text()


class Psql:
    """Renders a runbook and runs the script with the server's own psql."""

    def __init__(self, program, dsn, folder):
        self.program, self.dsn, self.folder = program, dsn, folder

    def command(self, runbook, given=None, target="native", **variables):
        (self.folder / "script.sql").write_text(script_of(runbook, given, target))
        assignments = [f"--set={name}={value}" for name, value in variables.items()]
        return [str(self.program), "-X", "-d", self.dsn, *assignments, "-f", "script.sql"]

    def __call__(self, runbook, given=None, *, ok=True, env=None, typed="", **variables):
        done = subprocess.run(
            self.command(runbook, given, **variables),
            cwd=self.folder,
            env=os.environ | (env or {}),
            input=typed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == (0 if ok else 3), done.stdout
        return done.stdout


@pytest.fixture
def psql(local_server, dsn, tmp_path):
    return Psql(local_server.bindir / "psql", dsn, tmp_path)
