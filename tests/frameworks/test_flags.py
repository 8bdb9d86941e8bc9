"""DeepSpeed's JSON, read back through the table that wrote it, is the same job."""

import random

import pytest
from frameworks.random_jobs import facts
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.frameworks import FRAMEWORKS, flags
from pipesim.frameworks.settings import flattened


def random_job(seed):
    draw = random.Random(seed).choice
    ranks, replicas, optimizer = draw([1, 2, 4]), draw([1, 2]), draw(["sgd", "adamw"])
    zeros = [0, 1] if ranks > 1 else [0, 1, 2, 3]
    return tiny_lm(
        model__dtype=draw(["fp32", "bf16", "fp16"]),
        batch={"micro_batch_size": draw([1, 2]), "batches_per_step": 8, "seq": 64},
        parallel={"pipeline": ranks, "data": replicas, "tensor": draw([1, 2])},
        parallel__zero=draw(zeros) if replicas > 1 and optimizer == "adamw" else 0,
        training={"optimizer": optimizer, "lr": draw([3e-4, 0.1])},
        training__clip_grad_norm=draw([None, 0.5]),
        training__weight_decay=draw([None, 0.1]),
        runtime={"framework": "deepspeed"},
    )


@pytest.mark.parametrize("seed", range(12))
def test_deepspeeds_config_gives_back_all_but_the_model_and_its_degrees(seed):
    scenario = random_job(seed)
    export = pipesim.export(scenario, "deepspeed")
    keys = flags.read(FRAMEWORKS["deepspeed"].flags, flattened(export.settings["config"]))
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
