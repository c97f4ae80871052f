import pytest

from drydock.engine.planning.loader import shipped_runbooks


@pytest.mark.parametrize("name", shipped_runbooks())
def test_a_shipped_runbook_passes_a_quick_rehearsal(rehearse, name):
    rehearsal = rehearse(name, quick=True)
    assert rehearsal.ok, [(result.cell.id, result.problems, result.transcript) for result in rehearsal.failures]
    assert rehearsal.results[0].status == "passed"
    assert "stopped" not in {result.status for result in rehearsal.results}
    assert any(result.cell.step and result.status == "passed" for result in rehearsal.results)
