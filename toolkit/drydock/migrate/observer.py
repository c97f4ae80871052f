"""What a migration tells whoever is watching."""


class Observer:
    """Hears nothing. Override what you show; `waiting` may be called from another thread."""

    def started(self, file: str) -> None: ...

    def finished(self, file: str, seconds: float) -> None: ...

    def note(self, message: str) -> None: ...

    def waiting(self, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None:
        """Of a backfill, in rows. The total is an estimate until it equals `done`."""
