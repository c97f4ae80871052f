"""Who is acting, for the records that say who changed what."""

import getpass
import os
import socket


def current_actor() -> str:
    return os.environ.get("DRYDOCK_ACTOR") or f"{getpass.getuser()}@{socket.gethostname()}"
