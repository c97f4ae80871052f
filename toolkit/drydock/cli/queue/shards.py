"""`drydock shard`: due-time windows of a queue."""

from typing import Annotated

import typer

from drydock.cli.common import Common
from drydock.cli.output import Rows
from drydock.cli.queue.common import parse_time
from drydock.db.errors import InvalidInputError
from drydock.queue.client import Client
from drydock.queue.client.operations.shards import Shard
from drydock.wording import count

app = typer.Typer(no_args_is_help=True, help="List, create and close shards of scheduled jobs.")

ShardId = Annotated[int, typer.Argument(metavar="ID", help="The shard.")]
_HEADERS = ("Id", "Queue", "From", "Until", "State", "Jobs", "Running", "Owner")


@app.command("list")
def list_shards(
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="Only this queue's shards.")] = None,
    after: Annotated[int | None, typer.Option(metavar="ID", help="Go on after this id.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="How many to show.")] = 50,
    *,
    common: Common,
) -> None:
    """Show shards with their windows, jobs and owners."""
    with Client(common.dsn) as client:
        shards = client.list_shards(queue=queue, after=after, limit=limit)
    more = f"For more, add: --after {shards[-1].id}" if len(shards) == limit else ""
    common.report(shards, Rows(_HEADERS, map(_row, shards), "There are no shards."), more)


@app.command()
def show(shard: ShardId, common: Common) -> None:
    """Show a shard, and the first of its jobs that are due."""
    with Client(common.dsn) as client:
        found, due = _find(client, shard), client.due_in_shard(shard, limit=min(client.settings().max_page, 50))
    rows = [(job.id, job.kind, job.run_at, job.attempt) for job in due]
    jobs = Rows(("Job", "Kind", "Due", "Attempt"), rows, "None of its jobs is due.")
    common.report({"shard": found, "due": due}, Rows(_HEADERS, [_row(found)]), jobs)


@app.command()
def create(
    queue: Annotated[str, typer.Argument(metavar="QUEUE", help="The queue whose jobs it holds.")],
    start: Annotated[str, typer.Argument(metavar="FROM", help="Such as 2030-01-31T09:00Z.")],
    end: Annotated[str, typer.Argument(metavar="UNTIL", help="The first time outside the window.")],
    common: Common,
) -> None:
    """Make a shard for the jobs due in a window."""
    with Client(common.dsn) as client:
        shard = _find(client, client.create_shard(queue, parse_time(start, "FROM"), parse_time(end, "UNTIL")))
    common.report(shard, f"Created shard {shard.id}.")


@app.command()
def close(shard: ShardId, common: Common) -> None:
    """Stop a shard taking jobs, for good. Those it has still run."""
    with Client(common.dsn) as client:
        client.close_shard(shard)
        found = _find(client, shard)
    common.report(found, f"Shard {shard} is closed, with {count(found.jobs, 'job')} still to finish.")


def _find(client: Client, shard: int) -> Shard:
    if found := client.get_shard(shard):
        return found
    raise InvalidInputError(f"There is no shard {shard}.", "See: drydock shard list")


def _row(shard: Shard) -> tuple[object, ...]:
    state = "closed" if shard.closed_at else "open"
    return shard.id, shard.queue, shard.starts_at, shard.ends_at, state, f"{shard.jobs:,}", shard.running, shard.owner
