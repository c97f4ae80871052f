"""`worker` and `supervise`. This imports little at the top, so that they answer SIGTERM from their first moments."""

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

from drydock.cli.options import Dsn, Env

_SHORTEST_EXIT, _LONGEST_FLUSH, _LONGEST_EXIT = 0.3, 2.0, 5.0

ListenDsn = Annotated[
    str | None,
    typer.Option(
        help="A direct connection for notifications, when --dsn is a transaction pooler. Else DRYDOCK_LISTEN_DSN."
    ),
]


def _duration_option(help: str) -> object:
    return typer.Option(help=help, metavar="DURATION")


def worker(
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="The App, importable from the current directory.")],
    function: Annotated[str, typer.Option(metavar="NAME", help="The worker function that this is an instance of.")],
    version: Annotated[str, typer.Option(metavar="LABEL", help="A label for the code that it runs.")],
    queue: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A queue to serve; repeat for more. Else 'default'.")
    ] = None,
    concurrency: Annotated[int, typer.Option(help="Handlers running at once.")] = 10,
    lease: Annotated[str, _duration_option("How long after this worker's death its jobs return.")] = "30s",
    grace: Annotated[str, _duration_option("How long handlers may go on after SIGTERM.")] = "25s",
    name: Annotated[
        str | None, typer.Option(help="This worker's name. Else DRYDOCK_WORKER_NAME, then the host's.")
    ] = None,
    prefetch: Annotated[int, typer.Option(help="The most quick jobs to claim ahead of a free slot.")] = 1000,
    pool_size: Annotated[int, typer.Option(help="Connections for job.transaction().")] = 10,
    poll_interval: Annotated[str, _duration_option("How often to look for work without a notification.")] = "1s",
    sweep_interval: Annotated[str, _duration_option("How often to rescue, prune and fire schedules.")] = "1s",
    stop_patience: Annotated[str, _duration_option("How long a timed-out or lost job may run on.")] = "5s",
    call_timeout: Annotated[str, _duration_option("How long the database may take to answer.")] = "10s",
    dsn: Dsn = None,
    env: Env = None,
    listen_dsn: ListenDsn = None,
) -> None:
    """Run an application's job handlers, until SIGTERM or until a rollout sends this worker away."""
    _exit_at_once_on_signal()
    from drydock.queue.loading import load_app
    from drydock.queue.logs import print_by_the_line
    from drydock.queue.worker import Worker

    print_by_the_line()
    instance = Worker(
        load_app(app), function=function, version=version, queues=queue or ["default"], name=name,
        dsn=dsn, listen_dsn=listen_dsn, concurrency=concurrency, prefetch=prefetch, pool_size=pool_size,
        lease=lease, grace=grace, poll_interval=poll_interval, sweep_interval=sweep_interval,
        stop_patience=stop_patience, call_timeout=call_timeout,
    )  # fmt: skip
    _log_to_stderr()
    with _bounded_exit(lambda: instance.time_left):
        instance.run()


def supervise(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="After --, the command that starts one worker.")
    ],
    function: Annotated[str, typer.Option(metavar="NAME", help="The worker function to keep alive.")],
    workers: Annotated[int, typer.Option(help="Live workers wanted, counting those started elsewhere.")] = 1,
    debounce: Annotated[
        str, _duration_option("The least time between two rounds of starts. A crash loop stretches it.")
    ] = "1s",
    poll_interval: Annotated[str, _duration_option("How often to look without a notification.")] = "1s",
    grace: Annotated[str, _duration_option("How long workers may take to exit after SIGTERM.")] = "1m",
    dsn: Dsn = None,
    env: Env = None,
    listen_dsn: ListenDsn = None,
) -> None:
    """Keep workers alive while their function is enabled. Deprecated and retired workers do not count."""
    _exit_at_once_on_signal()
    from drydock.queue.supervisor import Supervisor

    supervisor = Supervisor(
        command, function=function, workers=workers, dsn=dsn, listen_dsn=listen_dsn,
        debounce=debounce, poll_interval=poll_interval, grace=grace,
    )  # fmt: skip
    _log_to_stderr()
    with _bounded_exit():
        supervisor.run()


def _exit_at_once_on_signal() -> None:
    """For start-up, when nothing is held yet. An exception could be swallowed by the code that is being imported."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))


def _log_to_stderr() -> None:
    """Unless the application has set up logging of its own."""
    from drydock.cli.output import err, printable, say, text
    from drydock.queue.logs import log

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            origin = f"{moment.removesuffix('+00:00')}Z [{record.process}] "
            level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
            if err.color_system:
                colour = "bold red" if record.levelno >= logging.ERROR else "yellow"
                say(text(origin, "dim"), text(level, colour), record.getMessage(), console=err)
            else:
                # Rich would take longer over a failed job's traceback than all the rest of that job.
                print(f"{origin}{level}{printable(record.getMessage())}\n", end="", file=err.file, flush=True)

    if log.logger.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    log.fallback = Lines()


@contextlib.contextmanager
def _bounded_exit(time_left: Callable[[], float] = lambda: math.inf) -> Iterator[None]:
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
