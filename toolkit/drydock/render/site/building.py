"""Builds or serves the site of any folder of runbooks, with no MkDocs configuration of the user's."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from drydock.db.errors import ConfigurationError, InvalidInputError
from drydock.render.site.pages import read_procedures

MARKER = ".drydock-site"
_NAV = ["index.md*", "README.md*", {"Procedures": ["procedures/*"]}, {"Reference": ["reference/*"]}, {"Pages": ["*"]}]


def build_site(folder: Path, output: Path, title: str, cli: str) -> int:
    """Returns how many runbooks the site has."""
    with _settings(folder, title, cli) as (settings, runbooks):
        from mkdocs.commands.build import build
        from mkdocs.config import load_config

        _claim(output, folder)
        build(load_config(**settings, site_dir=str(output.resolve())))
    return runbooks


def serve_site(folder: Path, port: int, title: str, cli: str) -> None:
    """On loopback only, until interrupted."""
    with _settings(folder, title, cli) as (settings, _):
        from mkdocs.commands.serve import serve

        logging.getLogger("mkdocs").setLevel(logging.INFO)
        try:
            serve(**settings, dev_addr=f"127.0.0.1:{port}")
        except OSError as error:
            raise InvalidInputError(f"Cannot serve on port {port}: {error.strerror}.", "Give another --port.") from None


@contextmanager
def _settings(folder: Path, title: str, cli: str) -> Iterator[tuple[dict[str, Any], int]]:
    if not find_spec("mkdocs") or not find_spec("material"):
        raise ConfigurationError("The site needs MkDocs.", "Install it with: pip install 'pg-drydock[docs]'")
    from mkdocs.exceptions import MkDocsException

    if not folder.is_dir():
        raise InvalidInputError(f"{folder} is not a folder.", "Give the folder that holds your runbooks.")
    runbooks = len(read_procedures(folder))
    with tempfile.TemporaryDirectory(prefix="drydock-docs-") as scratch:
        Path(scratch, "docs").mkdir()
        settings = {
            "INHERIT": str(Path(__file__).with_name("theme.yml")),
            "site_name": title,
            "plugins": {"drydock": {"folder": str(folder.resolve()), "cli": cli}},
            "nav": _NAV,
        }
        YAML().dump(settings, Path(scratch, "mkdocs.yml"))
        try:
            yield {"config_file": str(Path(scratch, "mkdocs.yml"))}, runbooks
        except MkDocsException as error:
            raise InvalidInputError(f"The site was not built. {error.__context__ or error.message}") from None


def _claim(output: Path, folder: Path) -> None:
    """MkDocs empties the folder that it builds in, so that must be one of ours."""
    is_ours = (output / MARKER).is_file() and not folder.resolve().is_relative_to(output.resolve())
    if output.exists() and not is_ours and (not output.is_dir() or any(output.iterdir())):
        raise InvalidInputError(
            f"{output} holds files that drydock docs did not make, and was left as it is.", "Give another --output."
        )
    output.mkdir(parents=True, exist_ok=True)
    (output / MARKER).write_text("drydock docs build empties this folder.\n")
