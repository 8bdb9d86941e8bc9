"""Llama 4: chunked attention, every fourth block without positions, and one expert for a token."""

from dataclasses import replace

from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.config import (
    Config,
    ConfigClass,
    Key,
    layers_where,
    listed,
    local_layers,
    positive,
    unsupported,
)
from pipesim.model.families.llama import (
    ATTENTION_BIAS_KEYS,
    DECODER_KEYS,
    LLAMA,
    llama_block,
    llama_modules,
)
from pipesim.model.families.mixtral import shared_paths, with_experts
from pipesim.model.families.moe import MoeSpec
from pipesim.model.families.rope import rope_sizes
from pipesim.ops.rotary import TemperatureTuning

_PERIOD, _THETA = 4, 500_000.0


def _block(sizes: Sizes, index: int) -> BlockSpec:
    stated = sizes.no_rope_layers
    rotates = (index + 1) % _PERIOD > 0 if stated is None else index not in stated
    if rotates:
        block = llama_block(sizes, index, qk_norm="weightless" if sizes.qk_norm else None)
    else:
        assert sizes.temperature_interval
        scale = sizes.temperature_scale
        tuning = TemperatureTuning(sizes.temperature_interval, scale) if scale else None
        block = llama_block(sizes, index, is_local=False, rope=None, temperature=tuning)
    experts = MoeSpec.of(sizes, score="sigmoid")._replace(scales_input=True)
    return with_experts(block, experts, sizes, index)


def _further_sizes(config: Config) -> Config:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does rotate."""
    period = positive(config, "no_rope_layer_interval", _PERIOD)
    layers = config["num_hidden_layers"]
    rotates = listed(config, "no_rope_layers") or [(n + 1) % period for n in range(layers)]
    if len(rotates) < layers:
        raise unsupported("no_rope_layers", rotates, f"a 0 or a 1 for each of {layers} layers")
    sparse, step = listed(config, "moe_layers"), positive(config, "interleave_moe_layer_step", 1)
    return {
        **rope_sizes(config, _THETA),
        **({} if config.get("attn_temperature_tuning", True) else {"temperature_scale": 0}),
        "no_rope_layers": layers_where(config, lambda index: not rotates[index]),
        "local_layers": local_layers(config, kind="chunked_attention"),
        "dense_layers": layers_where(
            config, lambda index: (index + 1) % step if sparse is None else index not in sparse
        ),
    }


LLAMA4 = replace(
    LLAMA,
    block=_block,
    defaults={**LLAMA.defaults, "vocab": 202048, "norm_epsilon": 1e-5, "rope_theta": _THETA}
    | {"rope_interleaved": True, "chunk": 8192, "qk_norm": True}
    | {"temperature_scale": 0.1, "temperature_interval": 8192}
    | {"experts": 16, "experts_per_token": 1, "renormalize_routing": False}
    | {"shared_ffn": lambda sizes: sizes.expert_ffn or sizes.ffn}
    | dict.fromkeys(("no_rope_layers", "local_layers", "dense_layers")),
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | ATTENTION_BIAS_KEYS
        | {
            "layers": Key("num_hidden_layers", 48),
            "hidden": Key("hidden_size", 5120),
            "heads": Key("num_attention_heads", 40),
            "kv_heads": Key("num_key_value_heads", 8, nullable=True),
            "head_width": Key("head_dim", 128, nullable=True),
            "ffn": Key("intermediate_size_mlp", 16384),
            "expert_ffn": Key("intermediate_size", 8192),
            "vocab": Key("vocab_size", 202048),
            "positions": Key("max_position_embeddings", 131072),
            "norm_epsilon": Key("rms_norm_eps", 1e-5),
            "experts": Key("num_local_experts", 16),
            "experts_per_token": Key("num_experts_per_tok", 1),
            "chunk": Key("attention_chunk_size", 8192, nullable=True, if_null=0),
            "qk_norm": Key("use_qk_norm", True),
            "temperature_scale": Key("attn_scale", 0.1),
            "temperature_interval": Key("floor_scale", 8192),
        },
        further_sizes=_further_sizes,
    ),
    modules=llama_modules(
        {f"ffn.{name}": f"feed_forward.{name}_proj" for name in ("gate", "up", "down")}
        | {"ffn.router": "feed_forward.router", "ffn.experts": "feed_forward.experts"}
        | shared_paths("feed_forward.shared_expert")
    ),
    transposes_experts=True,
)
