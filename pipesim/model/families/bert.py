"""BERT (Devlin et al., 2019), with its masked-language head."""

from pipesim.model.families.base import Family, Module, biases
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec
from pipesim.model.families.config import ConfigClass, Key
from pipesim.ops.norms import LayerNorm

BERT = Family(
    block=lambda sizes, index: BlockSpec(
        AttentionSpec.of(sizes, causal=False), FfnSpec.of(sizes), norm_position="post"
    ),
    norm=LayerNorm,
    is_encoder=True,
    defaults={"vocab": 30522, "tied": True, "activation": "gelu", "norm_epsilon": 1e-12}
    | {"token_types": 2}
    | biases(qkv=True, others=True),
    config=ConfigClass(
        head="ForMaskedLM",
        keys={
            "layers": Key("num_hidden_layers", 12),
            "hidden": Key("hidden_size", 768),
            "heads": Key("num_attention_heads", 12),
            "ffn": Key("intermediate_size", 3072),
            "vocab": Key("vocab_size", 30522),
            "positions": Key("max_position_embeddings", 512),
            "token_types": Key("type_vocab_size", 2),
            "tied": Key("tie_word_embeddings", True),
            "padding_index": Key("pad_token_id", 0, nullable=True),
            "activation": Key("hidden_act", "gelu"),
            "norm_epsilon": Key("layer_norm_eps", 1e-12),
            "embedding_dropout": Key("hidden_dropout_prob", 0.1),
            "attention_dropout": Key("attention_probs_dropout_prob", 0.1),
            "residual_dropout": Key("hidden_dropout_prob", 0.1),
        },
        only_values={
            "add_cross_attention": False,
            "chunk_size_feed_forward": 0,
            "is_causal": False,
            "is_decoder": False,
        },
    ),
    modules={
        "embed": Module(
            "bert.embeddings",
            {
                "": "word_embeddings",
                "positions": "position_embeddings",
                "types": "token_type_embeddings",
                "norm": "LayerNorm",
            },
        ),
        "block": Module(
            "bert.encoder.layer",
            {
                "attention.q": "attention.self.query",
                "attention.k": "attention.self.key",
                "attention.v": "attention.self.value",
                "attention.output": "attention.output.dense",
                "attention.norm": "attention.output.LayerNorm",
                "ffn.up": "intermediate.dense",
                "ffn.down": "output.dense",
                "ffn.norm": "output.LayerNorm",
            },
        ),
        "norm": Module("cls.predictions.transform", {"": "LayerNorm"}),
        "head": Module("cls.predictions.decoder"),
    },
    older_names={
        "LayerNorm.weight": "LayerNorm.gamma",
        "LayerNorm.bias": "LayerNorm.beta",
        "predictions.decoder.bias": "predictions.bias",
    },
)
