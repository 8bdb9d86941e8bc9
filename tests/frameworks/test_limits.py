"""No advice names what the framework would refuse."""

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.report import summary

SIZES = {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32}
BASE = {
    "model": {"transformer": SIZES, "dtype": "bf16"},
    "batch": {"batches_per_step": 8, "seq": 2048},
    "hardware": {"device": "h100-sxm"},
    "training": {"optimizer": "adamw"},
}


def advice(scenario, framework):
    estimate = pipesim.estimate(with_keys(scenario, runtime__framework=framework))
    return " ".join(fact.text for fact in summary.advice(estimate))


@pytest.mark.parametrize(("framework", "layers"), [("megatron", 56), ("deepspeed", 72)])
def test_every_remedy_for_an_overflow_exports(framework, layers):
    scenario = with_keys(
        BASE,
        model__transformer__layers=layers,
        hardware__device="a100-40gb",
        parallel={"pipeline": 2, "data": 8, "zero": 1},
        training__recompute="full",
        runtime__framework=framework,
    )
    remedies = pipesim.estimate(scenario).overflow.remedies
    assert remedies
    for remedy in remedies:
        assert pipesim.export(pipesim.load(scenario, remedy.changes), framework).text


def test_a_bubble_gets_only_the_frameworks_own_schedules():
    scenario = with_keys(BASE, parallel__pipeline=8)
    assert "zb" in advice(scenario, "generic")
    assert "zb" in advice(scenario, "pytorch")
    assert "zb" not in advice(scenario, "megatron")
    assert "pipeline.schedule=interleaved-1f1b" in advice(scenario, "megatron")


def test_overlap_is_advised_only_where_it_can_be_had():
    scenario = with_keys(BASE, parallel={"data": 16, "zero": 1}, batch__batches_per_step=1)
    scenario = with_keys(scenario, hardware__network="100 Gb/s")
    assert "runtime.overlap" in advice(scenario, "megatron")
    assert "16 replicas" in advice(scenario, "deepspeed")
    assert "runtime.overlap" not in advice(scenario, "deepspeed")


def test_zero_is_not_advised_for_an_optimizer_that_cannot_be_sharded():
    scenario = with_keys(BASE, parallel={"data": 2}, batch={"batches_per_step": 1, "seq": 8})
    scenario = with_keys(scenario, hardware__link="100000 GB/s", model__transformer__layers=8)
    assert "parallel.zero=1" in advice(scenario, "megatron")
    with_sgd = advice(with_keys(scenario, training__optimizer="sgd"), "megatron")
    assert with_sgd.startswith("The optimizer")
    assert "parallel.zero" not in with_sgd


def test_a_plan_says_what_the_export_cannot_write():
    scenario = tiny_lm(model__frozen=["embed"], runtime__framework="megatron")
    assert any("no argument for frozen" in note for note in pipesim.plan(scenario).notes)


@pytest.mark.parametrize("framework", ["megatron", "deepspeed", "pytorch"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("runtime.cross_entropy", "chunked"),
        ("runtime.sends", "blocking"),
        ("model.transformer.extra_heads", 1),
    ],
)
def test_a_plan_names_each_stated_key_that_the_export_refuses(framework, key, value):
    scenario = pipesim.load(tiny_lm(runtime__framework=framework), {key: value})
    result = pipesim.plan(scenario, top=1)
    assert any(f"cannot write this plan. {key}" in note for note in result.notes)
    with pytest.raises(pipesim.ScenarioError, match=key):
        pipesim.export(result.plans[0].scenario, framework.replace("pytorch", "torch"))


@pytest.mark.parametrize(
    ("framework", "keys", "reason"),
    [
        ("megatron", {"training__master_weights": False, "model__dtype": "bf16"}, "always keep"),
        ("megatron", {"hardware__device": "tpu-v5p"}, "TPUs"),
        ("deepspeed", {"hardware__device": "ipu-gc200"}, "IPUs"),
        ("popart", {"pipeline__schedule": "lockstep"}, "GPUs"),
    ],
)
def test_what_a_framework_cannot_run_is_a_warning_and_no_plan(framework, keys, reason):
    scenario = tiny_lm(runtime__framework=framework, **keys)
    assert any(reason in warning for warning in pipesim.estimate(scenario).warnings)
    with pytest.raises(pipesim.ScenarioError, match=reason):
        pipesim.plan(scenario)


@pytest.mark.parametrize(
    ("schedule", "ending"),
    [("zb-v", "PyTorch can run it, at a time and memory of its own."), ("dualpipe", "runs it.")],
)
def test_borrowed_kernels_come_with_who_could_run_the_layout(schedule, ending):
    scenario = tiny_lm(pipeline__schedule=schedule)
    for result in (pipesim.estimate(scenario), pipesim.plan(scenario, top=1)):
        (note,) = (each for each in result.notes if each.startswith("Megatron-core would refuse"))
        assert note.endswith(ending)
    assert not any("refuse" in note for note in pipesim.estimate(tiny_lm()).notes)


def test_deepspeeds_unapplied_loss_scale_is_warned_of_and_planned_around():
    scenario = tiny_lm(runtime__framework="deepspeed", model__dtype="fp16", parallel__data=2)
    for result in (pipesim.estimate(scenario), pipesim.verify(scenario)):
        assert any("never applied" in warning for warning in result.warnings)
    planned = pipesim.plan(scenario)
    assert {plan.zero for plan in planned.plans} == {1}
    assert planned.warnings == []


def test_pytorch_is_told_to_keep_a_backward_whole_behind_frozen_stages():
    scenario = tiny_lm(
        model__transformer__tied=False,
        model__frozen=["embed", "block.0", "block.1"],
        pipeline={"schedule": "zb-h1", "split": [2, 2]},
        runtime__framework="pytorch",
    )
    (requirement,) = pipesim.plan(scenario, top=1).plans[0].requires
    assert "before stage 1" in requirement
    assert pipesim.export(scenario, "torch-csv").warnings == [requirement]
    for keys in ({"pipeline__schedule": "1f1b"}, {"pipeline__split": [3, 1]}):
        assert pipesim.export(with_keys(scenario, **keys), "torch-csv").warnings == []


def test_pytorchs_estimate_has_what_its_export_does_at_the_end_of_a_step():
    scenario = with_keys(BASE, runtime={"framework": "pytorch", "overlap": ["pipeline"]})
    scenario = with_keys(scenario, model__transformer__layers=4, parallel={"data": 4})
    whole, sharded = (pipesim.estimate(with_keys(scenario, parallel__zero=z)) for z in (0, 1))
    reductions_s = [
        next(s.end_s - s.start_s for s in each.critical_path if s.action == "reduce_data")
        for each in (whole, sharded)
    ]
    assert reductions_s[1] == pytest.approx(reductions_s[0])

    mixed = pipesim.estimate(with_keys(scenario, training__master_weights=True, batch__seq=8))
    assert mixed.devices[0].peak_by_kind_bytes["temporaries"] >= 4 * mixed.parameters
