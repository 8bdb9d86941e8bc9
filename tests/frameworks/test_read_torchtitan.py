"""What torchtitan's configs mean. The counts of parameters are those of its own models."""

import pytest

import pipesim
from pipesim.frameworks.reading import read_job

RANKS = {"parallelism.pipeline_parallel_degree": 4}
LOOPED = RANKS | {"parallelism.pipeline_parallel_schedule": "interleaved1f1b"}


def reading(config, devices=16):
    return read_job("torchtitan", {"model": {"flavor": "8B"}} | config, devices=devices)


def estimate(read):
    return pipesim.estimate(pipesim.load({"hardware": {"device": "h100-sxm"}}, read.keys))


@pytest.mark.parametrize(
    ("name", "flavor", "parameters"),
    [
        ("llama3", "8B_varlen", 8_030_261_248),
        ("llama3", "405B", 405_853_388_800),
        ("qwen3", "0.6B", 596_049_920),
        ("qwen3", "debugmodel_moe", 315_758_848),
        ("deepseek_v3", "16B", 15_706_484_224),
        ("deepseek_v3", "671B", 671_026_404_352),
        ("llama4", "17bx128e", 400_711_848_960),
        ("gpt_oss", "debugmodel", 183_397_920),
    ],
)
def test_a_flavor_has_its_sizes(name, flavor, parameters):
    read = reading({"model": {"name": name, "flavor": flavor}}, devices=1)
    assert estimate(read).parameters == parameters


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (
            {},
            {
                "batch.micro_batch_size": 8,
                "batch.seq": 2048,
                "parallel.data": 16,
                "parallel.zero": 3,
            },
        ),
        ({"training.global_batch_size": 384}, {"batch.batches_per_step": 3}),
        (
            RANKS | {"training.global_batch_size": 64},
            {"batch.batches_per_step": 8, "batch.rounds": 2},
        ),
        (LOOPED, {"pipeline.split": [4, 5, 4, 4, 4, 4, 4, 3], "pipeline.chunks": 2}),
        (LOOPED | {"parallelism.pipeline_parallel_layers_per_stage": 3}, {"pipeline.chunks": 3}),
        ({"parallelism.data_parallel_replicate_degree": 4}, {"parallel.shard": 4}),
        ({"parallelism.fsdp_reshard_after_forward": "never"}, {"parallel.zero": 2}),
        ({"--parallelism.tensor-parallel-degree": "2"}, {"parallel.sequence": True}),
        ({"activation_checkpoint.selective_ac_option": "1"}, {"training.recompute": "full"}),
        ({"model.converters": "quantize.linear.float8"}, {"model.matmul_dtype": "fp8"}),
    ],
)
def test_its_settings(config, keys):
    assert keys.items() <= reading(config).keys.items()


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"quantize.linear.float8.recipe_name": "rowwise"}, "model.matmul_dtype"),
        ({"parallelism.data_parallel_replicate_degree": 16}, "parallel.zero"),
        ({"activation_checkpoint.mode": "none"}, "training.recompute"),
    ],
)
def test_what_is_not_in_force(config, key):
    assert key not in reading(config).keys


def test_its_default_recompute_has_no_key_of_its_own():
    assert [*reading({}).left_out] == ["activation_checkpoint.selective_ac_option"]


def test_a_toml_of_an_earlier_release_is_the_same_job():
    older = {
        "training": {"batch_size": 4, "tensor_parallel_degree": 2, "compile": True},
        "experimental": {"pipeline_parallel_degree": 4},
        "float8": {"enable_float8_linear": True},
    }
    today = {"training.local_batch_size": 4, "parallelism.tensor_parallel_degree": 2}
    today |= {"compile.enable": True, "model.converters": ["quantize.linear.float8"]}
    assert reading(older) == reading(RANKS | today)


def test_a_key_that_torchtitan_lacks_is_listed():
    assert "parallelism.tensor_degree" in reading({"parallelism": {"tensor_degree": 2}}).left_out


def test_stated_degrees_give_the_devices():
    config = RANKS | {"parallelism.data_parallel_shard_degree": 2}
    assert reading(config, devices=None).keys["hardware.count"] == 8
    with pytest.raises(pipesim.ScenarioError, match="makes 8 devices"):
        reading(config)
    with pytest.raises(pipesim.ScenarioError, match="--devices"):
        reading(RANKS, devices=None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": {"flavor": "9B"}}, "no flavor of llama3"),
        ({"model": {"flavor": "dim=64"}}, "model.flavor"),
        ({"model": {"name": "flux"}}, "model.name"),
        (RANKS | {"parallelism.pipeline_parallel_schedule": "ZB"}, "pipeline_parallel_schedule"),
        (RANKS | {"parallelism.pipeline_parallel_layers_per_stage": 5}, "makes 7 stages"),
        (RANKS | {"parallelism.pipeline_parallel_microbatch_size": 3}, "does not divide"),
        (RANKS | {"parallelism.module_fqns_per_model_part": [["norm"]]}, "in order"),
    ],
)
def test_a_bad_value_is_refused_by_name(config, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        reading(config)


def folded(blocks, settings):
    return {f"model.layers.{blocks}.{name}": each for name, each in settings.items()}


ATTENTION = {"__class__": "GQAttention.Config", "n_heads": 4, "rope.theta": 1e6}
ATTENTION |= {"qkv_linear.n_kv_heads": 2, "qkv_linear.head_dim": 32}
ATTENTION |= {"qk_norm.__class__": "RMSNorm.Config"}
EXPERTS = {"num_experts": 8, "routed_experts.w2.in_features": 48, "router.top_k": 2}
PRINTED = {
    "model.dim": 64,
    "model.vocab_size": 500,
    "model.max_context_length": 128,
    **folded("{0..3}", {f"attention.{name}": each for name, each in ATTENTION.items()}),
    **folded("1", {"feed_forward.w2.in_features": 96}),
    **folded("{0,2..3}", {f"feed_forward.{name}": each for name, each in EXPERTS.items()}),
    "training.num_tokens_per_microbatch_per_dp_rank": 256,
    "training.num_tokens_per_train_step": 8192,
    "parallelism.pipeline_parallel_degree": 2,
    "parallelism.num_pp_microbatches": 4,
    "parallelism.tensor_parallel_degree": 2,
    "parallelism.expert_parallel_degree": 4,
    "parallelism.enable_sequence_parallel": False,
    "parallelism.pipeline_parallel_module_fqns_per_model_part.0": ["tok_embeddings", "layers.0"],
    "parallelism.pipeline_parallel_module_fqns_per_model_part.1": [
        *("layers.1", "layers.2", "layers.3", "norm", "lm_head")
    ],
    "activation_remat.__class__": "FullActivationRematConfig",
    "activation_remat.save_regions": [],
    "loss.__class__": "ChunkedLossWrapper.Config",
}


def test_a_printed_config_has_its_sizes_by_block_and_its_batch_in_tokens():
    read = read_job("torchtitan", PRINTED, devices=8)
    sizes = {"family": "qwen3_moe", "layers": 4, "ffn": 96, "expert_ffn": 48, "dense_layers": [1]}
    expected = {f"model.transformer.{name}": each for name, each in sizes.items()}
    expected |= {"batch.micro_batch_size": 2, "batch.batches_per_step": 4, "batch.rounds": 4}
    expected |= {"pipeline.split": [1, 3], "parallel.expert": 4, "training.recompute": "full"}
    assert {key: read.keys[key] for key in expected} == expected
    assert "parallel.sequence" not in read.keys
    assert estimate(read).job.runtime.cross_entropy == "chunked"


def test_a_printed_model_of_no_family_is_refused():
    config = PRINTED | {"model.layers.{0..3}.attention.__class__": "GDN.Config"}
    with pytest.raises(pipesim.ScenarioError, match="'GDN', which no family has"):
        read_job("torchtitan", config, devices=8)
