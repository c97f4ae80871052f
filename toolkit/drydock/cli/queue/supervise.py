"""`drydock supervise`."""

from typing import Annotated

import typer

from drydock.cli.options import Dsn, Env
from drydock.cli.queue.daemon import ListenDsn, bounded_exit, duration_option, exit_at_once_on_signal, log_to_stderr


def supervise(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="After --, the command that starts one worker.")
    ],
    function: Annotated[str, typer.Option(metavar="NAME", help="The worker function to keep alive.")],
    workers: Annotated[int, typer.Option(help="Live workers wanted, counting those started elsewhere.")] = 1,
    debounce: Annotated[str, duration_option("The least time between starts. A crash loop stretches it.")] = "1s",
    poll_interval: Annotated[str, duration_option("How often to look without a notification.")] = "1s",
    grace: Annotated[str, duration_option("How long workers may take to exit after SIGTERM.")] = "1m",
    dsn: Dsn = None,
    env: Env = None,
    listen_dsn: ListenDsn = None,
) -> None:
    """Keep workers alive while their function is enabled. Deprecated and retired workers do not count."""
    exit_at_once_on_signal()
    from drydock.queue.supervisor import Supervisor

    supervisor = Supervisor(
        command, function=function, workers=workers, dsn=dsn, listen_dsn=listen_dsn,
        debounce=debounce, poll_interval=poll_interval, grace=grace,
    )  # fmt: skip
    log_to_stderr()
    with bounded_exit():
        supervisor.run()
