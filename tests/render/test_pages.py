"""Markdown, the project's site and a user's."""

import html
import json
import re
import socket
import statistics
import textwrap
import urllib.request
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import markdown
import postgast
import psutil
import pytest
from markdown_it import MarkdownIt

from drydock.cli.main import COMMANDS
from drydock.db.errors import InvalidInputError
from drydock.engine.actions.registry import known_actions
from drydock.engine.planning.json_schema import runbook_schema
from drydock.engine.planning.loader import load_runbook, shipped_runbooks
from drydock.render.markup import as_markdown, code
from drydock.render.procedure import as_markdown_page
from drydock.render.psql.script import write_script
from drydock.render.site.building import build_site
from drydock.targets.registry import find_target
from tests.support.runs import write_runbook
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
MARKUP = "<img src=x onerror=alert(1)> [a](b) *c* _d_ `e` | &amp; \\ ~~f~~ {: #g} ```"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.loads, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.loads += [value for name, value in attrs if name == "src" or (name, tag) == ("href", "link")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("value", [MARKUP, "# a", "- a", "1. a", "> a", "=== a", "a_b_c __d__", "![a](b)", "a|b"])
def test_a_value_reads_the_same_in_both_markdown_dialects(value):
    for convert in (MarkdownIt("commonmark").enable(["table", "strikethrough"]).render, _python_markdown):
        for source in (as_markdown(value), code(value), f"| |\n|-|\n| {as_markdown(value)} |"):
            page = Page(convert(str(source)))
            assert page.text.strip() == value
            assert page.tags <= {"p", "code", "table", "thead", "tbody", "tr", "th", "td"}


def _python_markdown(source):
    return markdown.markdown(source, extensions=["tables"])


def test_render_needs_no_database(cli):
    page = cli("render", "update-workers", "-p", "function=emails").stdout
    assert "drydock run update-workers -p function=emails -p version=VERSION -p deploy=COMMAND" in page
    assert "Fence emails by disabling it" in page
    assert "- **Undo:** The recorded value is put back" in page
    script = cli("render", "update-workers", "-p", "function=emails", "--format", "sql").stdout
    assert "```sh\n<deploy>\n```" in page
    drain = re.search(r"```sql\n(with running.*?)\)\n(select.*?);\n```", page, re.DOTALL)
    assert drain[1] in script and textwrap.indent(drain[2], "    ") in script


def test_a_question_gets_no_second_stop(cli, tmp_path):
    (book := tmp_path / "ship.yaml").write_text("name: ship\nsteps:\n- approve: Ship it?\n- sleep: 1s")
    assert {"Ask: Ship it?", "Sleep for 1s."} <= set(cli("render", book).stdout.splitlines())


@pytest.mark.parametrize("name", shipped_runbooks())
def test_a_page_has_only_plain_sql_and_most_of_it_short(name):
    page = as_markdown_page(write_script(load_runbook(name), {}, find_target("native")), name)
    blocks = re.findall(r"```sql\n(.*?)\n```", page, re.DOTALL)
    assert statistics.median(len(block.splitlines()) for block in blocks) < 15
    for block in blocks:
        assert "dd_" not in block and postgast.parse(re.sub(r"<[a-z_ ]+>", "null", block))


def test_the_projects_site_builds_strictly_and_loads_nothing_from_elsewhere(cli, tmp_path):
    build = cli.spawn(["mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path / "site"])
    assert build.wait() == 0, build.output
    site = tmp_path / "site"
    for path in set(site.rglob("*.html")) - {site / "404.html"}:
        source = path.read_text()
        assert 'class="mermaid"' not in source
        for address in re.findall(r'<(?:script|link|img)\b[^>]*? (?:src|href)="([^"]*)"', source):
            assert (path.parent / address).is_file(), f"{path.name} loads {address}"

    for name in shipped_runbooks():
        assert (site / f"procedures/{name}.native.sql").is_file()
    assert not any("cannot be shown" in path.read_text() for path in site.glob("procedures/*.html"))
    assert (site / "procedures/update-workers.pgflow.sql").is_file()
    rollout = (site / "procedures/update-workers.html").read_text()
    assert "Deprecated workers don't count as alive" in html.unescape(rollout)
    assert re.findall(r'dd-held"><a [^>]*><b>\d+</b>(\w+)', rollout) == [
        "fence",
        "deprecate",
        "drain",
        "deploy",
        "retire",
    ]
    for page, names in {"commands": COMMANDS, "actions": known_actions(), "sql": ["enqueue", "jobs"]}.items():
        assert set(names) <= set(re.findall(r'<h\d id="([^"]+)"', (site / f"reference/{page}.html").read_text()))
    assert json.loads((site / "reference/runbook.schema.json").read_text()) == runbook_schema()
    assert list(site.rglob("actions.html")) == [site / "reference/actions.html"]
    glossary = re.search("<article.*</article>", (site / "manual/glossary.html").read_text(), re.DOTALL)[0]
    assert 'href="../reference/actions.html"' in glossary


@pytest.fixture
def folder(tmp_path):
    said = json.dumps(MARKUP)
    body = f"""
        summary: {said}
        description: "Use **care** with `<this>`. <script>alert(1)</script>"
        params:
          text: {{help: {said}, default: {said}}}
          names: {{many: true}}
          replica: {{default: "postgresql://app:hunter2@db/app", help: "Like host=db password=hunter2"}}
        steps:
          - {{id: say, why: {said}, if_wrong: {said}, shell: "echo {{{{ text }}}} '\\n```\\n</div><img src=x>'"}}
          - {{id: hard, sql: "select {{{{ names | sort | first }}}}"}}
          - {{id: leaky, shell: "psql postgresql://app:hunter2@db/app"}}
    """
    write_runbook(tmp_path, body, "mine")
    (tmp_path / "drydock.yaml").write_text("environments: {prod: {dsn: 'postgresql://app:hunter2@db/app'}}")
    (tmp_path / "on-call.md").write_text("# On call\n")
    return tmp_path


def test_a_users_site_keeps_text_as_text_and_publishes_no_password(folder):
    (site := folder / "site").mkdir()
    (site / ".drydock-site").touch()
    (site / "stale.html").touch()
    assert build_site(folder, site, "Ops", "drydock.cli.main:build_app") == 1
    page = Page(re.search("<article.*</article>", (site / "procedures/mine.html").read_text(), re.DOTALL)[0])
    assert not page.tags & {"img", "script"}
    assert page.text.count(MARKUP) >= 5
    assert "Use care with <this>." in page.text
    assert "because of step hard: {{ names | sort | first }} cannot be worked out" in page.text
    assert (site / "on-call.html").exists()
    actions = (site / "reference/actions.html").read_text()
    assert 'href="runbook.schema.json"' in actions and "glossary.md" not in actions
    assert all(f'<a href="#{name}"><code>' in actions for name in known_actions())
    assert not (site / "stale.html").exists()
    assert not any(b"hunter2" in path.read_bytes() for path in site.rglob("*") if path.is_file())


def test_links_between_a_runbook_and_the_pages_beside_it_lead_there(tmp_path):
    (folder := tmp_path / "ops" / "search").mkdir(parents=True)
    links = "[notes](on%20call.md#paging) ![map](../map.svg) [other](other.yaml) `[code](other.yaml)`"
    write_runbook(folder, f"description: '{links}'\nsteps: [sleep: 1s]", "reindex")
    write_runbook(folder, "steps: [sleep: 1s]", "other")
    (folder / "on call.md").write_text("# Paging\n\nUse [this][1].\n\n[1]: ./reindex.yaml#steps\n")
    (folder.parent / "map.svg").write_text("<svg/>")
    build_site(folder.parent, site := tmp_path / "site", "Ops", "")

    def links_of(page):
        article = re.search("<article.*</article>", (site / page).read_text(), re.DOTALL)[0]
        return set(re.findall(r'(?:href|src)="([^"]+)"', article))

    assert {"../search/on%20call.html#paging", "../map.svg", "other.html"} <= links_of("procedures/reindex.html")
    assert "../procedures/reindex.html#steps" in links_of("search/on call.html")
    assert "[code](other.yaml)" in (site / "procedures/reindex.html").read_text()


@pytest.mark.parametrize("output", ["theirs", "theirs/work.txt", "."])
def test_build_leaves_a_folder_that_it_did_not_make(folder, output):
    (folder / "theirs").mkdir()
    (folder / "theirs/work.txt").write_text("precious")
    with pytest.raises(InvalidInputError, match="did not make"):
        build_site(folder, folder / output, "Ops", "")
    assert (folder / "theirs/work.txt").read_text() == "precious"


def test_a_faulty_runbook_is_named_and_nothing_is_built(folder):
    write_runbook(folder, "steps: [{shel: make}]", "faulty")
    with pytest.raises(InvalidInputError, match=r"faulty\.yaml:2"):
        build_site(folder, folder / "site", "Ops", "")
    assert not (folder / "site").exists()


def test_serve_listens_on_loopback_only(cli, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    server = cli.start("docs", "serve", ".", "--port", port)
    server.wait_for_output(f"http://127.0.0.1:{port}")
    listening = [each.laddr for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]

    def fetched():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/procedures/mine.html") as response:
            return response.read().decode()

    assert "dd-diagram" in wait_until(fetched)
    server.send_signal(2)
    assert server.wait() == 0
