"""Mistral (Jiang et al., 2023): a Llama with a sliding window."""

from dataclasses import replace

from pipesim.model.families.config import ConfigClass, Key, local_layers
from pipesim.model.families.llama import DECODER_KEYS, LLAMA
from pipesim.model.families.rope import rope_sizes

MISTRAL = replace(
    LLAMA,
    defaults={**LLAMA.defaults, "window": 4096, "local_layers": None},
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | {
            "kv_heads": Key("num_key_value_heads", 8, nullable=True),
            "ffn": Key("intermediate_size", 14336),
            "vocab": Key("vocab_size", 32000),
            "positions": Key("max_position_embeddings", 131072),
            "window": Key("sliding_window", 4096, nullable=True, if_null=0),
        },
        # Given `layer_types`, transformers loads it as a Ministral, which follows them.
        further_sizes=lambda config: rope_sizes(config) | {"local_layers": local_layers(config)},
    ),
)
