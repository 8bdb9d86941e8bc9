"""An export, read back through the table that wrote it, is the same job."""

import random
import shlex

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.frameworks import FRAMEWORKS, flags
from pipesim.frameworks.megatron.arguments import parsed


def random_job(seed, framework):
    draw = random.Random(seed).choice
    ranks, replicas, optimizer = draw([1, 2, 4]), draw([1, 2]), draw(["sgd", "adamw"])
    zeros = [0, 1] if ranks > 1 else [0, 1, 2, 3]
    sizes = {"family": draw(["gpt2", "llama", "qwen2"]), "layers": 8, "hidden": 256, "heads": 8}
    sizes |= {"vocab": 1000, "tied": draw([True, False]), "attention_dropout": draw([0, 0.2])}
    if sizes["family"] == "gpt2":
        sizes["activation"] = draw(["gelu", "gelu_tanh"])
    else:
        scaling = draw([None, {"kind": "linear", "factor": 2}, {"kind": "llama3", "factor": 8}])
        sizes |= {"kv_heads": draw([2, 8]), "rope_theta": 500_000, "rope_scaling": scaling}
    scenario = tiny_lm(
        model={"transformer": sizes, "dtype": draw(["fp32", "bf16", "fp16"])},
        batch={"micro_batch_size": draw([1, 2]), "batches_per_step": 8, "seq": 64},
        parallel={"pipeline": ranks, "data": replicas, "tensor": draw([1, 2])},
        parallel__zero=draw(zeros) if replicas > 1 and optimizer == "adamw" else 0,
        training={"optimizer": optimizer, "lr": draw([3e-4, 0.1])},
        training__clip_grad_norm=draw([None, 0.5]),
        training__weight_decay=draw([None, 0.1]),
        runtime={"framework": framework},
    )
    if framework == "deepspeed":
        return scenario
    interleaves = ranks > 1 and draw([True, False])
    overlap = ["pipeline"] * (interleaves and (ranks == 2 or draw([True, False])))
    return with_keys(
        scenario,
        parallel__sequence=scenario["parallel"]["tensor"] > 1 and draw([True, False]),
        pipeline={"schedule": "interleaved-1f1b"} if interleaves else {},
        training__recompute=draw(["none", "selective", "full"]),
        runtime__attention=draw(["flash", "unfused"]),
        runtime__loss_scaling=draw(["per-token", "mean-of-means"]),
        runtime__overlap=overlap + ["data"] * draw([0, replicas - 1]),
    )


def facts(scenario):
    estimate = pipesim.estimate(scenario)
    job, training = estimate.job, estimate.job.training
    sizes = estimate.setup.graph.transformer.model_dump(exclude={"family"})
    layout = (job.parallel.model_dump(), job.global_batch_size, [s.layers for s in estimate.stages])
    update = (training.lr, training.decay_rate, training.clip_grad_norm, training.first_loss_scale)
    costs = (estimate.step_time_s, estimate.peak_memory_bytes, estimate.parameters)
    return sizes, job.dtype, layout, training.optimizer, update, job.runtime.loss_scaling, costs


def flattened(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@pytest.mark.parametrize("seed", range(20))
def test_megatrons_arguments_give_the_whole_job_back(seed):
    scenario = random_job(seed, "megatron")
    export = pipesim.export(scenario, "megatron")
    words = shlex.split(export.text.replace("\\\n", ""), comments=True)
    keys = flags.read(FRAMEWORKS["megatron"].flags, parsed(words))
    machine = {"device": "h100-sxm", "count": export.settings["world_size"]}
    read = pipesim.load({"hardware": machine, "runtime": {"framework": "megatron"}}, keys)
    assert facts(read) == facts(scenario)


@pytest.mark.parametrize("seed", range(12))
def test_deepspeeds_config_gives_back_all_but_the_model_and_its_degrees(seed):
    scenario = random_job(seed, "deepspeed")
    export = pipesim.export(scenario, "deepspeed")
    keys = flags.read(FRAMEWORKS["deepspeed"].flags, dict(flattened(export.settings["config"])))
    rest = with_keys(scenario, model__dtype=None, batch={"seq": 64}, parallel__zero=0, training={})
    assert facts(pipesim.load(rest, keys)) == facts(export.scenario)


@pytest.mark.parametrize("ranks", [1, 2])
def test_deepspeeds_export_sets_what_the_estimate_says_it_does(ranks):
    scenario = tiny_lm(
        model__dtype="bf16", parallel__pipeline=ranks, runtime__framework="deepspeed"
    )
    assert any("bf16.immediate_grad_update: true" in n for n in pipesim.estimate(scenario).notes)
    assert pipesim.export(scenario, "deepspeed").settings["config"]["bf16"]["immediate_grad_update"]


def test_a_device_file_that_builds_on_blackwell_needs_no_single_connection():
    def environment(preset):
        device = {"preset": preset, "name": "ours"}
        scenario = tiny_lm(parallel__tensor=2, hardware__device=device)
        return pipesim.export(scenario, "megatron").settings["environment"]

    assert environment("b200") == {}
    assert environment("h200") == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
