"""`drydock rehearse`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from drydock.checks.fleet.fork_server import open_fork_server
from drydock.checks.fleet.site import Shape
from drydock.checks.junit import write_junit
from drydock.checks.rehearsal.matrix import PRELOAD, Extent, Rehearser, find_cell, read_setup
from drydock.checks.rehearsal.report import Replay, as_cases, as_data
from drydock.checks.rehearsal.scenario import scenario_for
from drydock.cli.options import Json, Params, QueueMigrations, TargetName
from drydock.cli.output import err, out, print_json, say
from drydock.cli.views.rehearsing import MatrixView
from drydock.db.errors import InvalidInputError
from drydock.db.server import throwaway_server
from drydock.durations import parse_duration
from drydock.engine.language.model import Runbook
from drydock.engine.language.params import parse_assignments
from drydock.engine.language.values import listed
from drydock.engine.planning.loader import find_runbooks, load_runbook, shipped_runbooks
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import count, listing, suggest

_DEFAULTS = Extent()


def rehearse(
    runbooks: Annotated[
        list[str] | None, typer.Argument(metavar="RUNBOOK...", help="Shipped runbooks' names, files or folders.")
    ] = None,
    param: Params = None,
    shipped: Annotated[bool, typer.Option("--shipped", help="Rehearse every shipped runbook.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Interrupt only once from each starting state.")] = False,
    cell: Annotated[str | None, typer.Option(metavar="ID", help="Replay one cell, and show all that happens.")] = None,
    databases: Annotated[int, typer.Option(min=1, max=5, help="Run it over this many databases together.")] = 1,
    setup: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="SQL to run first: tables, data.")] = None,
    app: Annotated[str | None, typer.Option(metavar="MODULE:APP", help="Your handlers, beside the sample's.")] = None,
    function: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A function that only SQL names.")] = None,
    queue: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A queue that only SQL names.")] = None,
    target: TargetName = DEFAULT_TARGET,
    migrations: QueueMigrations = None,
    image: Annotated[str | None, typer.Option(help="Run PostgreSQL from this image, through testcontainers.")] = None,
    patience: Annotated[str, typer.Option(metavar="DURATION", help="How long a wait may go without news.")] = "20s",
    jobs: Annotated[int, typer.Option(min=1, max=8, help="Cells to play at once.")] = _DEFAULTS.at_once,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write JUnit XML.")] = None,
    as_json: Json = False,
) -> None:
    """Kill a runbook's executor before, inside and after every step, then resume or abort, and judge what happened.

    It uses a throwaway database and sample workers. A command really runs only if its step has runs_in_rehearsal.
    """
    given = parse_assignments(param or [])
    loaded = _load([*(runbooks or []), *(shipped_runbooks() if shipped else [])], given)
    sample = Shape(tuple(function or Shape.functions), tuple(queue or Shape.queues), app=app)
    scenarios = []
    for reference, book in loaded.items():
        own = {name: given[name] for name in given if name in book.params}
        # Files that were copied from one another may share a name.
        scenarios.append(
            replace(scenario_for(book, own, target=target, sample=sample), name=reference, databases=databases)
        )
    extent = Extent(quick, cell, parse_duration(patience).total_seconds(), jobs)
    for scenario in scenarios if cell else ():
        find_cell(scenario, cell or "")
    statements = read_setup(setup or [])
    options: dict[str, object] = {
        "--setup": setup, "--app": app, "--function": function, "--queue": queue, "--migrations": migrations,
        "--databases": databases > 1 and databases,
        "--image": image, "--target": target != DEFAULT_TARGET and target, "--patience": patience != "20s" and patience,
    }  # fmt: skip
    replays = [_replay(reference, book, param or [], options) for reference, book in loaded.items()]
    console, played = err if as_json else out, []
    with open_fork_server(PRELOAD) as fork_server, throwaway_server(image) as server:
        rehearser = Rehearser(server, fork_server, target, migrations, statements)
        for scenario, replay in zip(scenarios, replays, strict=True):
            with MatrixView(scenario, console) as view:
                played.append((rehearser.rehearse(scenario, extent, view.update), replay))
            view.conclude(*played[-1], extent)
    failed = [rehearsal.runbook for rehearsal, _ in played if not rehearsal.ok]
    if as_json:
        print_json({"ok": not failed, "rehearsals": [as_data(*each) for each in played]})
    if junit:
        write_junit(junit, "drydock rehearse", [case for each in played for case in as_cases(*each)])
    if len(played) > 1:
        verdict = f"{len(failed)} failed: {listing(failed)}" if failed else "all passed"
        say(
            f"Of {count(len(played), 'runbook')}, {verdict}.",
            style="bold red" if failed else "bold green",
            console=console,
        )
    raise typer.Exit(1 if failed else 0)


def _load(references: list[str], given: dict[str, object]) -> dict[str, Runbook]:
    if not references:
        raise InvalidInputError("There is no runbook to rehearse.", "Name one: drydock rehearse update-workers")
    found = (each for name in references for each in ([name] if name in shipped_runbooks() else find_runbooks(name)))
    loaded = {reference: load_runbook(reference) for reference in found}
    known = {name for book in loaded.values() for name in book.params}
    for name in given.keys() - known:
        raise InvalidInputError(f"No runbook here has a parameter {name}.", suggest(name, known, "parameter"))
    return loaded


def _replay(reference: str, book: Runbook, assignments: list[str], options: dict[str, object]) -> Replay:
    words = ["drydock", "rehearse", reference]
    words += [word for each in assignments if each.partition("=")[0].strip() in book.params for word in ("-p", each)]
    for option, value in options.items():
        words += [word for each in listed(value) if each for word in (option, str(each))]
    return lambda cell: shlex.join([*words, "--cell", cell.id])
