"""Whether a transformer's sizes agree with each other."""

from pipesim.errors import ScenarioError
from pipesim.model.families.blocks import Sizes

SCALING_KEYS = ("rope_scaling", "local_rope_scaling")
LONGROPE_KEYS = ("short_factors", "long_factors")


def check_completed(sizes: Sizes, key: str) -> None:
    """The rules that can be checked only once the defaults are filled in."""

    def require(holds: object, name: str, message: str) -> None:
        if not holds:
            raise ScenarioError(message, f"{key}.{name}")

    for name in ("local_layers", "no_rope_layers", "dense_layers"):
        last = max(getattr(sizes, name) or (), default=0)
        require(last < sizes.layers, name, f"has {last}, but the last block is {sizes.layers - 1}.")
    width = sizes.head_width if sizes.rope_width is None else sizes.rope_width
    message = f"is more than a head's {sizes.head_width} values. Lower it."
    require(width <= sizes.head_width, "rope_width", message)
    if sizes.rope_theta and width == sizes.head_width:
        message = f"a head has {width} values, but they are rotated in pairs. Make it even."
        require(width % 2 == 0, "head_width", message)
    if sizes.kv_lora_rank:
        message = f"must be even, and leave part of a head's {sizes.head_width} values unrotated."
        require(0 < width < sizes.head_width and width % 2 == 0, "rope_width", message)
        message = "latent attention gives every head its own keys. Remove it."
        require(sizes.kv_heads == sizes.heads, "kv_heads", message)
    for name in SCALING_KEYS:
        scaling, pairs = getattr(sizes, name), -(-width // 2)
        if scaling and scaling.kind == "longrope":
            message = f"needs {pairs} factors, one for each pair of rotated values."
            for factors in LONGROPE_KEYS:
                require(len(getattr(scaling, factors) or ()) == pairs, f"{name}.{factors}", message)
        if scaling and scaling.kind == "yarn":
            theta = getattr(sizes, name.replace("scaling", "theta"))
            require(theta > 1, name, "YaRN needs a rotary base above 1.")
