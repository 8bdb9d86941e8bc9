"""The parts of a transformer that some export cannot write, so that it can refuse them by name."""

from pipesim.model.families import FAMILIES
from pipesim.model.families.blocks import FfnSpec, Sizes

NOT_IN_SCRIPTS = (
    *("experts", "latent attention", "attention sinks", "chunked attention"),
    *("temperature tuning", "logit_cap"),
)
"""An exported Python module calls transformers' blocks one by one, and these need more."""
NOT_IN_SHARDED_SCRIPTS = ("QK norm", "fused projections", "scaled embedding")


def special_parts(sizes: Sizes, seq: int) -> list[str]:
    """What the model has that GPT-2, Llama and BERT lack, and that shows at this length."""
    family = FAMILIES[sizes.family]
    found: dict[str, None] = {}
    for block in dict.fromkeys(family.block(sizes, index) for index in range(sizes.layers)):
        attention = block.attention
        parts = {
            "experts": not isinstance(block.ffn, FfnSpec),
            "latent attention": attention.latent,
            "attention sinks": attention.has_sinks,
            "sliding window": 0 < attention.window < seq,
            "chunked attention": 0 < attention.chunk < seq,
            "QK norm": attention.qk_norm,
            "temperature tuning": attention.temperature,
            "interleaved rotary": attention.rope and attention.rope.interleaved,
            "partial rotary": sizes.rope_width not in (None, sizes.head_width),
            "fused projections": family.fuses_projections,
            "zero-centered norms": family.zero_centered_norms,
            "scaled embedding": family.scales_embedding,
            "logit_cap": sizes.logit_cap,
        }
        found |= dict.fromkeys(filter(parts.get, parts))
    return list(found)
