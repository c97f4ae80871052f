"""top."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice
from typing import Annotated

import psycopg
import typer
from rich.console import Group, RenderableType
from rich.live import Live

from drydock.cli.common import Common
from drydock.cli.many import covers_many, environment_of_many
from drydock.cli.options import Dsn, Env, TargetName
from drydock.cli.output import Rows, out, table, text
from drydock.cli.runbooks import across
from drydock.cli.views.queues import plot
from drydock.cli.views.status import absences, heading, overview_tables, print_overview, warnings
from drydock.db.errors import DrydockError, InvalidInputError, translate
from drydock.durations import format_duration, parse_duration
from drydock.engine.journal.overview import Overview, take_overview
from drydock.engine.journal.session import Session
from drydock.targets.health import Health
from drydock.targets.registry import DEFAULT_TARGET

_SECONDS_PLOTTED = 20
_SECONDS_AVERAGED = 5
_AGES_KEPT = timedelta(minutes=1)
_REST_PER_WORK, _LONGEST_REST = 19, 30.0
"""A look at large tables takes a while, and must leave the database to the workers."""


@covers_many
def top(
    interval: Annotated[str, typer.Option(metavar="DURATION", help="The least time between two looks.")] = "1s",
    target: TargetName = DEFAULT_TARGET,
    dsn: Dsn = None,
    env: Env = None,
) -> None:
    """Watch runs, fences, versions, queues and workers until Ctrl-C. Without a terminal it prints one frame."""
    pause = parse_duration(interval).total_seconds()
    if pause < 0.1:
        raise InvalidInputError(f"An interval of {interval} would load the database.", "Give 100ms or more.")
    is_live = out.is_terminal and not out.is_dumb_terminal
    if environment := environment_of_many(dsn, env):
        if is_live:
            across.top(environment, target, pause, Common(env=env))
        else:
            across.status(environment, target, "text", Common(env=env))
        return
    with Session(dsn, target) as session:
        looks = _Looks(session)
        overview, tables = looks.take()
        if not is_live:
            print_overview(overview, tables)
            return
        with suppress(KeyboardInterrupt), Live(console=out, screen=True, auto_refresh=False) as live:
            for frame in _frames(looks, overview, tables, pause):
                live.update(frame, refresh=True)


class _Looks:
    """Keeps the ages of the oldest ready jobs that it has seen, since no table has their past."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.rest = 0.0
        self._seen: list[tuple[datetime, dict[str, Health]]] = []

    def take(self) -> tuple[Overview, list[Rows]]:
        session, began, second = self.session, time.monotonic(), timedelta(seconds=1)
        # Four plots share a line with their figures.
        parts = min(max((out.width - 52) // 4, 4), 20)
        overview = take_overview(session, parts)
        with session.reading():
            claims = session.target.claims(overview.at - _SECONDS_PLOTTED * second, overview.at, second)
        self.rest = min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST)
        return overview, overview_tables(overview, _claim_rates(claims), ages=self._ages(overview, parts))

    def _ages(self, overview: Overview, parts: int) -> dict[str, list[float]]:
        start = overview.at - _AGES_KEPT
        self._seen = [*((at, seen) for at, seen in self._seen if at > start), (overview.at, overview.health)]
        ages = {name: [0.0] * parts for name in overview.health}
        for at, health in self._seen:
            first = min(int((at - start) / _AGES_KEPT * parts), parts - 1)
            for name in ages.keys() & health.keys():
                ages[name][first:] = [health[name].oldest_ready_seconds or 0] * (parts - first)
        return ages


def _frames(looks: _Looks, overview: Overview, tables: list[Rows], pause: float) -> Iterator[RenderableType]:
    seen_at, trouble = time.monotonic(), ""
    while True:
        age = format_duration(time.monotonic() - seen_at)
        yield _frame(overview, tables, trouble and f"{trouble} Trying again; what is shown is {age} old.")
        time.sleep(pause if trouble else max(pause, looks.rest))
        try:
            if trouble:
                looks.session.reconnect()
            overview, tables = looks.take()
            seen_at, trouble = time.monotonic(), ""
        except (psycopg.Error, DrydockError) as error:
            trouble = (translate(error) if isinstance(error, psycopg.Error) else error).message


def _claim_rates(claims: list[tuple[str, str, int, int]]) -> Rows:
    by_version: dict[tuple[str, str], Counter[int]] = {}
    for function, version, second, number in sorted(claims):
        by_version.setdefault((function, version), Counter())[second] = number
    peak = max((number for *_, number in claims), default=1)
    rows = []
    for key, counts in by_version.items():
        each = [counts[second] for second in range(_SECONDS_PLOTTED)]
        rows.append((*key, f"{sum(each[-_SECONDS_AVERAGED:]) / _SECONDS_AVERAGED:,.1f}", plot(each, peak)))
    return Rows(("Function", "Version", "Claims/s", f"Last {_SECONDS_PLOTTED}s"), rows)


def _frame(overview: Overview, tables: list[Rows], trouble: str) -> RenderableType:
    parts: list[RenderableType] = [text(f"{heading(overview)}. Ctrl-C quits.", "dim")]
    parts += [text(trouble, "bold red")] if trouble else []
    parts += [text(warning, "yellow") for warning in warnings(overview)]
    parts += map(text, absences(overview))
    for headers, rows, _ in tables:
        parts += [text(""), table(headers, islice(rows, out.height))]
    return Group(*parts)
