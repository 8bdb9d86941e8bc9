"""Linear layers and norms, each with its weights."""

from dataclasses import replace
from typing import Any

from pipesim.model.building import BodyBuilder
from pipesim.model.families import FAMILIES
from pipesim.model.families.blocks import Sizes
from pipesim.model.initializers import ones, zeros
from pipesim.model.styles import Style
from pipesim.ops.matmul import Linear


def linear(
    body: BodyBuilder,
    name: str,
    x: str,
    shape: tuple[int, int],
    bias: bool,
    style: Style | None = None,
) -> str:
    weights = [body.weight(f"{name}.weight", *shape)]
    if bias:
        weights.append(body.weight(f"{name}.bias", shape[0]))
    return body.add(name, Linear(), x, *weights, style=style)


def norm(
    body: BodyBuilder,
    prefix: str,
    x: str,
    sizes: Sizes,
    width: int = 0,
    style: Style | None = None,
    **settings: Any,
) -> str:
    """The family's norm, by default over the residual stream. `settings` are the operator's."""
    family, width = FAMILIES[sizes.family], width or sizes.hidden
    op = replace(family.norm(sizes.norm_epsilon, family.zero_centered_norms), **settings)
    initialize = zeros if op.zero_centered else ones
    weights = [body.weight(f"{prefix}weight", width, initialize=initialize)]
    if op.centres:
        weights.append(body.weight(f"{prefix}bias", width))
    return body.add(prefix.removesuffix(".") or "norm", op, x, *weights, style=style)
