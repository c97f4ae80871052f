"""Folders, file names, markers, directives and splitting. No database is needed."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drydock.db.errors import InvalidInputError
from drydock.migrate.reading import lexer
from drydock.migrate.reading.directives import Contract
from drydock.migrate.reading.folder import read_folder
from drydock.migrate.reading.new import create_migration
from drydock.migrate.reading.script import read_script
from tests.migrate.conftest import Project


@pytest.fixture
def read(tmp_path):
    return lambda files: read_folder(Project(tmp_path, None, None).write(files).folder)


@pytest.mark.parametrize(
    "names",
    [
        ["2_b.sql", "10_a.sql", "0011-c.SQL", "12.sql"],
        ["20240131120000_init.sql", "20240201000000_with.dots.sql"],
        ["V1__a.sql", "V1.2__b.sql", "sub/V1_10__c.sql", "v2__d.sql"],
    ],
)
def test_versions_sort_as_numbers(read, names):
    found = read(dict.fromkeys(names, "") | {"README.md": "", "..data/1_copy.sql": ""})
    assert [each.file for each in found] == names


@pytest.mark.parametrize(
    "files",
    [
        {"1_a.up.sql": "select 1", "1_a.down.sql": "\n\n\nselect 2"},
        {"V1__a.sql": "select 1", "U1__a.sql": "\n\n\nselect 2"},
        {"1_a.sql": "-- migrate:up\nselect 1;\n-- migrate:down\nselect 2;"},
        {"1_a.sql": "\ufeff--MIGRATE:UP\r\nselect 1;\r\n  -- migrate:down \r\nselect 2;"},
        {"1_a.sql": "-- +goose Up\nselect 1;\n-- +goose Down\nselect 2;"},
    ],
)
def test_the_halves_are_told_apart(read, files):
    (migration,) = read(files)
    assert [each.sql for each in migration.up.script.statements] == ["select 1"]
    assert [(each.sql, each.line) for each in migration.down.script.statements] == [("select 2", 4)]


def test_dbmates_option_holds_for_its_own_half(read):
    (migration,) = read({"1_a.sql": "-- migrate:up transaction:false\nselect 1;\n-- migrate:down\nselect 2;"})
    assert migration.up.script.why_stepwise() and not migration.down.script.why_stepwise()


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"seed.sql": ""}, "seed.sql has no place"),
        ({"R__views.sql": "", "1_a.sql": ""}, "R__views.sql has no place"),
        ({"archive/1_old.sql": ""}, "archive/1_old.sql is further down"),
        ({"1_a.sql": "", "001_b.sql": ""}, "001_b.sql and 1_a.sql both have version 1"),
        ({"V1__a.sql": "", "V1.0__b.sql": ""}, "both have version 1"),
        ({"1_a.down.sql": ""}, "has no up file"),
        ({"1_a.up.sql": "", "1_b.down.sql": ""}, "1_b.down.sql has no up file"),
        ({"1_a.sql": "select 1;\n-- migrate:down\n"}, "no up marker"),
        ({"1_a.sql": "select 1;\nselect 'é'".encode("latin-1")}, "1_a.sql:2: this is not UTF-8"),
        ({"1_a.sql": "select 1".encode("utf-16-le")}, "UTF-16"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(read, files, complaint):
    with pytest.raises(InvalidInputError, match=re.escape(complaint)):
        read(files)


def test_checksums_ignore_bom_and_line_endings_only(read):
    saved = ["select 'a';\nselect 2;\n", "\ufeffselect 'a';\r\nselect 2;\r\n", "select 'a';\rselect 2;"]
    *same, other = read({f"{n}_a.sql": text for n, text in enumerate([*saved, "select 'A';\nselect 2;\n"])})
    assert {each.up.checksum for each in same} == {same[0].up.checksum} != {other.up.checksum}
    assert same[1].up.text == same[0].up.text


def test_a_carriage_return_that_ends_no_line_is_data(read):
    unix, windows = read({"1_a.sql": "select 'a\rb\nc';\n", "2_a.sql": "select 'a\rb\r\nc';\r\n"})
    assert unix.up.text == windows.up.text == "select 'a\rb\nc';\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("select 'é';\n\n\\i other.sql\n", "f:3: \\i is a psql command"),
        ("select 1\n\\gexec 12abc '\n", "f:2: \\gexec is a psql command"),
        ("select 'é日本';\nselect 'open;\n\n", "f:2: unterminated quoted string"),
        ("select 1;\n/* open", "f:2: unterminated /* comment"),
        ("select 1;\nselect E'\\xff';", "f:2: invalid byte sequence"),
        ("select 1;\nbegin;\ncreate table a ();", "f:2: this BEGIN has no COMMIT"),
        ("copy t from stdin; select 1;\n\\.\n", "f:1: Nothing may follow"),
        ("\n-- drydock:contarct versions=v1", "Did you mean contract?"),
        ("-- drydock: contracts versions=v1", "Did you mean contract?"),
        ("-- drydock:contract", "names no versions and no kinds"),
        ("-- drydock:contract version=v1", "Did you mean versions"),
        ("-- drydock:contract versions='v1'", "without quotes"),
        ("-- drydock:contract versions=v1 v2", "has no option v2"),
        ("-- drydock:backfill batch=0\nupdate t set a = 1", "batch=0"),
        ("-- drydock:backfill pause=5\nupdate t set a = 1", "f:1: drydock:backfill has a bad pause"),
        ("-- drydock:backfill\ninsert into t values (1)", "cannot batch what follows"),
        ("-- drydock:verify\ndrop table t", "needs a query"),
        ("select 1;\n-- drydock:verify", "f:2: drydock:verify has no statement"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_line(text, complaint):
    with pytest.raises(InvalidInputError, match=re.escape(complaint)):
        read_script("f", text)


def test_directives_are_read_from_comments_only():
    text = "--Drydock: Contract versions = v1, V2 kinds=a\n-- Drydock: see ticket\nselect '\n-- drydock:nonsense\n';"
    assert read_script("f", text).contracts == [Contract(versions=("v1", "V2"), kinds=("a",))]


def test_syntax_that_the_parser_does_not_know_is_left_to_the_server():
    script = read_script("f", "repack concurrently t using (a; b); create property graph g")
    assert [each.words[0] for each in script.statements] == ["repack", "create"]


STATEMENTS = ["select 'a;\n''é'", "select $x$;\n$$;$x$", 'select 1 as "a;\n"', "select (\n1 /* ;\n' */\n)", "select 2"]
STATEMENTS += ["select E'a, \\''\n'b\\'; ', 1e5 -- c, d; 'e\n, $tag$, $tag$", "create rule r as do (a; b, c)"]
COPY = "copy t from stdin;\n'\t/*\t$$\t1x\n\\.\n"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from([*STATEMENTS, COPY]), max_size=12), st.integers(1, 60))
def test_where_the_lexers_window_ends_makes_no_difference(parts, window):
    pieces = [part if part is COPY else f"{part}; -- ;'\n" for part in parts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lexer, "_WINDOW", window)
        found = read_script("f", "".join(pieces)).statements
    assert [each.sql for each in found] == [part.partition(";")[0] if part is COPY else part for part in parts]
    assert [each.line for each in found] == ["".join(pieces[:n]).count("\n") + 1 for n in range(len(parts))]


@pytest.mark.parametrize("between", [",", ", -- a row\n"])
def test_a_long_statement_is_never_lexed_whole(monkeypatch, between):
    sizes, tokens = [], lexer.tokens
    monkeypatch.setattr(lexer, "_WINDOW", 100)
    monkeypatch.setattr(lexer, "tokens", lambda source: sizes.append(len(source)) or tokens(source))
    text = "insert into t values " + between.join(["(1,'a b')"] * 500)
    assert [each.sql for each in read_script("f", text).statements] == [text]
    assert max(sizes) < 200


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, r"0001_add_email\.sql"),
        ({"009_a.sql": ""}, r"010_add_email\.sql"),
        ({"V1.4__a.sql": ""}, r"V2__add_email\.sql"),
        ({"20240131120000_a.sql": ""}, r"20(2[5-9]|[3-9]\d)\d{10}_add_email\.sql"),
        ({"01_a.up.sql": ""}, r"02_add_email\.up\.sql 02_add_email\.down\.sql"),
    ],
)
def test_a_new_file_follows_the_folders_style(read, tmp_path, files, expected):
    read(files)
    assert re.fullmatch(expected, " ".join(path.name for path in create_migration(tmp_path, "../Add email")))
    assert len(read_folder(tmp_path)) == len(files) + 1


def test_a_new_file_gets_the_folders_markers(read, tmp_path):
    read({"1_a.sql": "-- migrate:up\n"})
    assert create_migration(tmp_path, "b")[0].read_text().split() == ["--", "migrate:up", "--", "migrate:down"]
