"""Drydock's own queue, for the conformance suite."""

import uuid

from drydock.checks.conformance.rig import FUNCTION, Rig
from drydock.migrate.install import install


class NativeRig(Rig):
    target = "native"
    names_writers = True

    @classmethod
    def install(cls, dsn: str) -> None:
        install(dsn)  # The first worker creates the function.

    def start_worker(self, version: str) -> None:
        self._worker = uuid.uuid4()
        register = "select drydock.register_worker(%s, 'sample', %s, %s, '{default}', '{send}', '10 minutes')"
        self.conn.execute(register, [self._worker, FUNCTION, version])

    def heartbeat(self) -> None:
        self.conn.execute("select drydock.heartbeat(%s)", [self._worker])

    def start_job(self) -> None:
        [(job,)] = self.conn.execute("select drydock.enqueue('send')")
        [(token,)] = self.conn.execute("select token from drydock.claim(%s, 1)", [self._worker])
        self._claim = job, token

    def finish_job(self) -> None:
        self.conn.execute("select drydock.complete(%s, %s)", self._claim)

    def disable_in_sql(self) -> None:
        self.conn.execute("update drydock.worker_functions set enabled = false")

    def do_routine_writes(self) -> None:
        self.start_worker("v1")
        self.heartbeat()
