"""`drydock worker`. It imports little at the top, so that it answers SIGTERM from its first moments."""

from typing import Annotated

import typer

from drydock.cli.options import Dsn, Env
from drydock.cli.queue.daemon import ListenDsn, bounded_exit, duration_option, exit_at_once_on_signal, log_to_stderr


def worker(
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="The App, importable from the current directory.")],
    function: Annotated[str, typer.Option(metavar="NAME", help="The worker function that this is an instance of.")],
    version: Annotated[str, typer.Option(metavar="LABEL", help="A label for the code that it runs.")],
    queue: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A queue to serve; repeat for more. Else 'default'.")
    ] = None,
    concurrency: Annotated[int, typer.Option(help="Handlers running at once.")] = 10,
    lease: Annotated[str, duration_option("How long after this worker's death its jobs return.")] = "30s",
    grace: Annotated[str, duration_option("How long handlers may go on after SIGTERM.")] = "25s",
    name: Annotated[
        str | None, typer.Option(help="This worker's name. Else DRYDOCK_WORKER_NAME, then the host's.")
    ] = None,
    prefetch: Annotated[int, typer.Option(help="The most quick jobs to claim ahead of a free slot.")] = 1000,
    pool_size: Annotated[int, typer.Option(help="Connections for job.transaction().")] = 10,
    poll_interval: Annotated[str, duration_option("How often to look for work without a notification.")] = "1s",
    sweep_interval: Annotated[str, duration_option("How often to rescue, prune and fire schedules.")] = "1s",
    stop_patience: Annotated[str, duration_option("How long a timed-out or lost job may run on.")] = "5s",
    call_timeout: Annotated[str, duration_option("How long the database may take to answer.")] = "10s",
    dsn: Dsn = None,
    env: Env = None,
    listen_dsn: ListenDsn = None,
) -> None:
    """Run an application's job handlers, until SIGTERM or until a rollout sends this worker away."""
    exit_at_once_on_signal()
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
    log_to_stderr()
    with bounded_exit(lambda: instance.time_left):
        instance.run()
