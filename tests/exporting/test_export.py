import ast
import shlex

import pytest
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim


def test_megatron_gets_the_layout_and_the_settings():
    llama = {"family": "llama", "layers": 6, "hidden": 64, "heads": 4, "kv_heads": 2, "vocab": 99}
    scenario = tiny_lm(
        model={"transformer": llama, "dtype": "bf16"},
        parallel={"pipeline": 2, "tensor": 2, "data": 3, "sequence": True, "zero": 1},
        pipeline={"schedule": "interleaved-1f1b", "split": [1, 3, 2, 0]},
        training={"recompute": "full"},
        runtime={"framework": "megatron"},
    )
    exported = pipesim.export(scenario, "megatron")
    arguments = exported.settings["arguments"]
    assert shlex.split(exported.text.replace("\\\n", ""), comments=True) == arguments
    assert exported.settings["world_size"] == 12
    for words in (
        "--pipeline-model-parallel-layout Et|ttt|tt|L",
        "--global-batch-size 24",
        "--group-query-attention --num-query-groups 2",
        "--untie-embeddings-and-output-weights",
        "--hidden-dropout 0.0",
        "--clip-grad 0.0",
        "--use-distributed-optimizer",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ):
        assert words in " ".join(arguments)
    assert "--no-overlap-p2p-communication" not in arguments


def test_deepspeed_gets_bounds_over_its_layer_list():
    exported = pipesim.export(tiny_lm(pipeline__split=[3, 1]), "deepspeed")
    assert exported.settings["parts"] == [0, 4, 7]
    assert exported.settings["tied"] == {"embed.weight": ["embed", "head"]}
    assert exported.settings["config"]["gradient_accumulation_steps"] == 4


@pytest.mark.parametrize("to", ["deepspeed", "torch"])
def test_names_stay_text_in_exported_code(to):
    name = '"""\nimport os #{'
    layers = [{"name": each, "op": "linear", "width": 2} for each in ("a", name)]
    scenario = tiny_lm(model={"inputs": {"x": {"shape": [2]}}, "layers": layers})
    nodes = ast.walk(ast.parse(pipesim.export(scenario, to).text))
    assert name in [node.value for node in nodes if isinstance(node, ast.Constant)]


def test_torch_gets_split_points_and_a_schedule_file_is_told_about_the_tie():
    scenario = tiny_lm(pipeline={"schedule": "zb-v", "split": [1, 1, 2, 0]})
    exported = pipesim.export(scenario, "torch")
    points = ["transformer.h.1", "transformer.h.2", "transformer.ln_f"]
    assert exported.settings["split_points"] == points
    assert exported.settings["rank_of_stage"] == [0, 1, 1, 0]
    assert "scale_grads=False" in pipesim.export(scenario, "torch-csv").warnings[0]


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved-zb", "dualpipe-v", "auto"])
def test_an_exported_file_runs_in_the_same_time(tmp_path, schedule):
    scenario, path = unit_costs(3, 7, schedule), tmp_path / "schedule.csv"
    pipesim.export(scenario, "torch-csv", path)
    again = pipesim.estimate(with_keys(scenario, pipeline__schedule=str(path)))
    assert again.step_time_s == pipesim.estimate(scenario).step_time_s


@pytest.mark.parametrize(
    ("to", "keys", "message"),
    [
        ("megatron", {"pipeline__schedule": "zb-v"}, "has no zb-v schedule"),
        ("megatron", {"pipeline__placement": [1, 0]}, "in order"),
        ("deepspeed", {"parallel__zero": 2}, "ZeRO-2"),
        ("torch-csv", {"pipeline__schedule": "dualpipe"}, "each stage on two ranks"),
        ("pytorch", {}, "Did you mean 'torch'"),
    ],
)
def test_what_the_framework_would_refuse_writes_no_file(tmp_path, to, keys, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.export(tiny_lm(**keys), to, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_scenario_for_pytorch_is_held_to_its_limits():
    scenario = tiny_lm(batch__batches_per_step=1, runtime__framework="pytorch")
    with pytest.raises(pipesim.ScenarioError, match="at least 2 micro-batches"):
        pipesim.export(scenario, "torch")


def test_deepspeed_gets_the_weight_decay_that_was_verified():
    config = pipesim.export(tiny_lm(training__optimizer="adamw"), "deepspeed").settings["config"]
    assert config["optimizer"]["params"]["weight_decay"] == 0.01


@pytest.mark.parametrize(
    ("keys", "connections"),
    [
        ({}, None),
        ({"parallel__tensor": 2}, "1"),
        ({"parallel__tensor": 2, "hardware__device": "b200"}, None),
        ({"parallel": {"tensor": 2, "data": 2, "zero": 3}, "training__optimizer": "adamw"}, "8"),
    ],
)
def test_megatron_gets_the_environment_that_it_asserts(keys, connections):
    exported = pipesim.export(tiny_lm(**keys), "megatron")
    assert exported.settings["environment"].get("CUDA_DEVICE_MAX_CONNECTIONS") == connections
    assert (f"export CUDA_DEVICE_MAX_CONNECTIONS={connections}" in exported.text) == bool(
        connections
    )


@pytest.mark.parametrize("to", ["megatron", "deepspeed", "torch", "torch-csv"])
def test_a_layout_that_fits_only_under_another_framework_is_refused(to):
    scenario = tiny_lm(
        model__dtype="bf16",
        model__transformer__vocab=100_000,
        batch__seq=1024,
        hardware__device={"preset": "cpu"},
    )
    peak_bytes = pipesim.estimate(scenario).peak_memory_bytes
    scenario = with_keys(scenario, hardware__device__memory=1.1 * peak_bytes)
    assert pipesim.estimate(scenario).fits
    with pytest.raises(pipesim.ScenarioError, match=r"not fit: device 1 needs [\d.]+ .iB and has"):
        pipesim.export(scenario, to)


def test_a_searched_split_is_exported_as_it_was_found():
    scenario = tiny_lm(model__transformer__vocab=500_000, pipeline__split="balanced")
    first = pipesim.estimate(scenario).stages[0].layers
    assert pipesim.export(scenario, "deepspeed").settings["parts"][1] == len(first)


def test_shared_blocks_are_one_tie_each_for_deepspeed():
    scenario = tiny_lm(model__transformer__distinct_blocks=2, model__transformer__tied=False)
    ties = pipesim.export(scenario, "deepspeed").settings["tied"]
    assert list(ties.values()) == [["block.0", "block.2"], ["block.1", "block.3"]]


@pytest.mark.parametrize("to", ["deepspeed", "torch"])
def test_only_blocks_are_recomputed(to):
    recomputed = pipesim.export(tiny_lm(training__recompute="full"), to).settings["recomputed"]
    assert recomputed == [f"block.{index}" for index in range(4)]


def test_a_default_that_the_target_lacks_is_noted_and_a_stated_one_refused():
    scenario = tiny_lm(training__optimizer="adamw")
    assert "decayed_weights: matrices" in pipesim.export(scenario, "megatron").notes[0]
    with pytest.raises(pipesim.ScenarioError, match=r"runtime\.decayed_weights"):
        pipesim.export(with_keys(scenario, runtime__decayed_weights="all"), "megatron")
