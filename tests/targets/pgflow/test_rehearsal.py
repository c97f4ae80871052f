import json
import shutil

from tests.support import pgflow
from tests.support.runs import write_runbook

UNFENCED = """
    summary: The procedure without its fence.
    steps:
      - {id: deprecate, deprecate: {function: emails}}
      - {id: deploy, deploy: {command: ./ship.sh}}
"""


def test_a_rehearsal_tells_the_fenced_procedure_from_the_unfenced(schema, cli, tmp_path):
    folder = tmp_path / "migrations"
    folder.mkdir()
    (folder / "20250101000000_the_applications_own.sql").write_text("select auth.uid()")
    for path in pgflow.migration_files(schema):
        shutil.copy(path, folder / f"20270101000000_{path.name}")
    books = ["update-workers", write_runbook(tmp_path, UNFENCED)]
    options = ["--target", "pgflow", "--migrations", folder, "--cell", "enabled/deploy/inside/resume", "--json"]
    fenced, unfenced = json.loads(cli("rehearse", *books, *options, expect=1).stdout)["rehearsals"]
    assert [cell["status"] for cell in fenced["cells"]] == ["passed"]
    assert "old-code" in [problem["rule"] for problem in unfenced["cells"][0]["problems"]]


def test_it_says_where_to_find_the_migrations(cli):
    assert "--migrations DIR" in cli("rehearse", "update-workers", "--target", "pgflow", expect=2).stderr
