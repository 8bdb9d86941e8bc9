"""Each scenario of the gallery meets its `expect` block, and passes once its fault is mended."""

import pytest

import pipesim
from pipesim.scenario.loading import bundled_scenarios

GALLERY = [name for name, path in bundled_scenarios().items() if path.parent.name == "faults"]


@pytest.mark.parametrize("name", GALLERY)
def test_it_shows_what_it_expects(name):
    scenario = pipesim.load(name)
    if scenario.expect.deadlock:
        with pytest.raises(pipesim.DeadlockError, match="gradient sum of tied weight"):
            pipesim.run(scenario)
        return
    result = pipesim.run(scenario)
    assert result.ok, result.expectations
    if scenario.expect.cause:
        parity = result.parity
        assert all([parity.first_divergence, parity.evidence, parity.fix])


@pytest.mark.slow
@pytest.mark.parametrize("name", GALLERY)
def test_the_switch_is_what_breaks_it(name):
    scenario = pipesim.load(name)
    if not (
        scenario.runtime.model_fields_set and (scenario.expect.cause or scenario.expect.deadlock)
    ):
        pytest.skip("its outcome does not come from a switch")
    assert pipesim.verify(pipesim.load(name, {"runtime": {}})).verdict == "pass"


def test_the_evidence_gives_the_error_that_the_divergence_does():
    result = pipesim.verify("pytorch_tie_trap")
    assert f"off by {result.first_divergence.relative_error:.0%} on device 0" in result.evidence
