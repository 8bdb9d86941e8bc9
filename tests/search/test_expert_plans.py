"""Plans for models with experts, against a plain enumeration through `estimate`."""

from itertools import product

import numpy as np
import pytest
from expert_kit import mixtral_8x7b
from scenario_kit import with_keys

import pipesim
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.explorer import Explorer


def two_by_four(**keys):
    scenario = mixtral_8x7b(
        model__huggingface={"model_type": "mixtral", "num_hidden_layers": 4},
        hardware={"device": "h100-sxm", "count": 8},
        parallel={"pipeline": 2, "tensor": 1, "zero": 0},
        batch={"global_size": 16, "micro_batch_size": 1, "seq": 4096},
        training__recompute="none",
        runtime={"routing": "learned"},
    )
    return with_keys(scenario, **keys)


def test_an_open_expert_degree_is_searched():
    device = {"preset": "h100-sxm", "memory": "48 GiB"}
    scenario = two_by_four(pipeline={"schedule": "1f1b"}, hardware__device=device)
    estimates = {
        (expert, first): pipesim.estimate(
            with_keys(scenario, parallel__expert=expert, pipeline__split=[first, 4 - first])
        )
        for expert, first in product([1, 2, 4], [1, 2, 3])
    }
    fitting = {key: each.step_time_s for key, each in estimates.items() if each.fits}
    best = pipesim.plan(scenario, top=1).plans[0]
    assert (best.expert, best.split[0]) == min(fitting, key=fitting.get)
    assert best.expert == best.scenario.parallel.expert == 4


def test_only_the_bounds_of_schedules_that_pair_passes_leave_the_all_to_all_out():
    scenario = two_by_four(parallel__expert=4, parallel__zero=1)
    explorer = Explorer(pipesim.load(scenario))
    (config,) = explorer.space.configs
    shares = {}
    for choice in explorer.space.choices(config):
        if choice.schedule in ("1f1b", "zb-v", "dualpipe", "dualpipe-v"):
            candidate, split = Candidate(config, choice), explorer.space.even_split(choice)
            step_s = pipesim.estimate(explorer.space.scenario_of(candidate, split)).step_time_s
            bound_s = explorer.bounds(candidate).longest_path_s(np.array([split]))[0]
            shares[choice.schedule] = bound_s / step_s
    assert all(share <= 1 + 1e-9 for share in shares.values())
    assert shares["1f1b"] == pytest.approx(1, abs=0.02), shares
