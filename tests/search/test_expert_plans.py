"""Plans for models with experts, against a plain enumeration through `estimate`."""

from itertools import product

import pytest
from expert_kit import mixtral_8x7b
from scenario_kit import with_keys

import pipesim
from pipesim.search.plan.space import Space


def two_by_four(**keys):
    scenario = mixtral_8x7b(
        model__huggingface={"model_type": "mixtral", "num_hidden_layers": 4},
        hardware={"device": "h100-sxm", "count": 8},
        parallel={
            "pipeline": 2,
            "tensor": 1,
            "context": 1,
            "data": 4,
            "expert_tensor": 1,
            "zero": 0,
        },
        batch={"global_size": 16, "micro_batch_size": 1, "seq": 4096},
        training__recompute="none",
        runtime={"routing": "learned", "overlap": ["data", "pipeline"]},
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


QWEN3 = {
    "model": {
        "huggingface": {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 32},
        "dtype": "bf16",
    },
    "batch": {"global_size": 8, "seq": 4096},
    "hardware": {"device": "h100-sxm", "count": 4},
    "training": {"optimizer": "adamw"},
}


@pytest.mark.parametrize("dispatch", ["all-to-all", "all-gather"])
def test_experts_are_not_split_where_spreading_them_does_better(dispatch):
    scenario = with_keys(QWEN3, runtime={"expert_dispatch": dispatch, "routing": "learned"})
    tried = {each[3:] for each in Space(pipesim.load(scenario)).degrees.shardings}
    assert (4, 1) in tried
    assert (2, 2) not in tried
    spread, split = (
        pipesim.estimate(with_keys(scenario, parallel={"data": 4, "expert": e, "expert_tensor": w}))
        for e, w in ((4, 1), (2, 2))
    )
    assert spread.step_time_s <= split.step_time_s


def test_no_degree_is_chosen_that_keeps_a_job_from_its_export():
    scenario = with_keys(QWEN3, runtime={"framework": "torchtitan"})
    assert {each.pipeline for each in Space(pipesim.load(scenario)).all_degrees()} == {1}
    stated = Space(pipesim.load(with_keys(scenario, parallel={"pipeline": 2})))
    assert {each.pipeline for each in stated.all_degrees()} == {2}
