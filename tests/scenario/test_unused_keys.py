"""A key that can have no effect on its kind of scenario is refused by name."""

from typing import get_args

import pytest
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim.frameworks import FRAMEWORKS
from pipesim.scenario.overrides import overridden
from pipesim.scenario.runtime import Runtime


def inference(scenario):
    return {key: value for key, value in scenario.items() if key != "training"}


def layers(*middle):
    ends = [{"name": name, "op": "linear", "width": 4} for name in ("first", "last")]
    entries = [ends[0], *({"name": "middle"} | each for each in middle), ends[1]]
    return tiny_lm(model={"inputs": {"x": {"shape": [6, 4]}}, "layers": entries})


RECSYS = tiny_lm(
    model={"recsys": {"tables": [9], "width": 4, "lookups": 2, "bottom": [4], "top": [4]}},
    batch={"micro_batch_size": 2, "batches_per_step": 4},
)
KINDS = {
    "costs": unit_costs(2, 4, batch__seq=6, training={"optimizer": "adamw"}),
    "forward costs": unit_costs(2, 4, model__costs={"forward": 1}),
    "transformer": tiny_lm(),
    "transformer inference": inference(tiny_lm()),
    "layers": layers(),
    "layers inference": inference(
        layers(
            {"op": "attention"},
        )
    ),
    "recsys": RECSYS,
    "recsys inference": inference(RECSYS),
}
# Each under conditions that give it the best chance to act.
CHANGES = [
    {"hardware.link": "1 kB/s"},
    {"hardware.devices_per_node": 1},
    {"hardware.devices_per_node": 1, "hardware.network": "1 kB/s"},
    {"hardware.price_per_hour": 2},
    {"batch.micro_batch_size": 3},
    {"batch.seq": 4},
    {"batch.padding": 0.5},
    {"model.frozen": ["*.bias"]},
    {"model.dtype": "bf16"},
    {"parallel.data": 2},
    {"parallel.tensor": 2},
    {"parallel.tensor": 2, "parallel.sequence": True},
    *({"parallel.data": 2, "parallel.zero": stage} for stage in (1, 2, 3)),
    {"runtime.attention": "unfused"},
    {"variation.jitter": 0.1},
    {"variation.slow_devices": {0: 2}},
]
TRAINING_CHANGES = [
    {"model.dropout": 0.5},
    {"training.lr": 0.5},
    {"training.steps": 3},
    {"training.weight_decay": 0.5},
    {"training.clip_grad_norm": 1e-3},
    {"training.recompute": "full"},
    {"training.tokens": 1e6},
    {"model.dtype": "bf16", "training.master_weights": False},
]


def answers(scenario):
    yield pipesim.estimate(scenario).to_dict() | {"scenario": None}
    yield pipesim.verify(scenario).losses


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_changes_the_answer_or_is_refused(kind):
    silent = []
    for change in CHANGES + (TRAINING_CHANGES if "training" in KINDS[kind] else []):
        *conditions, (key, value) = change.items()
        before = overridden(KINDS[kind], dict(conditions))
        try:
            pairs = zip(answers(before), answers(overridden(before, {key: value})), strict=True)
            if all(old == new for old, new in pairs):
                silent.append(change)
        except pipesim.ScenarioError as error:
            assert error.key in change or error.key == "model"
    assert silent == []


@pytest.mark.parametrize("name", sorted(Runtime.model_fields.keys() - {"framework", "sends"}))
def test_profiled_costs_take_no_switch(name):
    field = Runtime.model_fields[name]
    words = [each for each in get_args(field.annotation) if isinstance(each, str)]
    other = next(each for each in words or (True, False) if each != field.default)
    other = {"generic": {"clip_norm": "global"}} if name == "remedies" else other
    other = "bf16" if name.endswith("_dtype") else "rowwise" if name == "fp8_recipe" else other
    with pytest.raises(pipesim.ScenarioError, match=f"runtime.{name}: needs a model"):
        pipesim.estimate(unit_costs(2, 4, runtime={name: other}))


@pytest.mark.parametrize(
    ("scenario", "key", "value"),
    [
        (KINDS["costs"], "training.optimizer", "sgd"),
        (KINDS["costs"], "training.master_weights", False),
        (KINDS["transformer inference"], "batch.padding", 0.1),
        (KINDS["transformer inference"], "runtime.cross_entropy", "chunked"),
        (KINDS["layers"], "parallel.sequence", True),
        (
            tiny_lm(
                model__transformer__family="llama",
                model__transformer__rope_scaling={"kind": "linear", "factor": 2},
            ),
            "model.transformer.rope_scaling.original_positions",
            64,
        ),
    ],
)
def test_an_estimate_names_the_key(scenario, key, value):
    with pytest.raises(pipesim.ScenarioError, match="Remove it") as caught:
        pipesim.estimate(overridden(scenario, {key: value}))
    assert caught.value.key == key


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_scenario_of_a_result_loads_again(kind, framework):
    scenario = with_keys(KINDS[kind], runtime__framework=framework, hardware__device="tpu-v4")
    result = pipesim.estimate(scenario)
    for stated in (result.scenario.stated(), result.to_dict()["scenario"]):
        assert pipesim.estimate(stated).step_time_s == result.step_time_s


def test_a_sweep_may_cross_a_value_that_is_idle_at_one_degree():
    scenario = tiny_lm(parallel__zero=1, parallel__sequence=True)
    assert pipesim.sweep(scenario, {"parallel.data": [1, 2], "parallel.tensor": [1, 2]}).failed == 0


@pytest.mark.parametrize(("key", "value"), [("variation.trials", 5), ("training.loss_scale", 128)])
def test_trials_need_jitter_and_a_loss_scale_fp16(key, value):
    with pytest.raises(pipesim.ScenarioError, match=key):
        pipesim.estimate(pipesim.load(tiny_lm(model__dtype="bf16"), {key: value}))


def test_a_sweep_over_formats_may_state_a_loss_scale():
    scenario = tiny_lm(training__loss_scale=128)
    assert pipesim.sweep(scenario, {"model.dtype": ["fp16", "bf16"]}, workers=1).failed == 0
