import pytest

from drydock.checks.fleet.site import Shape
from drydock.checks.rehearsal.matrix import Rehearser, read_setup
from drydock.db.errors import InvalidInputError


def test_an_app_that_cannot_be_imported_is_bad_input(rehearse, tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("raise KeyError('SMTP_HOST')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError, match=r"Importing broken failed.*SMTP_HOST"):
        rehearse("update-workers", sample=Shape(app="broken:app"))


def test_a_mistake_in_setup_sql_is_named_with_its_line(server, fork_server, tmp_path):
    (tmp_path / "setup.sql").write_text("select 1;\nselect from nowhere;\n")
    with pytest.raises(InvalidInputError, match=r"setup.sql:2.*nowhere"):
        Rehearser(server, fork_server, setup=read_setup([tmp_path / "setup.sql"]))
