"""How long a folder of small files takes, start-up included, beside one psql process that is given them all."""

import subprocess
import time

from tests.benchmarks.report import Table, ms
from tests.support.processes import DRYDOCK

FILE = "create table t{0} (id bigint primary key, name text not null);\ncreate index on t{0} (name);\n"


def many_files(rig):
    folder = rig.folder / "many-files"
    folder.mkdir()
    files = [folder / f"{number:04}_table.sql" for number in range(1, rig.sized(300) + 1)]
    for number, file in enumerate(files):
        file.write_text(FILE.format(number))
    commands = {
        "psql": [rig.server.bindir / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", *(f"-f{file}" for file in files), "-d"],
        "`drydock migrate up`": [*DRYDOCK, "migrate", "up", folder, "--dsn"],
    }

    def run(name):
        dsn = rig.server.create_database("many_files")
        began = time.perf_counter()
        subprocess.run([*commands[name], dsn], capture_output=True, check=True)
        seconds = time.perf_counter() - began
        rig.server.drop_database("many_files")
        return {"seconds": seconds}

    figures = rig.interleave(commands, run, is_close=True)
    ratios = {name: figure["seconds"] / figures["psql"]["seconds"] for name, figure in figures.items()}
    rows = [(name, ms(figures[name]["seconds"]), f"{ratio:.1f}") for name, ratio in ratios.items()]
    goals = {"At most 2.5 times psql's time": max(ratios.values()) <= 2.5}
    return Table((f"{len(files)} small files", "Time", "Times psql's"), rows, goals)
