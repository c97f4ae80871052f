"""A worker's own connections: one for each concern where they can be had, and one for all where they cannot."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from drydock.db.connect import Connection
from drydock.db.errors import DrydockError, IncompatibleSchemaError
from drydock.queue.link import Link, log
from drydock.queue.worker.settings import Settings

_SHORTEST_SHARING, _LONGEST_SHARING = 15.0, 600.0
"""Seconds before separate connections are tried again. It doubles while they stay scarce."""


class Links:
    def __init__(self, dsn: str, settings: Settings) -> None:
        self.claims = _SharableLink(self, dsn, "claims", settings.call_timeout)
        self.outcomes = _SharableLink(self, dsn, "outcomes", settings.call_timeout)
        self.heartbeat = _SharableLink(self, dsn, "heartbeat", settings.heartbeat_timeout)
        self._all = (self.claims, self.outcomes, self.heartbeat)
        self._lock = threading.Lock()
        self._shared: _SharableLink | None = None
        self._share_until = self._share_for = 0.0

    @property
    def are_scarce(self) -> bool:
        return monotonic() < self._share_until

    def make_room(self, refusal: DrydockError) -> None:
        """Someone else in this process needs a connection and has been refused one."""
        self._share(refusal, self._all)

    def close(self) -> None:
        for link in self._all:
            link.close()

    def choose_for(self, link: "_SharableLink") -> "_SharableLink":
        if (shared := self._shared) and self.are_scarce and shared.is_open:
            self._hang_up_all_but(shared)
            return shared
        if not link.is_open:
            # One that opens meanwhile shows only that the server has come back.
            others = [other for other in self._all if other.is_open]
            try:
                link.open()
            except IncompatibleSchemaError:
                raise
            except DrydockError as refusal:
                if not (shared := self._share(refusal, others)):
                    raise
                return shared
        return link

    def _share(self, refusal: DrydockError, candidates: Sequence["_SharableLink"]) -> "_SharableLink | None":
        """A refusal means a shortage only if another connection still answers. Its words vary too much to tell."""
        with self._lock:
            if not (shared := next((link for link in candidates if link.answers()), None)):
                return None
            now = monotonic()
            if not self._share_for or now > self._share_until + _LONGEST_SHARING:
                log.warning("Short of connections, so sharing one and polling for work. %s", refusal.message)
                self._share_for = _SHORTEST_SHARING
            elif now > self._share_until:
                self._share_for = min(2 * self._share_for, _LONGEST_SHARING)
            self._shared, self._share_until = shared, now + self._share_for
            self._hang_up_all_but(shared)
            return shared

    def _hang_up_all_but(self, shared: Link) -> None:
        for link in self._all:
            if link is not shared and link.is_open:
                link.hang_up()


class _SharableLink(Link):
    def __init__(self, links: Links, dsn: str, purpose: str, deadline: float) -> None:
        super().__init__(dsn, purpose, deadline)
        self._links = links

    def open(self) -> None:
        with super()._turn():
            pass

    def answers(self) -> bool:
        if not self.is_open:
            return False
        try:
            with super()._turn() as conn:
                conn.execute("select")
        except DrydockError:
            return False
        return True

    @contextmanager
    def _turn(self) -> Iterator[Connection]:
        lender = self._links.choose_for(self)
        with Link._turn(lender) as conn:
            conn.deadline = self._deadline
            # A heartbeat has no time to spare.
            conn.cancels_late_calls = self is not self._links.heartbeat
            yield conn
