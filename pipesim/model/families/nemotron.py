"""Nemotron-4 (Parmar et al., 2024): squared ReLU with no gate, and rotation of half each head."""

from dataclasses import replace

from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec
from pipesim.model.families.config import ConfigClass, Key
from pipesim.model.families.llama import LLAMA
from pipesim.model.families.rope import partial_rope_sizes
from pipesim.ops.norms import LayerNorm

NEMOTRON = replace(
    LLAMA,
    block=lambda sizes, index: BlockSpec(AttentionSpec.of(sizes), FfnSpec.of(sizes)),
    norm=LayerNorm,
    zero_centered_norms=True,
    defaults={**LLAMA.defaults, "vocab": 256000, "activation": "squared_relu"}
    | {"norm_epsilon": 1e-5, "rope_width": lambda sizes: sizes.head_width // 2},
    default_ffn=lambda hidden: 4 * hidden,
    config=ConfigClass(
        head="ForCausalLM",
        keys={
            **LLAMA.config.keys,
            "hidden": Key("hidden_size", 6144),
            "heads": Key("num_attention_heads", 48),
            "ffn": Key("intermediate_size", 24576),
            "vocab": Key("vocab_size", 256000),
            "positions": Key("max_position_embeddings", 4096),
            "activation": Key("hidden_act", "relu2"),
            "norm_epsilon": Key("norm_eps", 1e-5),
        },
        further_sizes=lambda config: partial_rope_sizes(config, 0.5),
    ),
)
