"""The recipes for systemd and Kubernetes, taken from the page, with real workers. Neither platform itself runs here."""

import configparser
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from drydock import engine
from drydock.processes.tree import ProcessTree, has_variable
from tests.support.runs import Watcher
from tests.support.waiting import scalar, unavailable, wait_until
from tests.support.workers import Jobs

PAGE = (Path(__file__).parents[2] / "runbooks" / "manual" / "how-to" / "platforms.md").read_text()
TASKS = """
import subprocess
from drydock import App

app = App()
app.job("shell")(lambda job: subprocess.run(job.payload, shell=True, check=True).returncode)
"""


def block(language, containing):
    return next(text for text in re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) if containing in text)


def live(conn, column):
    return scalar(conn, f"select {column} from drydock.workers where alive")


@pytest.fixture
def unit(tmp_path):
    """The unit's text, for two releases under a folder of the test's."""
    for version in ("v1", "v2"):
        release = tmp_path / "srv" / "app" / "releases" / version
        release.mkdir(parents=True)
        (release / "tasks.py").write_text(TASKS)
        (release / "release.env").write_text(f"VERSION={version}\n")
        (release / ".venv").symlink_to(sys.prefix)
    (tmp_path / "srv" / "app" / "current").symlink_to("releases/v1")
    return block("ini", "[Service]").replace("/srv/", f"{tmp_path}/srv/")


def test_systemd_accepts_the_unit_and_can_enable_it(unit, tmp_path):
    if not shutil.which("systemd-analyze"):
        unavailable("systemd-analyze is not installed")
    (folder := tmp_path / "etc" / "systemd" / "system").mkdir(parents=True)
    (folder / "emails@.service").write_text(unit)
    verified = subprocess.run(["systemd-analyze", "verify", folder / "emails@.service"], capture_output=True, text=True)
    assert (verified.returncode, "emails@" in verified.stderr) == (0, False), verified.stderr
    subprocess.run(["systemctl", f"--root={tmp_path}", "enable", "emails@1"], check=True)
    assert (folder / "multi-user.target.wants" / "emails@1.service").is_symlink()


def test_moving_the_link_rolls_out_a_unit_that_is_restarted(unit, dsn, conn, cli, tmp_path):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read_string(unit)
    service, done = parser["Service"], threading.Event()
    assert (service["Restart"], service["KillMode"], service["User"]) == ("always", "mixed", "app")
    variables = shlex.quote(re.findall(r"EnvironmentFile=(.*)", unit)[0])
    start = f". {variables} && cd {shlex.quote(service['WorkingDirectory'])} && exec {service['ExecStart']}"

    def restart_always():
        while not done.is_set():
            worker = cli.spawn(["sh", "-c", start])
            wait_until(lambda: worker.poll() is not None or done.is_set(), timeout=180)  # noqa: B023

    (systemd := threading.Thread(target=restart_always)).start()
    try:
        wait_until(lambda: live(conn, "version") == "v1")
        command = block("console", "update-workers").splitlines()[0].replace("/srv/", f"{tmp_path}/srv/")
        cli(*shlex.split(command)[2:], "--yes")
    finally:
        done.set()
        systemd.join()
    assert (live(conn, "version"), Path(psutil.Process(live(conn, "pid")).cwd()).name) == ("v2", "v2")


@pytest.fixture
def container(dsn, cli, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    deployment = YAML(typ="safe").load(block("yaml", "kind: Deployment"))["spec"]
    assert deployment["selector"]["matchLabels"] == deployment["template"]["metadata"]["labels"]
    [spec] = deployment["template"]["spec"]["containers"]
    assert not re.search(r"\$[($]", spec["command"][-1]), "Kubernetes would rewrite these"
    yield cli.spawn(spec["command"], {"VERSION": "v1", "POD": str(tmp_path)})
    ProcessTree(mark=has_variable("POD", str(tmp_path))).stop(0)


def test_a_container_outlasts_retirement_and_has_a_worker_after_an_abort(container, dsn, conn, tmp_path):
    wait_until(lambda: live(conn, "pid"))
    (tmp_path / "book.yaml").write_text(
        "name: book\nsteps: [{record: emails}, {retire: {function: emails, keep: v2}}, {assert: select false}]"
    )
    assert not engine.run(tmp_path / "book.yaml", operator=Watcher(), dsn=dsn, lint=False).ok
    wait_until(lambda: scalar(conn, "select count(*) from drydock.workers where state = 'stopped'") >= 2)
    assert engine.abort(operator=Watcher(), dsn=dsn).ok
    Jobs(conn).wait_for(Jobs(conn).add("shell", "true", queue="emails"), "completed")
    assert container.poll() is None


def test_sigterm_to_the_container_lets_a_job_finish(container, conn, tmp_path):
    job_id = Jobs(conn).add("shell", "touch began; until test -e go; do sleep 0.02; done", queue="emails")
    wait_until((tmp_path / "began").exists)
    container.terminate()
    container.wait_for_output("Finishing 1 job first")
    assert container.poll() is None
    (tmp_path / "go").touch()
    assert (container.wait(), Jobs(conn).history(job_id)) == (0, ["completed"])


def test_a_workers_crash_ends_the_container(container, conn):
    psutil.Process(wait_until(lambda: live(conn, "pid"))).kill()
    assert container.wait() == 137
