"""A family that pipesim lacks, written as docs/architecture.md says. The fixture of the same name
enters it in the table."""

from dataclasses import replace

from pipesim.model.families.base import Module
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec
from pipesim.model.families.config import ConfigClass, Key
from pipesim.model.families.llama import LLAMA


def block(sizes, index):
    """Every third block has a feed-forward network four times as wide, with no gate."""
    ffn = FfnSpec.of(sizes, gated=True)
    if index % 3 == 1:
        ffn = ffn._replace(width=4 * sizes.ffn, gated=False)
    return BlockSpec(AttentionSpec.of(sizes), ffn)


TOY = replace(
    LLAMA,
    block=block,
    defaults={**LLAMA.defaults, "vocab": 23, "tied": True},
    config=ConfigClass(
        head="ForCausalLM",
        keys={
            "layers": Key("depth", 3),
            "hidden": Key("width", 8),
            "heads": Key("heads", 2),
            "ffn": Key("inner_width", 12),
            "activation": Key("act", "relu"),
        },
        only_values={},
    ),
    modules={
        "embed": Module("toy", {"": "table"}),
        "block": Module("toy.stack", {"ffn.up": "mlp.first"}),
        "norm": Module("toy.last_norm"),
        "head": Module("out"),
    },
)
