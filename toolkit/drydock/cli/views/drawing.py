"""Draws on a thread of its own, so that a slow terminal or a pipe that nobody reads never holds up a run."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Event, Thread

_MOST_WAITING = 128 * 1024


class Drawing:
    def __init__(self) -> None:
        self._waiting: SimpleQueue[tuple[Callable[[], object], int]] = SimpleQueue()
        self._added = self._drawn = 0
        self._error: Exception | None = None
        Thread(target=self._draw_all, name="drydock-drawing", daemon=True).start()

    def add(self, draw: Callable[[], object], characters: int = 0) -> None:
        if characters:
            self._added += characters
        self._waiting.put((draw, characters))

    @property
    def is_behind(self) -> bool:
        return self._added - self._drawn > _MOST_WAITING

    def wait(self) -> None:
        """Until all is drawn. A fault in drawing is raised here."""
        drawn = Event()
        self.add(drawn.set)
        drawn.wait()
        error, self._error = self._error, None
        if error:
            raise error

    def _draw_all(self) -> None:
        while True:
            draw, characters = self._waiting.get()
            try:
                draw()
            except (SystemExit, OSError):
                # Rich exits once its reader has gone, as after `| head`. That is no reason to leave a fence up.
                pass
            except Exception as error:
                self._error = error
            self._drawn += characters
