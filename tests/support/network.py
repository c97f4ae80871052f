"""Things that stand between a client and the test server, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support.waiting import unavailable, wait_until


class Proxy:
    """Forwards to the server of `dsn`. Connect to `proxy.dsn`."""

    def __init__(self, dsn):
        self._upstream = conninfo_to_dict(dsn)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.dsn = make_conninfo(dsn, host="127.0.0.1", port=self._listener.getsockname()[1])
        self._sockets = []
        self._stalled = set()
        self._stall_new = False
        self._threads = []

    def __enter__(self):
        self._in_background(self._accept)
        return self

    def __exit__(self, *exc_info):
        _shut(self._listener)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def stall(self, new_connections_too=True):
        """Stop forwarding without closing. Connections that are open now never recover."""
        self._stall_new = new_connections_too
        self._stalled.update(self._sockets)

    def heal(self):
        """Forward new connections again."""
        self._stall_new = False

    def cut(self, only_stalled=False):
        """Close the open connections."""
        for each in list(self._stalled if only_stalled else self._sockets):
            _shut(each)

    def connections(self):
        """How many are being forwarded."""
        return len(set(self._sockets) - self._stalled) // 2

    def _in_background(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        host, port = self._upstream["host"], int(self._upstream["port"])
        family, address = (socket.AF_UNIX, f"{host}/.s.PGSQL.{port}") if "/" in host else (socket.AF_INET, (host, port))
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                upstream = socket.socket(family)
                self._sockets += [client, upstream]
                if self._stall_new:
                    self._stalled.update((client, upstream))
                if upstream.connect_ex(address):
                    self._close(client, upstream)
                    continue
                self._in_background(self._serve, client, upstream)

    def _serve(self, client, upstream):
        answers = threading.Thread(target=self._forward, args=(upstream, client), daemon=True)
        answers.start()
        self._forward(client, upstream)
        answers.join()
        self._close(client, upstream)

    def _close(self, *sockets):
        for each in sockets:
            self._sockets.remove(each)
            self._stalled.discard(each)
            each.close()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source not in self._stalled:
                    sink.sendall(data)
        if source not in self._stalled:
            _shut(sink)


def _shut(each):
    with contextlib.suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def pgbouncer(local_server, dsn, pool_size=10):
    """A real PgBouncer in transaction mode, on a private socket. Yields the connection string through it."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        unavailable("pgbouncer is not installed")
    folder = Path(tempfile.mkdtemp(prefix="pool", dir=local_server.folder))
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={local_server.folder} user={conninfo_to_dict(dsn)['user']}\n"
        f"[pgbouncer]\nunix_socket_dir = {folder}\nlisten_port = 5432\nauth_type = any\npool_mode = transaction\n"
        f"default_pool_size = {pool_size}\nmax_client_conn = 500\nserver_round_robin = 1\nserver_login_retry = 1\n"
    )
    if local_server.account:
        for path in (folder, *folder.iterdir()):
            shutil.chown(path, local_server.account.pw_uid)
    options = local_server.process_options()
    with subprocess.Popen([program, folder / "pgbouncer.ini"], stderr=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(lambda: _is_listening(folder / ".s.PGSQL.5432"))
            yield make_conninfo(dsn, host=str(folder))
        finally:
            process.kill()


def _is_listening(path):
    """The socket's file appears a moment before that."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
