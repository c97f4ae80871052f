"""The MkDocs plugin `drydock`: adds a page for each runbook and the references, and lets the nav use patterns."""

import os
import pkgutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mkdocs.config import base, config_options
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.livereload import LiveReloadServer
from mkdocs.plugins import BasePlugin
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from drydock.db.errors import DrydockError
from drydock.render.site import pages
from drydock.render.site.building import MARKER
from drydock.render.site.links import Links
from drydock.render.site.references import commands_page

_ASSETS = Path(__file__).parent / "assets"
# Nothing else is published from a folder outside docs_dir: drydock.yaml, say, may hold a password.
_PUBLISHED = (".md", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")


class Settings(base.Config):  # type: ignore[no-untyped-call]
    folder = config_options.Dir(exists=True)
    """The runbooks. From one outside docs_dir, Markdown pages and pictures are published too."""
    cli = config_options.Optional(config_options.Type(str))
    """`module:function`, which returns the Typer application to describe."""
    copies = config_options.DictOfItems(config_options.Type(str), default={})
    """By a generated page, its copy in docs_dir. The site leaves the copy out, and links to it lead to that page."""


class DrydockPlugin(BasePlugin[Settings]):  # type: ignore[no-untyped-call]
    def on_config(self, config: MkDocsConfig) -> None:
        self._links = Links()
        config["markdown_extensions"].append(self._links)

    def on_files(self, files: Files, /, *, config: MkDocsConfig) -> Files:
        folder = Path(self.config.folder)
        try:
            procedures = pages.read_procedures(folder)
            generated = pages.procedure_files(procedures, folder) | pages.reference_files()
        except DrydockError as error:
            raise PluginError(str(error)) from None
        if self.config.cli:
            generated["reference/commands.md"] = commands_page(pkgutil.resolve_name(self.config.cli)())
        if not folder.is_relative_to(config.docs_dir):
            for path in _published(folder, Path(config.site_dir)):
                files.append(File(path, str(folder), config.site_dir, config.use_directory_urls))
        sources = {file.src_uri: file.abs_src_path for file in files if file.abs_src_path}
        sources |= {f"procedures/{name}.md": scripts[0].runbook.origin for name, scripts in procedures.items()}
        for place, name in self.config.copies.items():
            if place not in generated or not (copy := files.get_file_from_path(name)):
                raise PluginError(f"copies: {place} must be a generated page, and {name} a file in docs_dir.")
            files.remove(copy)
            sources[place] = sources.pop(copy.src_uri)
        self._links.sources = {place: Path(path).resolve() for place, path in sources.items()}
        if not any(file.dest_uri == "index.html" for file in files):
            generated["index.md"] = pages.procedure_list(procedures, config.site_name, "procedures/")
        elif "procedures/index.md" not in generated:
            generated["procedures/index.md"] = pages.procedure_list(procedures, "Procedures")
        generated |= {f"assets/drydock/{asset.name}": asset.read_text("utf-8") for asset in _ASSETS.iterdir()}
        for path, content in generated.items():
            if own := files.get_file_from_path(path):
                raise PluginError(f"{own.abs_src_path} has the name of a generated page. Rename it.")
            files.append(File.generated(config, path, content=content))
        config["nav"] = config.nav and _navigation(config.nav, files)
        return files

    def on_page_markdown(self, markdown: str, /, *, page: Page, config: MkDocsConfig, files: Files) -> None:
        self._links.page = page.file.src_uri

    def on_serve(self, server: LiveReloadServer, /, *, config: MkDocsConfig, builder: Any) -> LiveReloadServer:
        server.watch(self.config.folder)
        return server


def _published(folder: Path, site: Path) -> Iterator[str]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and Path(parent, name) != site]
        if MARKER in names:
            subfolders.clear()
            continue
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path.relative_to(folder).as_posix() for path in paths if path.suffix.lower() in _PUBLISHED)


def _entries(nav: Any) -> list[str]:
    if isinstance(nav, str):
        return [nav]
    return [name for entry in (nav.values() if isinstance(nav, dict) else nav) for name in _entries(entry)]


def _expanded(nav: list[Any], places: dict[str, str | None]) -> list[Any]:
    entries: list[Any] = []
    for entry in nav:
        if isinstance(entry, str) and "*" in entry:
            entries += [path for path, place in places.items() if place == entry]
        elif isinstance(entry, dict) and isinstance(children := next(iter(entry.values())), list):
            entries += [dict.fromkeys(entry, inner)] if (inner := _expanded(children, places)) else []
        else:
            entries.append(entry)
    return entries


def _navigation(nav: list[Any], files: Files) -> list[Any]:
    """An entry such as `manual/*` stands for the pages that match it, and no more exact entry."""
    exact_first = sorted(_entries(nav), key=lambda entry: ("*" in entry, -len(entry)))
    paths = [file.src_uri for file in sorted(files.documentation_pages(), key=lambda f: (f.name != "index", f.src_uri))]
    return _expanded(nav, {path: next((e for e in exact_first if fnmatchcase(path, e)), None) for path in paths})
