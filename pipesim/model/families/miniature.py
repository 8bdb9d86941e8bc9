"""Small sizes for `verify` that keep every feature of a model, and that two ranks can shard."""

from typing import Any

from pipesim.model.families.blocks import Sizes
from pipesim.model.families.checks import LONGROPE_KEYS, SCALING_KEYS


def miniature_sizes(sizes: Sizes, head_width: int) -> dict[str, Any]:
    """Four heads, which are grouped if the model's are, and every other size to match."""
    small: dict[str, Any] = {
        "hidden": 4 * head_width,
        "heads": 4,
        "kv_heads": 4 if sizes.kv_heads == sizes.heads else 2,
        "head_width": head_width,
        "ffn": 6 * head_width,
        **_miniature_experts(sizes, head_width),
    }
    # A sample has twice as many tokens as a head has values, so each of these shows within it.
    reach = max(2, head_width - 1)
    largest = dict.fromkeys(("window", "chunk", "temperature_interval"), reach)
    largest |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "value_width"), head_width + 2)
    small |= {key: min(own, most) for key, most in largest.items() if (own := getattr(sizes, key))}
    if sizes.rope_width:
        small["rope_width"] = 2 if sizes.rope_width < sizes.head_width else head_width
    if sizes.kv_lora_rank:  # part of each key is not rotated
        small["head_width"] = max(4, head_width)
    if sizes.attention_scale:
        small["attention_scale"] = sizes.attention_scale * (sizes.head_width / head_width) ** 0.5
    pairs = small.get("rope_width", head_width) // 2
    for key in SCALING_KEYS:
        if (scaling := getattr(sizes, key)) and scaling.kind == "longrope":
            factors = {name: (getattr(scaling, name) * pairs)[:pairs] for name in LONGROPE_KEYS}
            small[key] = scaling.model_copy(update=factors)
    return small


def _miniature_experts(sizes: Sizes, head_width: int) -> dict[str, Any]:
    """Few experts, of which a token still leaves some out, and some groups if it does."""
    if not sizes.experts:
        return {}
    small: dict[str, Any] = {
        "experts": 4,
        "experts_per_token": min(2, sizes.experts_per_token or 1),
    }
    if groups := sizes.expert_groups:
        is_limited = (sizes.groups_per_token or groups) < groups
        small |= {"expert_groups": 2, "groups_per_token": 1 if is_limited else 2, "experts": 6}
    widths = {name: 2 * head_width for name in ("expert_ffn", "shared_ffn") if getattr(sizes, name)}
    return small | widths
