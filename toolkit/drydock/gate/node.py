"""Runs a sample worker that is written for Node. Its handler calls back, so the sample handler exists only once."""

import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from drydock.checks.fleet.fork_server import FleetError, ForkServer
from drydock.db.errors import InvalidInputError
from drydock.gate.fleet import SampleWorker

# Node is the other end of the pipes: it writes a line for each job, and is answered once the handler has run.
_BRIDGE = """
const [folder, name, script, verb, json] = process.argv.slice(1);
const answers = new Map();
let calls = 0;
const handle = (job, claim, payload) => new Promise((resolve, reject) => {
  answers.set(++calls, (error) => (error ? reject(new Error(error)) : resolve()));
  process.stdout.write(JSON.stringify({ call: calls, job, claim, payload }) + "\\n");
});
console.log = console.info = console.error;

(async () => {
  const main = require("node:module").createRequire(folder + "/package.json").resolve(name);
  const load = (path) => import(require("node:url").pathToFileURL(path));
  const [queue, sample] = [await load(main), await load(script)];
  if (verb === "work") {
    require("node:readline").createInterface({ input: process.stdin })
      .on("line", (line) => { const [call, error] = JSON.parse(line); answers.get(call)(error); answers.delete(call); })
      .on("close", () => process.kill(process.pid, "SIGKILL"));
  }
  const stopping = new Promise((resolve) => process.on("SIGTERM", resolve));
  await sample[verb](queue, JSON.parse(json), handle, stopping);
  process.exit(0);
})().catch((error) => { console.error(error); process.exit(1); });
"""


@dataclass(frozen=True)
class NodeWorker:
    """The script exports `install(package, options)` and `work(package, options, handle, stopping)`.

    `work` calls `handle(id, attempt, payload)` for each job, and returns once `stopping` has come and its jobs are
    done. It connects as the PG* variables say.
    """

    script: Path
    package: str
    release: str
    """The one to suggest."""

    def install(self, dsn: str, **options: object) -> None:
        command = self._command("install", options)
        done = subprocess.run(command, env=_environment(dsn), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise FleetError(f"{self.package} could not install its schema for the sample fleet.", done.stderr[-3000:])

    def work(self, _: ForkServer, sample: SampleWorker, **options: object) -> None:
        site = sample.site
        settings = {"function": sample.function, "queues": site.shape.queues, "concurrency": site.pace.concurrency}
        command, environment = self._command("work", settings | options), _environment(sample.dsn)
        node = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert node.stdin and node.stdout
        answers = node.stdin.fileno()
        signal.signal(signal.SIGTERM, lambda *_: node.terminate())

        def handle(call: int, job: int | str, claim: int, payload: object) -> None:
            error = None
            try:
                site.work(job, claim, sample.function, sample.version, payload, lambda: False)
            except Exception as raised:
                error = repr(raised)[:200]
            # One short write, so that no two answers mix.
            with suppress(BrokenPipeError):
                os.write(answers, f"{json.dumps([call, error])}\n".encode())

        handlers = ThreadPoolExecutor(2 * site.pace.concurrency * len(site.shape.queues))
        for line in node.stdout:
            handlers.submit(handle, **json.loads(line))
        if code := node.wait():
            raise FleetError(f"The {self.package} worker exited with {code}.")

    def _command(self, verb: str, options: dict[str, Any]) -> list[str]:
        folder = self._folder()
        manifest = json.loads((folder / "package.json").read_bytes())
        needed = _numbers(manifest.get("engines", {}).get("node", ""))
        node = shutil.which("node")
        found = subprocess.run([node, "--version"], capture_output=True, text=True).stdout.strip() if node else ""
        if not node or _numbers(found) < needed:
            wanted = f"Node {'.'.join(map(str, needed))} or later" if needed else "Node"
            raise InvalidInputError(
                f"The sample fleet runs the real workers of {self.package} {manifest['version']}, which need {wanted}, "
                + (f"and {node} is {found or 'broken'}." if node else "and there is no node on PATH."),
                "Install it from nodejs.org, or with: nvm install --lts. Then put it first on PATH.",
            )
        return [node, "-e", _BRIDGE, str(folder), self.package, str(self.script), verb, json.dumps(options)]

    def _folder(self) -> Path:
        """Where a program in the current folder would find the package."""
        places = [folder / "node_modules" for folder in (Path.cwd(), *Path.cwd().parents)]
        places += map(Path, filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)))
        for place in places:
            if (place / self.package / "package.json").is_file():
                return (place / self.package).absolute()
        raise InvalidInputError(
            f"The sample fleet runs the queue's real workers, and {self.package} is not in node_modules or NODE_PATH.",
            f"Run this in your project's folder, or install it here: npm install {self.package}@{self.release}",
        )


def _numbers(version: str) -> tuple[int, ...]:
    found = re.search(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def _environment(dsn: str) -> dict[str, str]:
    """With no way to the user's own database, which these packages would take from it."""
    kept = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "LD_LIBRARY_PATH")}
    names = {"dbname": "database", "application_name": "appname"}
    return kept | {f"PG{names.get(key, key).upper()}": str(value) for key, value in conninfo_to_dict(dsn).items()}
