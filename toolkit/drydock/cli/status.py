"""status."""

import typer

from drydock.cli.options import Dsn, Env, Json, TargetName
from drydock.cli.output import print_json, print_table, say
from drydock.cli.status_view import overview_tables, run_warning
from drydock.engine.overview import take_overview
from drydock.engine.session import Session


def status(target: TargetName = "native", as_json: Json = False, dsn: Dsn = None, env: Env = None) -> None:
    """Show functions, workers, queues and open runs. Exits 1 if a run is open and nobody is executing it."""
    with Session(dsn, target) as session:
        overview = take_overview(session)
    if as_json:
        print_json(overview)
    else:
        say(f"Database {overview.database}, target {overview.target}, at ", overview.at, style="dim")
        for headers, rows in overview_tables(overview):
            say()
            print_table(headers, rows)
        if not overview.functions:
            say("\nNo worker has started yet. See how with: drydock worker --help")
        for run in overview.unattended_runs:
            say(f"\n{run_warning(run, overview.at)}", style="yellow")
    raise typer.Exit(1 if overview.unattended_runs else 0)
