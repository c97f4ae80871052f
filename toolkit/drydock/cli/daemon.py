"""What `worker` and `supervise` share as commands that run until they are stopped."""

import contextlib
import logging
import os
import signal
from datetime import UTC, datetime
from typing import Annotated

import typer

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

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            origin = text(f"{moment.removesuffix('+00:00')}Z [{record.process}] ", "dim")
            level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
            colour = "bold red" if record.levelno >= logging.ERROR else "yellow"
            # If whatever was reading the log has gone, the jobs go on.
            with contextlib.suppress(OSError, SystemExit):
                say(origin, text(level, colour), record.getMessage(), console=err)

    log = logging.getLogger("drydock")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(Lines())
        log.propagate = False
