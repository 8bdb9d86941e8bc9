"""The plan against a plain enumeration through `estimate`, which shares none of its code."""

import random

import numpy as np
import pytest
from planning_kit import every_estimate, random_case, seed_of, seeds
from scenario_kit import with_keys

import pipesim
from pipesim import ScenarioError
from pipesim.search.plan import explorer

pytestmark = pytest.mark.usefixtures("toy_family")


@pytest.mark.parametrize("seed", seeds(48))
def test_the_plan_is_the_exhaustive_optimum(seed, request, monkeypatch):
    monkeypatch.setattr(explorer, "recomputes", lambda space, _: space.jobs.policies)
    most = 1000 if request.node.get_closest_marker("slow") else 120
    scenario, left_open = random_case(random.Random(seed_of(seed)), most)
    found = np.array(list(every_estimate(scenario, left_open)))
    if not len(found):
        with pytest.raises(ScenarioError):
            pipesim.plan(scenario)
        return
    times_s, peaks_bytes = found.T
    for capacity_bytes in np.quantile(peaks_bytes, [1, 0.3, 0], method="lower"):
        device = {"preset": "a100-80gb", "memory": float(capacity_bytes), "reserved": 0}
        tight = with_keys(scenario, hardware__device=device)
        result = pipesim.plan(tight, memory_margin=0, workers=1)
        best_s = times_s[peaks_bytes <= capacity_bytes].min()
        assert result.plans[0].step_time_s == pytest.approx(best_s, rel=1e-8)
        assert result.optimal
