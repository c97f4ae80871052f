"""`drydock demo`."""

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from drydock.checks.demo import NEW, OLD, PARAMS, Counts, demonstrate
from drydock.cli.options import Json, QueueMigrations
from drydock.cli.output import print_json, print_table, say, text
from drydock.cli.views.running import ConsoleOperator
from drydock.engine.steps.operator import Preview
from drydock.targets.registry import DEFAULT_TARGET
from drydock.wording import count, listing


class _DemoOperator(ConsoleOperator):
    """Shows the command in place of the plan, so that the whole demo fits on one screen."""

    def consent(self, preview: Preview) -> bool:
        words = (f"-p {name}={shlex.quote(value)}" for name, value in PARAMS.items())
        say("\n$ drydock run update-workers ", " ".join(words), style="cyan", console=self.console)
        return True


def demo(
    # Not from DRYDOCK_TARGET, which describes a database that the demo does not use.
    target: Annotated[str, typer.Option(metavar="NAME", help="The queue system to show.")] = DEFAULT_TARGET,
    migrations: QueueMigrations = None,
    as_json: Json = False,
) -> None:
    """Roll a live fleet from v1 to v2 on a throwaway database, and count what happened to every job."""
    operator = _DemoOperator(yes=True, as_json=as_json)
    console = operator.console
    say("Starting a throwaway PostgreSQL. No database of yours is touched.", style="dim", console=console)
    with operator:
        run, counts = demonstrate(target, migrations, operator, lambda words: say(words, style="dim", console=console))
    ok = run.ok and counts.are_right
    if as_json:
        print_json({"ok": ok, **asdict(counts), "run": run})
    else:
        _print_counts(counts)
    if failure := run.failure:
        say(f"The run stopped at step {failure.step_id}: {failure.message}", style="bold red", console=console)
    elif not ok:
        say("These counts are wrong, which is a fault in Drydock.", style="bold red", console=console)
    else:
        say("No job was lost, and no old code got back in.", style="bold green", console=console)
        words = ["drydock", "rehearse", "update-workers"] + ["--target", target] * (target != DEFAULT_TARGET)
        words += ["--migrations", str(migrations)] if migrations else []
        say("Next, kill that runbook at every step: ", text(shlex.join(words), "cyan"), console=console)
    raise typer.Exit(0 if ok else 1)


def _print_counts(counts: Counts) -> None:
    def must_be_zero(number: int) -> object:
        return text(f"{number:,}", "bold red" if number else "bold green")

    by_version = listing(f"{counts.completed_by_version.get(label, 0):,} by {label}" for label in (OLD, NEW))
    rows = [
        ("enqueued", f"{counts.enqueued:,}"),
        ("completed", f"{counts.completed:,} ({by_version})"),
        ("lost", must_be_zero(counts.lost)),
        ("run twice", must_be_zero(counts.run_twice)),
        (f"started by old code after the {counts.cutoff}", must_be_zero(counts.started_by_old_code_after_fence)),
    ]
    say()
    print_table(("From the handlers' own records", "Jobs"), rows)
    say(
        f"A job starts with its claim. {count(counts.claimed_before_fence_finished_after, 'job')} claimed before the "
        f"{counts.cutoff} ran on to the end on {OLD}.\n",
        style="dim",
    )
