import pytest

from drydock.checks.rehearsal.judge import repeated_commands
from drydock.checks.rehearsal.scenario import scenario_for
from drydock.db.errors import InvalidInputError
from drydock.engine.planning.loader import load_runbook
from tests.support.runs import write_runbook


def commands(tmp_path, options):
    trap = f"touch {tmp_path}/ran"
    return write_runbook(tmp_path, f"steps:\n  - id: work\n    shell: {{command: {trap}, {options.format(trap)}}}\n")


@pytest.mark.parametrize(
    ("options", "then", "words"),
    [
        ("timeout: 1h", "resume", "says that it took effect"),
        ("probe: {}", "resume", "its probe finds that it took effect"),
        ("repeatable: true", "resume", "The command succeeded"),
        ("undo: {}", "abort", "Ran its undo"),
    ],
)
def test_a_command_in_doubt_is_settled_and_never_really_run(rehearse, tmp_path, options, then, words):
    [result] = rehearse(commands(tmp_path, options), cell=f"enabled/work/inside/{then}").results
    assert result.status == "passed"
    assert any(words in line for line in result.transcript), result.transcript
    assert not (tmp_path / "ran").exists()


def test_a_command_that_ran_twice_is_a_problem_unless_it_is_repeatable():
    runs = {("ship", "command"): 2, ("warm", "command"): 2, ("tell", "command"): 1}
    [problem] = repeated_commands(runs, {"ship": False, "warm": True, "tell": False})
    assert problem.message == "The command of step ship ran 2 times."


def test_a_wait_that_never_ends_is_given_up_and_nothing_more_is_tried(rehearse, tmp_path):
    rehearsal = rehearse(write_runbook(tmp_path, "steps: [{wait: {until: select false, timeout: 1h}}]"), patience=0.2)
    assert [result.status for result in rehearsal.results] == ["failed", "stopped", "stopped", *["not run"] * 18]
    assert "--patience" in rehearsal.results[0].problems[0].hint


def test_a_runbook_that_is_always_refused_has_not_passed(rehearse, tmp_path):
    runbook = write_runbook(tmp_path, "preflight: [{assert: select false}]\nsteps: [{approve: Go on}]")
    [failure] = rehearse(runbook, quick=True).failures
    assert "finishes from no starting state" in failure.problems[0].message


def test_functions_that_are_rolled_out_in_turn_are_each_judged_by_their_own_deploy(rehearse, tmp_path):
    runbook = write_runbook(
        tmp_path,
        """
        steps:
          - id: roll
            for_each: [billing, reports]
            include: {runbook: update-workers, params: {function: "{{ item }}", version: v7, deploy: ./ship.sh}}
        """,
    )
    [result] = rehearse(runbook, cell="enabled/roll[reports].drain/inside/resume").results
    assert result.status == "passed", result.problems
    deployed = [line for line in result.transcript if "stand-in deploys" in line]
    assert deployed == [f"* The stand-in deploys v7 of {name}." for name in ("billing", "reports")]


def test_parameters_come_from_the_user_then_the_sample_then_the_default(tmp_path):
    runbook = write_runbook(
        tmp_path,
        """
        params:
          source: {type: queue}
          sink: {type: queue}
          function: {type: function, default: billing}
          from_version: {type: version, default: "41"}
          version: {type: version}
          rest: {type: duration, default: 1h, sample: 1ms}
          folder: {type: path, sample: data}
          ticket: {type: string}
        steps: [{approve: Go on}]
        """,
    )
    scenario = scenario_for(load_runbook(runbook), {"ticket": "OPS-1"})
    assert scenario.params == {
        "ticket": "OPS-1", "source": "default", "sink": "default-2", "version": "v2", "rest": "1ms",
        "folder": str(tmp_path / "data"),
    }  # fmt: skip
    assert (scenario.shape.functions, scenario.shape.old, scenario.shape.new) == (("billing",), "41", "v2")
    with pytest.raises(InvalidInputError, match="Add -p ticket="):
        scenario_for(load_runbook(runbook), {})


def test_a_function_that_is_only_held_still_is_not_deployed(tmp_path):
    runbook = write_runbook(
        tmp_path,
        """
        steps:
          - set_enabled: {function: [billing, reports], value: false}
          - drain: {function: [billing, reports]}
          - deploy: ./ship.sh
          - retire: {function: billing, keep: v7}
        """,
    )
    scenario = scenario_for(load_runbook(runbook), {})
    assert scenario.shape.functions == ("billing", "reports")
    assert scenario.traits["deploy"].ships == {"billing": "v7"}
