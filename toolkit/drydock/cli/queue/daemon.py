"""What `worker` and `supervise` share as commands that run until they are stopped."""

import contextlib
import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

_SHORTEST_EXIT, _LONGEST_FLUSH, _LONGEST_EXIT = 0.3, 2.0, 5.0

ListenDsn = Annotated[
    str | None,
    typer.Option(
        help="A direct connection for notifications, when --dsn is a transaction pooler. Else DRYDOCK_LISTEN_DSN."
    ),
]


def duration_option(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=help, metavar="DURATION")
    return option


def exit_at_once_on_signal() -> None:
    """For start-up, when nothing is held yet. An exception could be swallowed by the code that is being imported."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))


def log_to_stderr() -> None:
    """Unless the application has set up logging of its own."""
    from drydock.cli.output import err, say, text
    from drydock.queue.logs import log

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            origin = text(f"{moment.removesuffix('+00:00')}Z [{record.process}] ", "dim")
            level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
            colour = "bold red" if record.levelno >= logging.ERROR else "yellow"
            say(origin, text(level, colour), record.getMessage(), console=err)

    if log.logger.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    log.fallback = Lines()


@contextlib.contextmanager
def bounded_exit(time_left: Callable[[], float] = lambda: math.inf) -> Iterator[None]:
    """At exit Python waits for its output to be read, and for threads, which may be doing a job that went back."""
    from drydock.db.errors import DrydockError
    from drydock.queue.logs import log

    exit_code = 1
    try:
        yield
        exit_code = 0
    except DrydockError as error:
        exit_code = error.exit_code
        raise
    finally:
        limit = threading.Timer(max(min(time_left(), _LONGEST_EXIT), _SHORTEST_EXIT), os._exit, [exit_code])
        limit.daemon = True
        limit.start()
        if not log.flush(_LONGEST_FLUSH):
            os._exit(exit_code)
