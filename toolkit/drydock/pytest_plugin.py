"""Fixtures for testing runbooks and applications. pytest always loads this, so each imports only when it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from pathlib import Path

    from drydock.checks.fleet.base import Fleet
    from drydock.checks.fleet.site import Shape
    from drydock.checks.rehearsal.invariants import Invariants
    from drydock.checks.rehearsal.matrix import Rehearser
    from drydock.checks.rehearsal.model import Rehearsal
    from drydock.db.server import Server


@pytest.fixture(scope="session")
def drydock_server() -> Iterator[Server]:
    """A throwaway PostgreSQL server."""
    from drydock.db.server import throwaway_server

    with throwaway_server() as server:
        yield server


@pytest.fixture(scope="session")
def drydock_setup() -> Sequence[str | Path]:
    """Override it to name SQL files that every database starts from."""
    return ()


@pytest.fixture(scope="session")
def drydock_stage(drydock_server: Server, drydock_setup: Sequence[str | Path]) -> Iterator[Rehearser]:
    """The template database and the sample processes' parent. Override it for another target."""
    from pathlib import Path

    from drydock.checks.fleet.fork_server import open_fork_server
    from drydock.checks.rehearsal.matrix import PRELOAD, Rehearser, read_setup

    with open_fork_server(PRELOAD) as fork_server:
        yield Rehearser(drydock_server, fork_server, setup=read_setup([Path(file) for file in drydock_setup]))


@pytest.fixture
def drydock_dsn(drydock_stage: Rehearser) -> Iterator[str]:
    """The connection string of a fresh database with Drydock installed."""
    with drydock_stage.database() as dsn:
        yield dsn


@pytest.fixture
def drydock_shape() -> Shape:
    """Override it to name the sample fleet's functions and queues, or to add your own app."""
    from drydock.checks.fleet.site import Shape

    return Shape()


@pytest.fixture
def drydock_fleet(drydock_stage: Rehearser, drydock_dsn: str, drydock_shape: Shape) -> Iterator[Fleet]:
    """Supervised v1 workers of the function `emails`, with traffic, on `drydock_dsn`."""
    with drydock_stage.fleet_type(drydock_stage.fork_server, drydock_dsn, drydock_shape) as fleet:
        yield fleet


@pytest.fixture
def drydock_invariants(drydock_fleet: Fleet) -> Invariants:
    """Call `assert_hold()` once a runbook has run against `drydock_fleet`."""
    from drydock.checks.rehearsal.invariants import Invariants

    return Invariants(drydock_fleet)


@pytest.fixture
def drydock_rehearse(drydock_stage: Rehearser, drydock_shape: Shape) -> Callable[..., Rehearsal]:
    """A function that rehearses a runbook as `drydock rehearse` does, and fails the test if a cell fails."""
    from drydock.checks.rehearsal.matrix import Extent
    from drydock.checks.rehearsal.report import describe_failures
    from drydock.checks.rehearsal.scenario import scenario_for
    from drydock.engine.planning.loader import load_runbook

    def rehearse(
        runbook: str | Path,
        params: Mapping[str, object] | None = None,
        *,
        quick: bool = False,
        cell: str | None = None,
        patience: float = Extent.patience,
    ) -> Rehearsal:
        scenario = scenario_for(
            load_runbook(runbook), params or {}, target=drydock_stage.fleet_type.target, sample=drydock_shape
        )
        rehearsal = drydock_stage.rehearse(scenario, Extent(quick, cell, patience))
        if not rehearsal.ok:
            paragraphs = describe_failures(rehearsal, lambda failed: f"pass cell={failed.id!r}")
            steps = ["What happened in the first of them:", *rehearsal.failures[0].transcript]
            pytest.fail("\n\n".join(map("\n".join, (*paragraphs, steps))), pytrace=False)
        return rehearsal

    return rehearse
