import random

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim

TARGETS = {"megatron": "megatron", "deepspeed": "deepspeed", "pytorch": "torch"}


def planning_problem(seed, framework):
    """Memory is scarce in some, so that ZeRO, recompute and tensor parallelism get chosen."""
    draw = random.Random(seed).choice
    sizes = {
        "family": draw(["gpt2", "llama"]),
        "layers": draw([2, 3, 4]),
        "tied": draw([True, False]),
    }
    sizes |= {"hidden": 1024, "heads": 8, "vocab": 8192}
    if sizes["family"] == "llama":
        sizes["kv_heads"] = draw([1, 2, 8])
    memory = draw(["700 MiB", "1 GiB", "2 GiB", "40 GiB"])
    return {
        "model": {"transformer": sizes, "dtype": draw(["fp32", "bf16", "fp16"])},
        "batch": {"global_size": draw([2, 4, 8]), "seq": draw([256, 2048])},
        "hardware": {"device": {"preset": "a100-40gb", "memory": memory}, "count": draw([2, 4])},
        "training": {"optimizer": draw(["sgd", "adamw"]), "clip_grad_norm": draw([None, 1])},
        "runtime": {"framework": framework, "attention": draw(["flash", "unfused"])},
    }


def for_torchtitan(problem):
    """It has neither GPT-2 nor SGD nor fp16, and chooses its own attention kernel."""
    sizes = {"model__transformer__family": "llama", "model__transformer__tied": False}
    keys = {"model__dtype": "bf16", "training__optimizer": "adamw", "runtime__attention": "fused"}
    return with_keys(problem, **sizes, **keys)


@pytest.mark.parametrize("framework", [*TARGETS, "torchtitan"])
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 80), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_every_plan_for_a_framework_exports_to_it(tmp_path, framework, seeds):
    problems = (planning_problem(seed, framework) for seed in seeds)
    problems = map(for_torchtitan, problems) if framework == "torchtitan" else problems
    plans = [plan for each in problems for plan in pipesim.plan(each, workers=1).plans]
    assert len(plans) >= len(seeds)
    for plan in plans:
        plan.save(tmp_path / "plan.yaml")
        export = pipesim.export(tmp_path / "plan.yaml", TARGETS.get(framework, framework))
        assert export.warnings == []
        if export.scenario.parallel.zero == plan.zero:  # DeepSpeed's fp16 needs ZeRO 1
            assert pipesim.estimate(export.scenario).step_time_s == pytest.approx(plan.step_time_s)


@pytest.mark.parametrize("to", TARGETS.values())
def test_a_saved_generic_plan_exports_with_no_learning_rate(tmp_path, to):
    scenario = tiny_lm(
        model__dtype="bf16",
        pipeline={"schedule": "1f1b", "placement": [0, 1]},
        training={"optimizer": "adamw", "clip_grad_norm": 1},
    )
    plan = pipesim.plan(scenario, workers=1).plans[0]
    plan.save(tmp_path / "plan.yaml")
    for source in (tmp_path / "plan.yaml", plan.scenario, pipesim.estimate(scenario).scenario):
        export = pipesim.export(source, to)
        assert "0.001" not in export.text
        assert "--lr" not in export.text
        assert any("training.lr" in note for note in export.notes)


@pytest.mark.parametrize(
    ("framework", "keys", "reason"),
    [
        ("megatron", {"pipeline__placement": [1, 0]}, "in order"),
        (
            "megatron",
            {"parallel__pipeline": 1, "pipeline__schedule": "interleaved-1f1b"},
            "2 ranks",
        ),
        ("megatron", {"parallel__data": 2, "parallel__zero": 1}, "not SGD"),
        ("megatron", {"pipeline__schedule": "interleaved-1f1b", "runtime__overlap": []}, "always"),
        ("deepspeed", {"parallel__zero": 2}, "ZeRO-2"),
        (
            "pytorch",
            {"parallel__data": 2, "parallel__zero": 3, "pipeline__schedule": "zb-v"},
            "FSDP",
        ),
    ],
)
def test_estimate_plan_and_export_know_the_same_limits(framework, keys, reason):
    scenario = with_keys(tiny_lm(runtime__framework=framework), **keys)
    assert any(reason in warning for warning in pipesim.estimate(scenario).warnings)
    with pytest.raises(pipesim.ScenarioError, match=reason):
        pipesim.plan(scenario, workers=1)
    with pytest.raises(pipesim.ScenarioError, match=reason):
        pipesim.export(scenario, TARGETS.get(framework, framework))
