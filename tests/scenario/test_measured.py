"""The `measured` section."""

import pytest
from scenario_kit import tiny_lm

import pipesim


def test_measured_figures_take_units_and_leave_the_estimate_alone():
    plain = tiny_lm()
    run = pipesim.load(plain, {"measured": {"step_time_s": "30 ms", "peak_memory_bytes": "2 KiB"}})
    assert (run.measured.step_time_s, run.measured.peak_memory_bytes) == (0.03, 2048)
    assert pipesim.estimate(run).step_time_s == pipesim.estimate(plain).step_time_s


@pytest.mark.parametrize("measured", [{}, {"step_time_s": 0}, {"peak_memory_bytes": "3 s"}])
def test_what_no_run_could_have_measured_is_refused(measured):
    with pytest.raises(pipesim.ScenarioError, match="measured"):
        pipesim.load(tiny_lm(), {"measured": measured})
