"""Llama (Touvron et al., 2023), from which most later decoders differ only in details."""

from collections.abc import Mapping
from typing import Any

from pipesim.model.families.base import Family, Module, biases
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec, Sizes
from pipesim.model.families.config import ConfigClass, Key
from pipesim.model.families.rope import rope_sizes
from pipesim.ops.norms import RmsNorm

DECODER_KEYS = {
    "layers": Key("num_hidden_layers", 32),
    "hidden": Key("hidden_size", 4096),
    "heads": Key("num_attention_heads", 32),
    "head_width": Key("head_dim", None, nullable=True),
    "tied": Key("tie_word_embeddings", False),
    "padding_index": Key("pad_token_id", None, nullable=True),
    "activation": Key("hidden_act", "silu"),
    "norm_epsilon": Key("rms_norm_eps", 1e-6),
    "attention_dropout": Key("attention_dropout", 0.0, nullable=True),
}
ATTENTION_BIAS_KEYS = dict.fromkeys(("qkv_bias", "output_bias"), Key("attention_bias", False))
_BLOCK_PATHS = {
    "attention.norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "ffn.norm": "post_attention_layernorm",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}


def llama_block(sizes: Sizes, index: int, is_local: bool = True, **attention: Any) -> BlockSpec:
    """`is_local` is the family's pattern, and `attention` has further fields of its description."""
    if sizes.local_layers is not None:
        is_local = index in sizes.local_layers
    spec = AttentionSpec.of(sizes, is_local=is_local)._replace(**attention)
    return BlockSpec(spec, FfnSpec.of(sizes, gated=True))


def llama_modules(paths: Mapping[str, str], **block: Any) -> dict[str, Module]:
    """With further paths within a block, or other ones, and further fields of its `Module`."""
    return {
        "embed": Module("model", {"": "embed_tokens"}),
        "block": Module("model.layers", {**_BLOCK_PATHS, **paths}, **block),
        "norm": Module("model.norm"),
        "head": Module("lm_head"),
    }


LLAMA = Family(
    block=llama_block,
    norm=RmsNorm,
    defaults={"vocab": 32000, "tied": False, "activation": "silu", "norm_epsilon": 1e-6}
    | {"rope_theta": 10_000.0}
    | biases(qkv=False, others=False),
    # A gated network has three matrices, so it takes 2/3 of the usual width, in steps of 256.
    default_ffn=lambda hidden: -(-8 * hidden // 3 // 256) * 256,
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | ATTENTION_BIAS_KEYS
        | {
            "kv_heads": Key("num_key_value_heads", None, nullable=True),
            "ffn": Key("intermediate_size", 11008),
            "vocab": Key("vocab_size", 32000),
            "positions": Key("max_position_embeddings", 2048),
            "ffn_bias": Key("mlp_bias", False),
        },
        further_sizes=rope_sizes,
    ),
    modules=llama_modules({}),
)
