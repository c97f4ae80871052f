"""The generated files of a site, by their path in it."""

import json
import os
from importlib.metadata import entry_points
from pathlib import Path

from drydock.bundled import PROCEDURES
from drydock.db.errors import InvalidInputError
from drydock.engine.language.problems import RunbookError
from drydock.engine.planning.json_schema import runbook_schema
from drydock.engine.planning.lint import lint
from drydock.engine.planning.loader import find_runbooks, load_runbook
from drydock.render.markup import MARKDOWN
from drydock.render.procedure import as_site_page, slug
from drydock.render.psql.script import Script, write_script
from drydock.render.site.references import actions_page, sql_page
from drydock.targets.registry import DEFAULT_TARGET, find_target

Procedures = dict[str, list[Script]]
"""By page name, a runbook on each target that can run it."""


def read_procedures(folder: Path) -> Procedures:
    paths = find_runbooks(str(folder))
    if problems := sorted({problem for path in paths for problem in lint(path)}):
        raise RunbookError(problems)
    installed = entry_points(group="drydock.targets").names
    targets = [find_target(name) for name in sorted(installed, key=lambda name: (name != DEFAULT_TARGET, name))]
    procedures: Procedures = {}
    for runbook in map(load_runbook, paths):
        name = slug(runbook.name)
        if name in procedures:
            origins = f"{procedures[name][0].runbook.origin} and {runbook.origin}"
            raise InvalidInputError(f"{origins} would both be the page {name}.", "Change the name: in one of them.")
        scripts = [write_script(runbook, {}, target, for_page=True) for target in targets]
        procedures[name] = [script for script in scripts if not script.lacking] or scripts[:1]
    return dict(sorted(procedures.items()))


def procedure_files(procedures: Procedures, folder: Path) -> dict[str, str]:
    files = {}
    for name, scripts in procedures.items():
        origin = Path(scripts[0].runbook.origin)
        reference = origin.stem if origin.parent == PROCEDURES else os.path.relpath(origin, folder.parent)
        files[f"procedures/{name}.md"] = as_site_page(scripts, reference)
        files |= {f"procedures/{name}.{s.target.name}.sql": s.text() for s in scripts if not s.obstacles}
    return files


def procedure_list(procedures: Procedures, title: str, folder: str = "") -> str:
    return MARKDOWN.get_template("procedures.md.j2").render(procedures=procedures, title=title, folder=folder)


def reference_files() -> dict[str, str]:
    return {
        "reference/actions.md": actions_page(),
        "reference/sql.md": sql_page(),
        "reference/runbook.schema.json": json.dumps(runbook_schema(), indent=2) + "\n",
    }
