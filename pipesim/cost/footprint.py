"""What one layer keeps for its backward pass, and how high memory rises while it runs."""

from typing import NamedTuple

from pipesim.cost.lowering import Lowered


class LayerMemory(NamedTuple):
    inner_bytes: int
    """What it keeps, apart from its inputs and its outputs, which its neighbours may keep too."""
    keeps_inputs: tuple[bool, ...]
    keeps_outputs: tuple[bool, ...]
    forward_peak_bytes: int
    """The most that forward has allocated at once."""
    backward_rise_bytes: int
    """The most that backward holds beyond what was kept."""

    def of_chunk(self, keeps_inputs: bool) -> "LayerMemory":
        """A chunk's backward follows its forward at once, so what it would keep is temporary."""
        kept = tuple(each and keeps_inputs for each in self.keeps_inputs)
        rise_bytes = self.backward_rise_bytes + self.inner_bytes
        return LayerMemory(0, kept, (False,), self.forward_peak_bytes, rise_bytes)


def footprint(lowered: Lowered, recomputes: bool) -> LayerMemory:
    body, specs = lowered.body, lowered.specs
    keepers = _first_keepers(lowered)
    inner = keepers.keys() - {*body.inputs, *body.outputs}
    inner_bytes = sum(specs[name].size_bytes for name in inner)
    inner_bytes += sum(work.kept.extra_bytes for work in lowered.work.values())
    rise_bytes = _backward_rise(lowered, keepers)
    if recomputes:
        rise_bytes = max(rise_bytes + inner_bytes, _forward_peak(lowered, keepers))
        only_inputs = (True,) * len(body.inputs), (False,) * len(body.outputs)
        return LayerMemory(0, *only_inputs, _forward_peak(lowered), rise_bytes)
    keeps_inputs = tuple(name in keepers for name in body.inputs)
    keeps_outputs = tuple(name in keepers for name in body.outputs)
    peak_bytes = _forward_peak(lowered, keepers)
    return LayerMemory(inner_bytes, keeps_inputs, keeps_outputs, peak_bytes, rise_bytes)


def _first_keepers(lowered: Lowered) -> dict[str, str]:
    """For each kept tensor, the first node that keeps it, whose backward is the last to need it."""
    stands_for: dict[str, str] = {}
    keepers: dict[str, str] = {}
    for name, _, operands in lowered.body.nodes:
        work = lowered.work[name]
        if work.is_rebuilt:
            stands_for[name] = stands_for.get(operands[0], operands[0])
        for each in [operands[index] for index in work.kept.operands] + [name] * work.kept.output:
            if each not in lowered.body.weights:
                keepers.setdefault(stands_for.get(each, each), name)
    return keepers


def _forward_peak(lowered: Lowered, keepers: dict[str, str] | None = None) -> int:
    nodes, specs = lowered.body.nodes, lowered.specs
    last_reader = {name: node.name for node in nodes for name in node.operands}
    lasting = {*(keepers or ()), *lowered.body.outputs}
    live_bytes = peak_bytes = 0
    for name, _, operands in nodes:
        work = lowered.work[name]
        live_bytes += specs[name].size_bytes + (work.kept.extra_bytes if keepers else 0)
        peak_bytes = max(peak_bytes, live_bytes + work.forward_scratch_bytes)
        for each in set(operands):
            if each in lowered.work and last_reader[each] == name and each not in lasting:
                live_bytes -= specs[each].size_bytes
    return peak_bytes


def _backward_rise(lowered: Lowered, keepers: dict[str, str]) -> int:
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
        done = [each for each, keeper in keepers.items() if keeper == name and each in lowered.work]
        live_bytes -= work.kept.extra_bytes + sum(specs[each].size_bytes for each in (name, *done))
    return peak_bytes
