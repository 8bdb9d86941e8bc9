"""A new family is one description, from which the builder, the loader and the exports all read."""

import json

import numpy as np
import pytest
from parity_kit import huge, random_scenario
from safetensors.numpy import save_file
from scenario_kit import inference, tiny_lm, with_keys

import pipesim
from pipesim.parity.simulated import miniature

pytestmark = pytest.mark.usefixtures("toy_family")


def toy(**keys):
    sizes = {"family": "toy", "layers": 6, "hidden": 8, "heads": 2, "ffn": 12}
    return with_keys(tiny_lm(model__transformer=sizes), **keys)


def kinds(scenario):
    return list(pipesim.estimate(scenario).setup.graph.block_kinds.values())


def test_its_blocks_differ_in_weights_and_in_time():
    estimate = pipesim.estimate(toy(parallel__pipeline=6, batch__seq=2**16))
    shared = 4 * 8 * 8 + 2 * 8
    gated, wide = shared + 3 * 8 * 12, shared + 2 * 8 * 48
    assert estimate.parameters == 23 * 8 + 4 * gated + 2 * wide + 8
    _, first_wide, plain, other_plain, second_wide, _ = (x.forward_s for x in estimate.stages)
    assert first_wide == second_wide > plain == other_plain


@pytest.mark.parametrize(
    ("scenario", "wanted"),
    [
        (tiny_lm(), [0, 0, 0, 0]),
        (tiny_lm(model__frozen=["embed"]), [0, 1, 1, 1]),
        (tiny_lm(model__frozen=["block.2.ffn"]), [0, 0, 1, 0]),
        (tiny_lm(model__transformer__distinct_blocks=3), [0, 1, 1, 0]),
        (toy(), [0, 1, 0, 0, 1, 0]),
    ],
)
def test_kinds_of_block_follow_shape_training_and_sharing(scenario, wanted):
    assert kinds(scenario) == wanted


def test_it_runs_sharded():
    parallel = {"pipeline": 2, "tensor": 2, "sequence": True}
    assert pipesim.verify(toy(parallel=parallel)).verdict == "pass"


def test_its_miniature_keeps_each_kind_of_block_in_each_stage():
    setup = pipesim.estimate(huge(model__transformer__family="toy")).setup
    small = miniature.runnable(setup)
    assert list(small.graph.block_kinds) == ["block.0", "block.1", "block.12", "block.13"]
    assert list(small.graph.block_kinds.values()) == [0, 1, 0, 1]


def test_its_config_and_checkpoint_load(tmp_path, toy_family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "toy", "depth": 2}))
    scenario = inference(tiny_lm(model={"huggingface": str(tmp_path)}))
    graph = pipesim.estimate(scenario).setup.graph
    generator = np.random.default_rng(0)
    stored = {
        toy_family.parameter_name(name): generator.normal(size=weight.spec.shape)
        for name, weight in graph.weights.items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    loaded = pipesim.verify(with_keys(scenario, model__weights="pretrained")).weights
    assert np.allclose(loaded["block.1.ffn.up.weight"], stored["toy.stack.1.mlp.first.weight"])
    assert np.allclose(loaded["embed.weight"], stored["toy.table.weight"])


def test_exports_use_its_module_paths_or_refuse_it():
    settings = pipesim.export(toy(model__frozen=["block.1.ffn.up"]), to="torch").settings
    assert settings["split_points"] == ["toy.stack.3"]
    assert settings["frozen"] == {"block.1": ["block.mlp.first.weight"]}
    with pytest.raises(pipesim.ScenarioError, match="family toy"):
        pipesim.export(toy(), to="megatron")


def test_unlike_blocks_cannot_share_weights():
    with pytest.raises(pipesim.ScenarioError, match=r"block\.3 cannot use the weights of block\.1"):
        pipesim.estimate(toy(model__transformer__distinct_blocks=2))


def test_the_scenario_generator_draws_it():
    models = [random_scenario(seed)["model"] for seed in range(40)]
    assert "toy" in {each["transformer"]["family"] for each in models if "transformer" in each}


def test_an_unknown_family_is_refused_with_the_nearest():
    with pytest.raises(pipesim.ScenarioError, match="llama"):
        pipesim.load(toy(model__transformer__family="lama"))
