import os

from drydock.db.identity import current_actor


def test_a_user_without_a_name_goes_by_its_number(monkeypatch):
    for name in ("DRYDOCK_ACTOR", "LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1_234_567)
    assert current_actor().startswith("uid 1234567@")
