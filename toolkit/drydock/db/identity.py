"""Who is acting, for the records that say who changed what."""

import getpass
import os
import socket


def current_actor() -> str:
    return os.environ.get("DRYDOCK_ACTOR") or f"{_user()}@{socket.gethostname()}"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # Containers often run as a number that has no name.
        return f"uid {os.getuid()}"
