"""GPT-NeoX (Black et al., 2022) and Pythia: attention and the feed-forward network side by side."""

from pipesim.model.families.base import Family, Module, biases
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec
from pipesim.model.families.config import Config, ConfigClass, Key
from pipesim.model.families.rope import partial_rope_sizes
from pipesim.ops.norms import LayerNorm

_ROPE_SHARE = 0.25
_QKV = "attention.query_key_value"


def _rope_sizes(config: Config) -> Config:
    """Its older configs have names of their own."""
    older = {
        "rope_theta": config.get("rotary_emb_base", 10_000.0),
        "partial_rotary_factor": config.get("rotary_pct"),
    }
    return partial_rope_sizes(config | older, _ROPE_SHARE)


GPT_NEOX = Family(
    block=lambda sizes, index: BlockSpec(
        AttentionSpec.of(sizes), FfnSpec.of(sizes), is_parallel=bool(sizes.parallel_residual)
    ),
    norm=LayerNorm,
    defaults={"vocab": 50432, "tied": False, "activation": "gelu", "norm_epsilon": 1e-5}
    | {"rope_theta": 10_000.0, "parallel_residual": True}
    | {"rope_width": lambda sizes: int(sizes.head_width * _ROPE_SHARE)}
    | biases(qkv=True, others=True),
    config=ConfigClass(
        head="ForCausalLM",
        keys={
            "layers": Key("num_hidden_layers", 44),
            "hidden": Key("hidden_size", 6144),
            "heads": Key("num_attention_heads", 64),
            "ffn": Key("intermediate_size", 24576),
            "vocab": Key("vocab_size", 50432),
            "positions": Key("max_position_embeddings", 2048),
            "tied": Key("tie_word_embeddings", False),
            "activation": Key("hidden_act", "gelu"),
            "norm_epsilon": Key("layer_norm_eps", 1e-5),
            "qkv_bias": Key("attention_bias", True),
            "output_bias": Key("attention_bias", True),
            "parallel_residual": Key("use_parallel_residual", True),
            "embedding_dropout": Key("hidden_dropout", 0.0),
            "attention_dropout": Key("attention_dropout", 0.0),
            "residual_dropout": Key("hidden_dropout", 0.0),
        },
        further_sizes=_rope_sizes,
    ),
    modules={
        "embed": Module("gpt_neox", {"": "embed_in"}),
        "block": Module(
            "gpt_neox.layers",
            {
                "attention.norm": "input_layernorm",
                **dict.fromkeys(("attention.q", "attention.k", "attention.v"), _QKV),
                "attention.output": "attention.dense",
                "ffn.norm": "post_attention_layernorm",
                "ffn.up": "mlp.dense_h_to_4h",
                "ffn.down": "mlp.dense_4h_to_h",
            },
            fused_by_head=(_QKV,),
        ),
        "norm": Module("gpt_neox.final_layer_norm"),
        "head": Module("lm_head"),
    },
    older_names={"lm_head.weight": "embed_out.weight"},
)
