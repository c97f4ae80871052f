"""The page of update-workers, followed as a person would: each block pasted whole, and its expectation checked."""

import re
import subprocess

import pytest
from psycopg.rows import dict_row

from drydock.db.connect import connect
from tests.support.pgflow_site import Site
from tests.support.runs import SqlWorker, is_enabled, replacement_when, retired_versions, set_enabled
from tests.support.waiting import scalar, wait_until
from tests.targets.conftest import pgflow_template  # noqa: F401

BLANK = "<recorded value>"
_BLOCK = re.compile(r"```(sql|sh)\n(.*?)\n```\n+((?:Expect|Write down) [^\n]*)?", re.DOTALL)


def blocks_of(cli, target):
    """(language, code, what to expect), after the command that runs the whole runbook."""
    params = ["-pfunction=emails", "-pdeploy=touch deployed", *["-pversion=v2"] * (target == "native")]
    blocks = _BLOCK.findall(cli("render", "update-workers", "--target", target, *params).stdout)
    assert blocks[0][1].startswith("drydock run")
    for code in (code for language, code, _ in blocks if language == "sql"):
        assert not re.search(r"""\\|(?<!:):['"{]?[a-z_]""", code), code
    (restore,) = [code for _, code, expect in blocks if expect == "Expect enabled to be that value."]
    assert BLANK in restore and "true" not in restore
    return blocks[1:]


def paste(conn, code):
    """A client shows what the last statement gives."""
    with conn.cursor(row_factory=dict_row) as cursor:
        cursor.execute(code)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.description else []


def is_as_expected(expect, rows, recorded):
    if expect.startswith("Expect no rows"):
        return not rows
    if expect.startswith("Expect enabled to be"):
        return [row["enabled"] for row in rows] == [recorded if "that value" in expect else "true" in expect]
    if expect.startswith("Expect the verdict pass"):
        return [row["verdict"] for row in rows] == ["pass"] * recorded
    if expect.startswith("Expect the ids of the workers"):
        return bool(rows) and all(row["id"] for row in rows)
    if expect.startswith("Expect a row for each version"):
        return [(row["version"], row["value"]) for row in rows] == [("v1", True)]
    assert not expect, f"This test does not know how to check: {expect}"
    return True


def follow(blocks, conn, folder):
    recorded = None

    def holds(code, expect):
        return is_as_expected(expect, paste(conn, code.replace(BLANK, str(recorded).lower())), recorded)

    for language, code, expect in blocks:
        if language == "sh":
            subprocess.run(code, shell=True, cwd=folder, check=True)
        elif expect.startswith("Write down enabled"):
            (recorded,) = (row["enabled"] for row in paste(conn, code))
        elif "Repeat until" in expect:
            wait_until(lambda code=code, expect=expect: holds(code, expect))
        else:
            assert holds(code, expect), f"{code}\n{expect}"
    assert (folder / "deployed").exists()


@pytest.mark.parametrize("enabled", [True, False])
def test_on_drydocks_queue(cli, conn, dsn, tmp_path, enabled):
    blocks = blocks_of(cli, "native")
    with replacement_when(dsn, tmp_path / "deployed"):
        SqlWorker(conn)
        set_enabled(conn, enabled)
        follow(blocks, conn, tmp_path)
    deprecated = scalar(conn, "select array(select version from drydock.workers where deprecated_at is not null)")
    assert (is_enabled(conn), retired_versions(conn), deprecated) == (enabled, ["v1"], ["v1"])


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("schema", ["0.14", "0.18"])
def test_on_pgflow(cli, new_database, pgflow_template, tmp_path, schema, enabled):  # noqa: F811
    blocks, dsn = blocks_of(cli, "pgflow"), new_database(pgflow_template(schema))
    with connect(dsn, purpose="test") as conn:
        conn.execute("drop schema drydock_ops cascade")
        site = Site(dsn, conn, tmp_path)
        site.add()
        with site.hosting() as hosting:
            wait_until(lambda: hosting.handled)
            site.set_enabled(enabled)
            follow(blocks, conn, tmp_path)
            assert not enabled or site.stop_in_claims(hosting) > 0
        assert site.enabled() == enabled
    assert {worker.code.version for worker in hosting.workers if worker.polling} == ({"v2"} if enabled else set())
