"""Every shipped runbook ends the same way through the engine and through its psql script."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest

from drydock.engine.planning.loader import shipped_runbooks
from tests.parity import pgflow, queues, rollouts
from tests.parity.play import Play, by_engine, by_script
from tests.parity.scenario import SUCCEEDED

SCENARIOS = [*rollouts.SCENARIOS, *queues.SCENARIOS, *pgflow.SCENARIOS]
FIRST = {(each.target, each.runbook): each for each in reversed(SCENARIOS)}


def name_of(scenario):
    return "-".join(f"{scenario.target} {scenario.runbook} {scenario.name}".split())


@pytest.mark.parametrize("runbook", shipped_runbooks())
def test_each_runbook_has_a_happy_and_an_unhappy_scenario(runbook):
    assert {each.verdict == SUCCEEDED for each in SCENARIOS if each.runbook == runbook} == {True, False}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=name_of)
def test_both_end_as_expected(
    scenario, local_server, emptied_database, new_database, pgflow_template, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = partial(by_script, program=local_server.bindir / "psql")
    sides = {"engine": by_engine, "script with variables": partial(script, as_variables=True)}
    if scenario.has_own_params or scenario is FIRST[scenario.target, scenario.runbook]:
        sides["script with -p"] = partial(script, as_variables=False)
    faults = []
    for name, side in sides.items():
        dsn = new_database(pgflow_template(scenario.schema)) if scenario.schema else emptied_database()
        play = Play(scenario, dsn).through(side)
        expected = {"verdict": scenario.verdict} | play.before | scenario.changes
        found = {"verdict": play.verdict} | play.after
        faults += [f"{name}: {key} is {found[key]!r}, not {v!r}" for key, v in expected.items() if found[key] != v]
        print(f"--- {name}: {found}\n{play.said}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
