"""GPT-2 (Radford et al., 2019), whose shape GPT-3 and Megatron's GPT share."""

from pipesim.model.families.base import Family, Module, biases
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec
from pipesim.model.families.config import ConfigClass, Key
from pipesim.ops.norms import LayerNorm

GPT2 = Family(
    block=lambda sizes, index: BlockSpec(
        AttentionSpec.of(sizes, packs_qkv=True), FfnSpec.of(sizes)
    ),
    norm=LayerNorm,
    defaults={"vocab": 50257, "tied": True, "activation": "gelu_tanh", "norm_epsilon": 1e-5}
    | biases(qkv=True, others=True),
    config=ConfigClass(
        head="LMHeadModel",
        keys={
            "layers": Key("n_layer", 12),
            "hidden": Key("n_embd", 768),
            "heads": Key("n_head", 12),
            "ffn": Key("n_inner", None, nullable=True),
            "vocab": Key("vocab_size", 50257),
            "positions": Key("n_positions", 1024),
            "tied": Key("tie_word_embeddings", True),
            "activation": Key("activation_function", "gelu_new"),
            "norm_epsilon": Key("layer_norm_epsilon", 1e-5),
            "embedding_dropout": Key("embd_pdrop", 0.1),
            "attention_dropout": Key("attn_pdrop", 0.1),
            "residual_dropout": Key("resid_pdrop", 0.1),
        },
        only_values={
            "add_cross_attention": False,
            "is_causal": True,
            "scale_attn_by_inverse_layer_idx": False,
            "scale_attn_weights": True,
        },
        aliases={
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
    ),
    modules={
        "embed": Module("transformer", {"": "wte", "positions": "wpe"}),
        "block": Module(
            "transformer.h",
            {
                "attention.norm": "ln_1",
                "attention.qkv": "attn.c_attn",
                "attention.output": "attn.c_proj",
                "ffn.norm": "ln_2",
                "ffn.up": "mlp.c_fc",
                "ffn.down": "mlp.c_proj",
            },
        ),
        "norm": Module("transformer.ln_f"),
        "head": Module("lm_head"),
    },
    transposes_blocks=True,
)
