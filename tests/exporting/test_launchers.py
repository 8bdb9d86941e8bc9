"""What Megatron and torchtitan are given for today's models, and what they lack."""

import tomllib

import pytest
from scenario_kit import with_keys

import pipesim

LLAMA_8B = {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8}
LLAMA_8B |= {"ffn": 14336, "vocab": 128256}
JOB = {
    "model": {"transformer": LLAMA_8B, "dtype": "bf16"},
    "batch": {"batches_per_step": 4, "seq": 512},
    "hardware": {"device": "h200"},
    "parallel": {"pipeline": 2, "data": 4, "zero": 1},
    "training": {"optimizer": "adamw"},
}
MIXTRAL = {"family": "mixtral", "layers": 2, "hidden": 64, "heads": 4, "vocab": 99}


def toml(**keys):
    export = pipesim.export(with_keys(JOB, parallel__zero=3, **keys), "torchtitan")
    assert tomllib.loads(export.text)["parallelism"] == export.settings["config"]["parallelism"]
    return tomllib.loads(export.text), export


def test_torchtitan_gets_its_own_flavor_unless_a_stated_constant_differs():
    config, export = toml()
    assert config["model"] == {"name": "llama3", "flavor": "8B"}
    assert any("its own norm_epsilon and rope_theta" in note for note in export.notes)
    config, export = toml(model__transformer__rope_theta=1234)
    assert "rope_theta=1234.0" in config["model"]["flavor"]
    assert f"llama3_args[{config['model']['flavor']!r}] = TransformerModelArgs(" in export.text


def test_torchtitan_gets_a_list_of_modules_only_where_its_own_split_is_another():
    assert "module_fqns_per_model_part" not in toml()[0]["parallelism"]
    first, last = toml(pipeline__split=[31, 1])[0]["parallelism"]["module_fqns_per_model_part"]
    assert (first[0], last) == ("tok_embeddings", ["layers.31", "norm", "output"])


def test_an_even_split_stays_even_under_torchtitan():
    stages = toml(parallel__pipeline=4)[0]["parallelism"]["module_fqns_per_model_part"]
    assert [len(each) for each in stages] == [9, 8, 8, 10]


def test_torchtitans_split_stays_under_megatron():
    scenario = with_keys(JOB, parallel={"pipeline": 4}, runtime__framework="torchtitan")
    before, after = map(pipesim.estimate, (scenario, pipesim.export(scenario, "megatron").scenario))
    assert [each.layers for each in after.stages] == [each.layers for each in before.stages]


def test_a_kernel_of_another_release_gives_way_and_the_file_says_so():
    _, export = toml(runtime__cross_entropy="chunked")
    assert "# The export runs `runtime.cross_entropy: unfused`, not chunked." in export.text
    assert export.scenario.runtime.cross_entropy == "unfused"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parallel__context": 2}, "--context-parallel-size 2 --cp-comm-type p2p"),
        ({"parallel__shard": 2}, "--num-distributed-optimizer-instances 2"),
        ({"parallel__pipeline": 1, "batch__rounds": 2}, "--global-batch-size 32"),
        ({"model__matmul_dtype": "fp8"}, "--fp8-format hybrid --fp8-recipe tensorwise"),
        ({"training__mtp_layers": 1}, "tttmL"),
        ({"model__transformer": MIXTRAL, "parallel__expert": 4}, "--expert-model-parallel-size 4"),
    ],
)
def test_megatrons_arguments(keys, words):
    assert words in " ".join(
        pipesim.export(with_keys(JOB, **keys), "megatron").settings["arguments"]
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batch__rounds": 2}, "batch.rounds.*1 round of 8"),
        ({"runtime__cross_entropy": "chunked"}, "runtime.cross_entropy.*no chunked loss"),
        ({"model__lora": {}}, "model.lora.*adapters"),
        ({"training__recompute": "selective-op"}, "training.recompute"),
        ({"model__transformer__family": "olmo2"}, "family olmo2, with its .*order of norms"),
        ({"model__transformer__family": "gpt_neox"}, "parallel_residual"),
        ({"model__matmul_dtype": "fp8", "runtime__fp8_recipe": "rowwise"}, "runtime.fp8_recipe"),
        (
            {"model__transformer": MIXTRAL, "parallel": {"data": 4, "expert": 4}}
            | {"training__recompute": "full", "runtime__overlap": ["expert"]},
            "cannot overlap this layout's expert traffic",
        ),
    ],
)
def test_what_megatron_lacks_is_refused_by_name(keys, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.export(with_keys(JOB, **keys), "megatron")


def test_a_note_gives_the_balancing_weight_that_pulls_alike_in_megatron():
    """At even routing transformers' loss is top-k, and Megatron's is 1 for each layer."""
    model = MIXTRAL | {"layers": 8, "experts_per_token": 2}
    scenario = with_keys(JOB, model__transformer=model, training__aux_loss=0.02)
    assert any("0.005 pulls alike" in note for note in pipesim.export(scenario, "megatron").notes)
