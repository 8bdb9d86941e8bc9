"""Phi-3 and Phi-4 (Abdin et al., 2024): a Llama with fused projections and LongRoPE."""

from dataclasses import replace

from pipesim.model.families.config import Config, ConfigClass, Key, mapping
from pipesim.model.families.llama import DECODER_KEYS, LLAMA, llama_modules
from pipesim.model.families.rope import partial_rope_sizes


def _rope_sizes(config: Config) -> Config:
    """Early configs call LongRoPE `su` or `yarn`."""
    rope = mapping(config, "rope_scaling") or mapping(config, "rope_parameters")
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        config = config | {"rope_scaling": rope | {"rope_type": "longrope"}}
    return partial_rope_sizes({"original_max_position_embeddings": 4096} | config, 1)


PHI3 = replace(
    LLAMA,
    defaults={**LLAMA.defaults, "vocab": 32064, "norm_epsilon": 1e-5}
    | {"window": None, "rope_width": None},
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | {
            "hidden": Key("hidden_size", 3072),
            "kv_heads": Key("num_key_value_heads", None, nullable=True),
            "ffn": Key("intermediate_size", 8192),
            "vocab": Key("vocab_size", 32064),
            "positions": Key("max_position_embeddings", 4096),
            "padding_index": Key("pad_token_id", 32000, nullable=True),
            "norm_epsilon": Key("rms_norm_eps", 1e-5),
            "residual_dropout": Key("resid_pdrop", 0.0),
            "window": Key("sliding_window", None, nullable=True),
        },
        further_sizes=_rope_sizes,
    ),
    modules=llama_modules(
        dict.fromkeys(("attention.q", "attention.k", "attention.v"), "self_attn.qkv_proj")
        | dict.fromkeys(("ffn.gate", "ffn.up"), "mlp.gate_up_proj")
    ),
)
