"""What torchtitan 0.5.0's `--print-config` prints: flat JSON, with every size of every block."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.frameworks.architecture import in_family
from pipesim.frameworks.settings import NOT_OFFLOADED, JobSettings
from pipesim.frameworks.torchtitan.config import MODULES, RANKS
from pipesim.ops.rotary import yarn_amplitude

_OLDER_NAMES = {
    "model.max_context_length": "training.seq_len",
    "precision.dtype": "training.dtype",
    "precision.param_dtype": "training.mixed_precision_param",
    "optim.max_norm": "training.max_norm",
    "optim.optimizer.optimizers.0.lr": "optimizer.lr",
    "optim.optimizer.optimizers.0.weight_decay": "optimizer.weight_decay",
    "parallelism.fsdp_enable_cpu_offloading": "training.enable_cpu_offload",
}
_ATTENTIONS = ("GQAttention", "DeepSeekMLAAttention", "GptOssAttention")
_SCALING_KEYS = {
    **{name: name for name in ("factor", "beta_fast", "beta_slow", "truncate")},
    "low_freq_factor": "low_frequency_factor",
    "high_freq_factor": "high_frequency_factor",
    **dict.fromkeys(("original_max_position_embeddings", "original_seq_len"), "original_positions"),
}
_LEFT_OUT = {
    "activation_remat.offload_block_input": NOT_OFFLOADED,
    "activation_remat.offload_regions": NOT_OFFLOADED,
    "optim.optimizer.optimizers.0.moment_cpu_offload_fraction": NOT_OFFLOADED,
    "activation_remat.block_overrides.0.blocks": "All blocks recompute alike here.",
    "parallelism.pp_max_unsharded_active_stages": "A rank keeps all its stages gathered here.",
    "parallelism.fsdp_defer_gradient_reduction": "Gradients are reduced as by default here.",
    "optim.ema.__class__": "No average of the weights is kept here.",
    "override.imports": "They are code, which is not run.",
}


def is_printed(config: Mapping[str, Any]) -> bool:
    return "training.num_tokens_per_microbatch_per_dp_rank" in config


def _indices(folded: str) -> Iterator[int]:
    """From `7`, or `{0..3,5}`."""
    for run in folded.strip("{}").split(","):
        first, _, last = run.partition("..")
        yield from range(int(first), min(int(last or first), limits.LAYERS) + 1)


def _items(config: JobSettings, name: str) -> list[dict[str, Any]]:
    """The entries of a list of the config. Equal ones are printed together."""
    number = r"\d{1,6}(?:\.\.\d{1,6})?"
    pattern = re.compile(rf"{re.escape(name)}\.(\d{{1,6}}|\{{{number}(?:,{number})*\}})(?:\.(.+))?")
    items: dict[int, dict[str, Any]] = {}
    values = count(1)
    for key, found in config.given.items():
        if match := pattern.fullmatch(key):
            for index in _indices(match[1]):
                if next(values) > limits.EXPANDED_NODES:
                    message = f"is past the limit of {limits.EXPANDED_NODES:,} values."
                    raise config.refusal(name, message)
                items.setdefault(index, {})[match[2] or ""] = found
    return [items[index] for index in sorted(items)]


def _kind(settings: JobSettings, name: str) -> str:
    return str(settings.get(f"{name}.__class__", "")).removesuffix(".Config")


def read_sizes(config: JobSettings) -> dict[str, Any]:
    """The keys of `model.transformer`."""
    blocks = [JobSettings(each, "model.layers.*.") for each in _items(config, "model.layers")]
    if not blocks:
        message = "is missing, so the model's sizes are unknown. Print the config with 0.5.0."
        raise ScenarioError(message, "model.layers")
    for block in blocks:
        if (kind := _kind(block, "attention")) not in _ATTENTIONS:
            message = (
                f"is {kind[:80]!r}, which no family has. Those known: {', '.join(_ATTENTIONS)}."
            )
            raise block.refusal("attention", message)
    dense = [n for n, each in enumerate(blocks) if "feed_forward.num_experts" not in each]
    sparse = next((each for each in blocks if "feed_forward.num_experts" in each), None)
    sizes = {
        "layers": len(blocks),
        "hidden": config.count("model.dim"),
        "vocab": config.count("model.vocab_size"),
        "tied": bool(config.get("model.enable_weight_tying")),
        "norm_epsilon": config.number("model.norm.eps", 1e-5),
        **_attention(blocks),
    }
    if dense:
        sizes["ffn"] = blocks[dense[0]].count("feed_forward.w2.in_features")
    if sparse:
        sizes |= _experts(sparse)
        sizes.setdefault("ffn", sizes["expert_ffn"])
    if sparse or "kv_lora_rank" in sizes:
        sizes["dense_layers"] = dense
    return in_family(_family(blocks[0], sparse), sizes)


def _family(block: JobSettings, sparse: JobSettings | None) -> str:
    if "attention.kv_lora_rank" in block:
        is_sigmoid = sparse and _kind(sparse, "feed_forward.router.score_func") == "Sigmoid"
        return "deepseek_v3" if is_sigmoid else "deepseek_v2"
    if _kind(block, "attention") == "GptOssAttention":
        return "gpt_oss"
    if _kind(block, "attention.qk_norm"):
        return "qwen3_moe" if sparse else "qwen3"
    return "mixtral" if sparse else "llama"


def _attention(blocks: list[JobSettings]) -> dict[str, Any]:
    block = blocks[0]
    sizes: dict[str, Any] = {
        "heads": block.count("attention.n_heads"),
        "rope_theta": block.number("attention.rope.theta"),
        "qkv_bias": bool(block.get("attention.qkv_linear.wqkv.bias")),
        "output_bias": bool(block.get("attention.wo.bias")),
    }
    if kind := _kind(block, "attention.rope.scaling"):
        names = {f"attention.rope.scaling.{name}": key for name, key in _SCALING_KEYS.items()}
        scaling = {key: block[name] for name, key in names.items() if name in block}
        sizes["rope_scaling"] = {"kind": kind.removesuffix("ScalingConfig").lower(), **scaling}
    if "attention.kv_lora_rank" in block:
        return sizes | _latent(block, sizes.get("rope_scaling"))
    windows = [each.get("attention.sliding_window_size") for each in blocks]
    if local := [index for index, window in enumerate(windows) if window]:
        sizes |= {"window": windows[local[0]], "local_layers": local}
    return sizes | {
        "kv_heads": block.count("attention.qkv_linear.n_kv_heads"),
        "head_width": block.count("attention.qkv_linear.head_dim"),
    }


def _latent(block: JobSettings, scaling: dict[str, Any] | None) -> dict[str, Any]:
    rotated = block.count("attention.qk_rope_head_dim")
    width = block.count("attention.qk_nope_head_dim") + rotated
    sizes: dict[str, Any] = {"head_width": width, "rope_width": rotated, "rope_interleaved": True}
    if scaling:
        factor = block.number("attention.rope.scaling.factor")
        amplitude = yarn_amplitude(factor, block.number("attention.mscale", 1))
        sizes["attention_scale"] = amplitude**2 * width**-0.5
        sizes["rope_scaling"] = scaling | {"attention_factor": 1}
    return sizes | {
        "q_lora_rank": block.count("attention.q_lora_rank", 0, least=0),
        "kv_lora_rank": block.count("attention.kv_lora_rank"),
        "value_width": block.count("attention.v_head_dim"),
    }


def _experts(block: JobSettings) -> dict[str, Any]:
    names = {
        "experts": "num_experts",
        "expert_ffn": "routed_experts.w2.in_features",
        "experts_per_token": "router.top_k",
    }
    optional = {
        "shared_ffn": "shared_experts.w2.in_features",
        "renormalize_routing": "router.route_norm",
        "routing_scale": "router.route_scale",
        "expert_groups": "router.num_expert_groups",
        "groups_per_token": "router.num_limited_groups",
        "swiglu_limit": "routed_experts.activation_fn.limit",
    }
    given = {key: block.get(f"feed_forward.{name}") for key, name in optional.items()}
    sizes = {key: block.count(f"feed_forward.{name}") for key, name in names.items()}
    return sizes | {key: each for key, each in given.items() if each is not None}


def translate(config: JobSettings) -> dict[str, Any]:
    """Adds the names of v0.2.2's TOML, and gives the scenario's keys for what that has none."""
    given, seq = config.given, config.count("model.max_context_length")
    given |= {older: given[name] for name, older in _OLDER_NAMES.items() if name in given}
    parts = _items(config, "parallelism.pipeline_parallel_module_fqns_per_model_part")
    given[MODULES] = [each.get("") for each in parts]
    size, rest = divmod(config.count(name := "training.num_tokens_per_microbatch_per_dp_rank"), seq)
    if rest:
        raise config.refusal(name, f"is no multiple of the {seq} tokens of a sequence.")
    is_pipelined = config.count(RANKS, 1) > 1
    micro_batches = config.count("parallelism.num_pp_microbatches", 1) if is_pipelined else 1
    given["training.local_batch_size"] = size * micro_batches
    given["parallelism.pipeline_parallel_microbatch_size"] = size
    if config.get(name := "training.num_tokens_per_train_step", -1) != -1:
        given["training.global_batch_size"] = config.count(name) // seq
    classes = " ".join({str(each) for key, each in given.items() if key.endswith("__class__")})
    given["parallelism.enable_async_tensor_parallel"] = "AsyncColumnParallelLinear" in classes
    given["model.converters"] = ["mx"] * ("MXFP8" in classes)
    given["compile.enable"] = bool(config.get("model.local_compile.regions"))
    if "DeepEP" in classes or "HybridEP" in classes:
        given["parallelism.expert_parallel_comm_backend"] = "deepep"
    _translate_recompute(config)
    _leave_out_the_rest(config, classes)
    has_graphs = config.get("training.disable_accelerator_graphs") is False
    moments = config.get("optim.optimizer.optimizers.0.moment_dtype")
    return {
        "training.mtp_layers": len(_items(config, "model.mtp_layers")) or None,
        "runtime.cross_entropy": "chunked" if "ChunkedLoss" in _kind(config, "loss") else None,
        "runtime.cuda_graphs": has_graphs or None,
        "runtime.context_exchange": "all-to-all" if "Ulysses" in classes else None,
        "runtime.gradient_dtype": "bf16"
        if config.get("precision.reduce_dtype") == "bfloat16"
        else None,
        "runtime.moment_dtype": "bf16" if moments == "bfloat16" else None,
    }


def _translate_recompute(config: JobSettings) -> None:
    saves = config.get("activation_remat.save_regions")
    mode = "selective" if saves else "full" if _kind(config, "activation_remat") else "none"
    config.given["activation_checkpoint.mode"] = mode
    config.given["activation_checkpoint.selective_ac_option"] = "op"
    if saves:
        reason = "Recompute by operator stands in for it, and repeats more of the matmuls."
        config.leave_out("activation_remat.save_regions", reason)


def _leave_out_the_rest(config: JobSettings, classes: str) -> None:
    config.leave_out_if_set(_LEFT_OUT)
    optimizers = _items(config, "optim.optimizer.optimizers")
    if any("Adam" not in str(each.get("__class__")) for each in optimizers):
        config.leave_out("optim.optimizer", "Its state and its update are Adam's here.")
    for mark, reason in (
        ("NVFP4", "Training in fp4 is not modelled, so those matmuls take 16 bits."),
        ("LoRA", "All weights train here. Add `model.lora` for the adapters."),
    ):
        if mark in classes:
            config.leave_out(f"model ({mark})", reason)
