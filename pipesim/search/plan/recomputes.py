"""Which of Megatron's `recompute_modules` to try.

Six modules make 63 sets. They are put in order of the memory that each frees for a second that it
adds, and only the first, the first two, and so on are tried.
"""

from collections.abc import Callable
from typing import get_args

from pipesim.ops.tensors import Array
from pipesim.scenario.training import RecomputedModule
from pipesim.search.plan.bounds.floors import SAVED
from pipesim.search.plan.candidates import RecomputeChoice
from pipesim.search.plan.space import Space

_SELECTIVE = RecomputeChoice("selective")
_LEAST_FREED = 0.02
"""A module that frees less than this share of the activations is not worth a step of its own."""


def recomputes(
    space: Space, whole_model: Callable[[RecomputeChoice], Array | None]
) -> list[RecomputeChoice]:
    """The quickest first. `whole_model` gives the rows of `Floors.passes`, summed over layers."""
    policies = space.jobs.policies
    framework = space.jobs.framework
    is_open = _SELECTIVE in policies[1:] and (framework.is_ideal or framework.recomputes_modules)
    if not (is_open and space.graph and space.graph.transformer):
        return policies
    if (plain := whole_model(policies[0])) is None:
        return policies

    seconds_per_byte = {}
    for module in get_args(RecomputedModule):
        alone = RecomputeChoice("selective", (module,))
        if space.jobs.has(alone) and (costs := whole_model(alone)) is not None:
            freed_bytes = plain[SAVED] - costs[SAVED]
            if freed_bytes > _LEAST_FREED * plain[SAVED]:
                seconds_per_byte[module] = (costs - plain)[:SAVED].sum() / freed_bytes
    ladder, modules = [], tuple[str, ...]()
    for module in sorted(seconds_per_byte, key=seconds_per_byte.__getitem__):
        if space.jobs.has(RecomputeChoice("selective", (*modules, module))):
            modules = (*modules, module)
            ladder += [RecomputeChoice("selective", modules)] * (modules != ("core_attn",))
    return [*policies[:2], *ladder, *policies[2:]]
