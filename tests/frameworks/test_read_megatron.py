"""What Megatron's arguments mean. The splits are those of Megatron's and DeepSpeed's own code."""

import shlex

import pytest

import pipesim
from pipesim.frameworks.megatron.spellings import parsed
from pipesim.frameworks.reading import read_job
from pipesim.frameworks.settings import Unknown

GPT = "--num-layers 30 --hidden-size 256 --num-attention-heads 8 --seq-length 64 --vocab-size 999 "
GPT += "--micro-batch-size 2 --bf16 "
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
RANKS = "--pipeline-model-parallel-size "


def reading(words="", devices=8, **others):
    return read_job("megatron", parsed(shlex.split(GPT + words)), devices=devices, **others)


def estimate(read):
    return pipesim.estimate(pipesim.load({"hardware": {"device": "h100-sxm"}}, read.keys))


def blocks(read):
    return [sum(x.startswith("block.") for x in each.layers) for each in estimate(read).stages]


@pytest.mark.parametrize(
    ("words", "family"),
    [
        ("", "gpt2"),
        ("--use-rotary-position-embeddings --rotary-percent 0.25", "gpt_neox"),
        ("--position-embedding-type rope --squared-relu --apply-layernorm-1p", "nemotron"),
        (LLAMA, "llama"),
        (LLAMA + "--add-qkv-bias", "qwen2"),
        (LLAMA + "--qk-layernorm", "qwen3"),
        (LLAMA + "--window-size 31,0", "mistral"),
        (LLAMA + "--rotary-percent 0.5", "phi3"),
        (LLAMA + "--num-experts 8", "mixtral"),
        (LLAMA + "--num-experts 8 --qk-layernorm", "qwen3_moe"),
        (LLAMA + "--num-experts 8 --moe-layer-freq 2", "qwen2_moe"),
        (LLAMA + "--num-experts 8 --multi-latent-attention --qk-layernorm", "deepseek_v2"),
        (LLAMA + "--multi-latent-attention --qk-layernorm", "deepseek_v2"),
    ],
)
def test_the_flags_choose_the_family(words, family):
    read = reading(words)
    assert (read.keys["model.transformer.family"], read.left_out) == (family, {})
    assert not estimate(read).warnings


def test_its_defaults_are_not_pipesims():
    keys = reading(LLAMA).keys
    assert keys["model.transformer.ffn"] == 640
    assert keys["model.transformer.tied"]
    assert keys["model.transformer.attention_dropout"] == 0.1
    assert (keys["training.clip_grad_norm"], keys["batch.batches_per_step"]) == (1, 1)
    keys = reading(LLAMA + "--num-experts 4 --tensor-model-parallel-size 2").keys
    assert (keys["parallel.expert_tensor"], keys["runtime.expert_dispatch"]) == (2, "all-gather")
    assert keys["runtime.grouped_gemm"] is False


def test_a_dumps_defaults_count_only_where_they_are_in_force():
    dump = {"num_query_groups": "1", "group_query_attention": "False", "kv_lora_rank": "32"}
    dump |= {"moe_router_topk": "2", "num_experts": "None", "add_bias_linear": "True"}
    dump |= {"data_parallel_sharding_strategy": "optim_grads_params", "fp8_recipe": "delayed"}
    dump |= {"attention_backend": "AttnBackend.auto", "cpu_offloading_num_layers": "0"}
    dump |= {"initial_loss_scale": "4294967296", "sequence_parallel": "True", "world_size": "8"}
    assert read_job("megatron", parsed(GPT.split()) | dump, devices=None) == reading()


def test_a_dump_has_other_names():
    dump = {"fp8": "hybrid", "layernorm_epsilon": "1e-06", "add_bias_linear": "False"}
    words = "--fp8-format hybrid --norm-epsilon 1e-6 --disable-bias-linear"
    assert read_job("megatron", parsed(GPT.split()) | dump, devices=8) == reading(words)


@pytest.mark.parametrize(
    ("words", "split"),
    [
        ("2 --num-layers-per-virtual-pipeline-stage 5", [5] * 6),
        ("4 --decoder-first-pipeline-num-layers 6", [6, 8, 8, 8]),
        (
            "4 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
            [7, 8, 8, 7],
        ),
        (
            "2 --decoder-last-pipeline-num-layers 12 --num-virtual-stages-per-pipeline-rank 2",
            [9, 6, 9, 6],
        ),
        ("4 --pipeline-model-parallel-layout 'Et*2|(t*4|)*6,t*4L'", [2, *[4] * 7]),
        ("4 --deepspeed", [8, 8, 7, 7]),
        ("4 --deepspeed --pp-partition-method 'type:transformer|embedding'", [7, 8, 8, 7]),
    ],
)
def test_the_blocks_are_split_as_it_splits_them(words, split):
    assert blocks(reading(f"{RANKS}{words} --global-batch-size 64")) == split


def test_a_prediction_layer_may_have_a_stage_to_itself():
    layout = "4 --pipeline-model-parallel-layout 'Et*15|t*15|m|L' --mtp-num-layers 1"
    result = estimate(reading(LLAMA + RANKS + layout))
    assert [each.layers for each in result.stages[2:]] == [
        ["norm", "mtp.0"],
        ["head", "mtp.0.head"],
    ]
    assert pipesim.export(result.scenario, "megatron").settings["layout"].endswith("t|m|L")


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("--checkpoint-activations", {"training.recompute": "full"}),
        ("--activations-checkpoint-method uniform", {"training.recompute": "full"}),
        ("--step-batch-size-schedule '0:16 1B:64'", {"batch.batches_per_step": 4}),
        ("--use-torch-fsdp2", {"parallel.zero": 3}),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim", {"parallel.zero": 1}),
        (
            "--use-distributed-optimizer --num-distributed-optimizer-instances=4",
            {"parallel.shard": 2},
        ),
        (
            "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
            {"runtime.cross_entropy": "fused"},
        ),
        ("--transformer-impl local", {"runtime.attention": "unfused"}),
        ("--deepspeed --use-flash-attn-v2", {"runtime.attention": "flash-2"}),
        ("--deepspeed --tokenizer-type NullTokenizer", {"model.transformer.vocab": 1000}),
        ("--deepspeed --num-key-value-heads 2 --num-experts 1", {"model.transformer.kv_heads": 2}),
        ("--micro-batch-size 4", {"batch.micro_batch_size": 4}),
    ],
)
def test_other_spellings(words, keys):
    assert keys.items() <= reading(words).keys.items()


def test_megatron_deepspeed_overlaps_its_transfers_only_when_asked():
    words = f"--use-flash-attn-v2 {RANKS}2 --num-layers-per-virtual-pipeline-stage 5"
    assert reading(words).keys["runtime.overlap"] == []
    assert reading(f"{words} --overlap-p2p-communication").keys["runtime.overlap"] == ["pipeline"]


def test_deepspeeds_json_wins_over_the_arguments():
    json = {"gradient_accumulation_steps": 3, "train_micro_batch_size_per_gpu": 4}
    json |= {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    json |= {"gradient_clipping": 0.5, "train_batch_size": "auto"}
    read = reading("--zero-stage 1 --global-batch-size 16", deepspeed=json)
    expected = {"batch.micro_batch_size": 4, "batch.batches_per_step": 3, "parallel.zero": 3}
    expected |= {"training.clip_grad_norm": 0.5, "runtime.framework": "deepspeed"}
    assert expected.items() <= read.keys.items()
    assert [*read.left_out] == ["zero_optimization.offload_optimizer.device"]


def test_deepspeeds_json_decides_the_format_and_the_recompute_of_a_pipeline():
    json = {"fp16": {"enabled": True}, "pipeline": {"activation_checkpoint_interval": 1}}
    expected = {"model.dtype": "fp16", "training.recompute": "full"}
    assert expected.items() <= reading(RANKS + "2", deepspeed=json).keys.items()
    assert "training.recompute" not in reading("--no-pipeline-parallel", deepspeed=json).keys


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("--swiglu --position-embedding-type rope", "--normalization"),
        ("--position-embedding-type alibi", "--position-embedding-type"),
        ("--window-size 31,0", "--window-size"),
        ("--optimizer muon", "--optimizer"),
        ("--cpu-offloading-num-layers 2", "--cpu-offloading-num-layers"),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 3",
            "--recompute-num-layers",
        ),
        ("--recompute-activations --recompute-modules mlp shared_experts", "--recompute-modules"),
        ("--lr fast", "--lr"),
        ("--main-params-dtype fp16 --make-vocab-size-divisible-by 128", "--main-params-dtype"),
        ("--fp8-wgrad False --main-params-dtype torch.float32", "--no-fp8-wgrad"),
    ],
)
def test_what_no_key_expresses_is_listed(words, flag):
    assert [*reading(words).left_out] == [flag]


def test_experts_without_a_gate_keep_their_weights():
    read = reading("--num-experts 8 --ffn-hidden-size 768")
    assert (read.keys["model.transformer.ffn"], "--swiglu" in read.left_out) == (512, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--num-layers", "--num-layers: has no value"),
        ("--num-experts", "--num-experts: has no value"),
        ("--hidden-size 1e3", "--hidden-size: is 1000.0"),
        ("--num-key-value-heads 0", "--num-key-value-heads: is 0"),
        (RANKS + "16", "needs a multiple of 16.*--devices"),
        (RANKS + "4", "30 layers to be divided by 4"),
        (RANKS + "2 --pipeline-model-parallel-layout 'Et*9|tL'", "must have E, 30 of t"),
        (RANKS + "2 --pipeline-model-parallel-layout 'Et*999999999|L'", "too often"),
        ("--global-batch-size 24", "no multiple of 8 replicas x 2"),
        ("--num-experts 4 --moe-layer-freq '[1]*99999999999'", "a list of 30"),
        ("--num-experts 4 --moe-layer-freq 'print(1)'", "a list of 30"),
        ("--num-experts 4 --moe-token-dispatcher-type altoall", "Did you mean 'alltoall'"),
    ],
)
def test_a_bad_value_is_refused_by_name(words, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        reading(words)


def test_what_only_running_could_tell_is_refused_where_it_matters():
    given, unknown = parsed(GPT.split()), Unknown("$X")
    read = read_job("megatron", given | {"save": unknown, "lr": unknown}, devices=8)
    assert [*read.left_out] == ["--lr"]
    with pytest.raises(pipesim.ScenarioError, match=r"--ffn-hidden-size: depends on \$X"):
        read_job("megatron", given | {"ffn-hidden-size": unknown}, devices=8)


def test_the_vocabulary_and_the_devices_are_asked_for():
    given = parsed(GPT.split())
    with pytest.raises(pipesim.ScenarioError, match="--devices"):
        read_job("megatron", given, devices=None)
    del given["vocab-size"]
    with pytest.raises(pipesim.ScenarioError, match=r"with --vocab\."):
        read_job("megatron", given, devices=8)
    assert read_job("megatron", given, devices=8, vocab=999) == reading()
