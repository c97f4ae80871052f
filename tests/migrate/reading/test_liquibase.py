"""What Liquibase would leave out does not run, whether a file says so or the changelog that includes it."""

import pytest

from drydock.db.errors import InvalidInputError
from tests.migrate.reading.test_layouts import CREATE, LIQUIBASE, MULTIPLY, cents

FILES = {"1_a.sql": CREATE, "2_b.sql": MULTIPLY}
A, B = (f'<include file="migrations/{name}"/>' for name in FILES)


def xml(*lines):
    return "\n".join(["<databaseChangeLog>", *lines, "</databaseChangeLog>"])


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"master.xml": xml(A, B.replace("/>", ' context="test"/>'))}, r"master\.xml:3: .*context"),
        ({"../Master.XML": xml(A, B.replace("/>", ' labels="demo"/>'))}, r"Master\.XML:3: .*labels"),
        ({"master.xml": xml(A, '<changeSet id="1" author="me"/>', B)}, r"master\.xml:3: .*changeSet"),
        ({"master.xml": xml(A, f"<!--\n{B} -->")}, r"2_b\.sql is not listed in Liquibase's master\.xml"),
        ({"master.xml": xml(B, A)}, r"runs 2_b\.sql before 1_a\.sql"),
        ({"log.yaml": "databaseChangeLog:\n- include: {file: 1_a.sql}\n# - include: {file: 2_b.sql}"}, "not listed"),
        ({"log.json": '{"databaseChangeLog": [{"includeAll": {"path": ".", "contextFilter": "x"}}]}'}, "contextFilter"),
        ({"2_b.sql": f"--liquibase formatted sql\n{MULTIPLY}--changeset me:1\n"}, r"2_b\.sql:3: Liquibase leaves out"),
    ],
)
def test_what_liquibase_would_not_run_as_it_stands_is_refused(project, files, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        project.write(FILES | files).up()
    assert project.tables() == []


@pytest.mark.parametrize(
    "files",
    [
        {"master.xml": xml(A, B)},
        {"../master.xml": xml('<includeAll path="migrations/"/>')},
        {"../master.xml": xml('<include file="elsewhere/1_x.sql" context="test"/>')},
        {"settings.yaml": "context: test", "latin.json": b"\xe9"},
        {"2_b.sql": f"{LIQUIBASE}endDelimiter:/\n{MULTIPLY[:-2]}\n/\nselect 1;/\n--changeset me:2\nselect 4\n/\n2"},
        {"2_b.sql": f"{LIQUIBASE}endDelimiter:\\nGO\nselect 1 as one\ngo\n{MULTIPLY}"},
    ],
)
def test_what_liquibase_would_run_does(project, files):
    project.write(FILES | files).up()
    assert cents(project) == [100]
