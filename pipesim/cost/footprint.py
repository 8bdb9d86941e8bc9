"""What one layer saves for its backward pass, and how high memory rises while it runs."""

from collections.abc import Set
from typing import NamedTuple

from pipesim.cost.lowering import Lowered
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.matmul import Linear


class LayerMemory(NamedTuple):
    inner_bytes: int
    """What it saves, apart from its inputs and its outputs, which its neighbours may save too."""
    saves_inputs: tuple[bool, ...]
    saves_outputs: tuple[bool, ...]
    forward_peak_bytes: int
    """The most that forward has allocated at once."""
    backward_rise_bytes: int
    """The most that backward holds beyond what was saved."""

    def of_chunk(self, saves_inputs: bool) -> "LayerMemory":
        """A chunk's backward follows its forward at once, so what it would save is temporary."""
        saved = tuple(each and saves_inputs for each in self.saves_inputs)
        rise_bytes = self.backward_rise_bytes + self.inner_bytes
        return LayerMemory(0, saved, (False,), self.forward_peak_bytes, rise_bytes)


def footprint(lowered: Lowered, dropped: Set[str] = frozenset()) -> LayerMemory:
    """The `dropped` nodes run again in backward, from operands that are kept in their place."""
    body, savers = lowered.body, _first_savers(lowered)
    inner_bytes = _inner_bytes(lowered, savers.keys())
    peak_bytes, rise_bytes = _forward_peak(lowered, savers.keys()), _backward_rise(lowered, savers)
    kept: Set[str] = savers.keys()
    if dropped:
        kept = (kept | _recompute_inputs(lowered, dropped)) - dropped
        dropped = dropped | _matmuls_reading(lowered, dropped)
        whole_bytes, inner_bytes = inner_bytes, _inner_bytes(lowered, kept, dropped)
        rise_bytes = max(rise_bytes + whole_bytes, peak_bytes) - inner_bytes
        peak_bytes = _forward_peak(lowered, kept, dropped)
    saves_inputs = tuple(name in kept for name in body.inputs)
    saves_outputs = tuple(name in kept for name in body.outputs)
    return LayerMemory(inner_bytes, saves_inputs, saves_outputs, peak_bytes, rise_bytes)


def _inner_bytes(lowered: Lowered, kept: Set[str], dropped: Set[str] = frozenset()) -> int:
    inner = kept - {*lowered.body.inputs, *lowered.body.outputs}
    extras = (work.saved.extra_bytes for name, work in lowered.work.items() if name not in dropped)
    return sum(lowered.specs[name].size_bytes for name in inner) + sum(extras)


def _recompute_inputs(lowered: Lowered, dropped: Set[str]) -> set[str]:
    body = lowered.body
    read = {each for node in body.nodes if node.name in dropped for each in node.operands}
    return read - body.weights.keys()


def _matmuls_reading(lowered: Lowered, dropped: Set[str]) -> set[str]:
    """A linear layer keeps no fp8 copy of an input that is computed again."""
    recomputed, matmuls = set(dropped), set()
    for name, op, operands in lowered.body.nodes:
        if operands and operands[0] in recomputed:
            if lowered.work[name].is_rebuilt:
                recomputed.add(name)
            elif isinstance(op, Linear | GroupedLinear):
                matmuls.add(name)
    return matmuls


def _first_savers(lowered: Lowered) -> dict[str, str]:
    """For each saved tensor, the first node to save it, whose backward is the last to need it."""
    stands_for: dict[str, str] = {}
    savers: dict[str, str] = {}
    for name, _, operands in lowered.body.nodes:
        work = lowered.work[name]
        if work.is_rebuilt:
            stands_for[name] = stands_for.get(operands[0], operands[0])
        for each in [operands[index] for index in work.saved.operands] + [name] * work.saved.output:
            if each not in lowered.body.weights:
                savers.setdefault(stands_for.get(each, each), name)
    return savers


def _forward_peak(lowered: Lowered, kept: Set[str], dropped: Set[str] = frozenset()) -> int:
    nodes, specs = lowered.body.nodes, lowered.specs
    last_reader = {name: node.name for node in nodes for name in node.operands}
    lasting = {*kept, *lowered.body.outputs}
    live_bytes = peak_bytes = 0
    for name, _, operands in nodes:
        work = lowered.work[name]
        live_bytes += specs[name].size_bytes + work.saved.extra_bytes * (name not in dropped)
        peak_bytes = max(peak_bytes, live_bytes + work.forward_scratch_bytes)
        for each in set(operands):
            if each in lowered.work and last_reader[each] == name and each not in lasting:
                live_bytes -= specs[each].size_bytes
    return peak_bytes


def _backward_rise(lowered: Lowered, savers: dict[str, str]) -> int:
    body, specs = lowered.body, lowered.specs
    gradients = {name for name in body.outputs if name in lowered.trained}
    live_bytes = peak_bytes = sum(specs[name].size_bytes for name in gradients)
    for name, _, operands in reversed(body.nodes):
        if name not in gradients:
            continue
        work = lowered.work[name]
        fresh = (lowered.trained & set(operands)) - gradients - body.weights.keys()
        gradients |= fresh
        live_bytes += sum(specs[each].size_bytes for each in fresh)
        peak_bytes = max(peak_bytes, live_bytes + work.backward_scratch_bytes)
        done = [each for each, saver in savers.items() if saver == name and each in lowered.work]
        live_bytes -= work.saved.extra_bytes + sum(specs[each].size_bytes for each in (name, *done))
    return peak_bytes
