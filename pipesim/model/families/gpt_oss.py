"""gpt-oss (OpenAI, 2025): attention sinks, a short window in every other block, clamped experts."""

from dataclasses import replace

from pipesim.model.families.base import biases
from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.config import Config, ConfigClass, Key, local_layers
from pipesim.model.families.llama import DECODER_KEYS, LLAMA, llama_block, llama_modules
from pipesim.model.families.mixtral import EXPERT_PATHS, balancing_sizes
from pipesim.model.families.moe import Clamp, MoeSpec
from pipesim.model.families.rope import rope_sizes

_THETA = 150_000.0
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _block(sizes: Sizes, index: int) -> BlockSpec:
    assert sizes.swiglu_limit
    assert sizes.swiglu_alpha
    clamp = Clamp(sizes.swiglu_limit, sizes.swiglu_alpha)
    block = llama_block(sizes, index, is_local=index % 2 == 0, has_sinks=True)
    return block._replace(ffn=MoeSpec.of(sizes)._replace(bias=sizes.ffn_bias, clamp=clamp))


def _further_sizes(config: Config) -> Config:
    if config.get("rope_parameters") is None:
        config = config | {"rope_parameters": _YARN}
    sliding = {"local_layers": local_layers(config)}
    return rope_sizes(config, _THETA) | balancing_sizes(config) | sliding


GPT_OSS = replace(
    LLAMA,
    block=_block,
    defaults={**LLAMA.defaults, "vocab": 201088, "norm_epsilon": 1e-5, "rope_theta": _THETA}
    | {"window": 128, "local_layers": None, "experts": 128, "experts_per_token": 4}
    | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    | biases(qkv=True, others=True),
    default_ffn=lambda hidden: hidden,
    config=ConfigClass(
        head="ForCausalLM",
        keys={size: key for size, key in DECODER_KEYS.items() if size != "activation"}
        | dict.fromkeys(("qkv_bias", "output_bias"), Key("attention_bias", True))
        | {
            "layers": Key("num_hidden_layers", 36),
            "hidden": Key("hidden_size", 2880),
            "heads": Key("num_attention_heads", 64),
            "kv_heads": Key("num_key_value_heads", 8, nullable=True),
            "head_width": Key("head_dim", 64, nullable=True),
            "ffn": Key("intermediate_size", 2880),
            "vocab": Key("vocab_size", 201088),
            "positions": Key("max_position_embeddings", 131072),
            "norm_epsilon": Key("rms_norm_eps", 1e-5),
            "window": Key("sliding_window", 128, nullable=True, if_null=0),
            "experts": Key("num_local_experts", 128),
            "experts_per_token": Key("num_experts_per_tok", 4),
            "swiglu_limit": Key("swiglu_limit", 7.0),
            "swiglu_alpha": Key("swiglu_alpha", 1.702),
        },
        aliases={"num_experts": "num_local_experts"},
        further_sizes=_further_sizes,
    ),
    modules=llama_modules(EXPERT_PATHS | {"ffn.router": "mlp.router", "attention": "self_attn"}),
    transposes_experts=True,
    interleaves_experts=True,
)
