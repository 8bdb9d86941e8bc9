"""What one layer saves for its backward pass, and how high memory rises while it runs."""

from typing import NamedTuple

from pipesim.cost.lowering import Lowered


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


def footprint(lowered: Lowered, recomputes: bool) -> LayerMemory:
    body, specs = lowered.body, lowered.specs
    savers = _first_savers(lowered)
    inner = savers.keys() - {*body.inputs, *body.outputs}
    inner_bytes = sum(specs[name].size_bytes for name in inner)
    inner_bytes += sum(work.saved.extra_bytes for work in lowered.work.values())
    rise_bytes = _backward_rise(lowered, savers)
    if recomputes:
        rise_bytes = max(rise_bytes + inner_bytes, _forward_peak(lowered, savers))
        only_inputs = (True,) * len(body.inputs), (False,) * len(body.outputs)
        return LayerMemory(0, *only_inputs, _forward_peak(lowered), rise_bytes)
    saves_inputs = tuple(name in savers for name in body.inputs)
    saves_outputs = tuple(name in savers for name in body.outputs)
    peak_bytes = _forward_peak(lowered, savers)
    return LayerMemory(inner_bytes, saves_inputs, saves_outputs, peak_bytes, rise_bytes)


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


def _forward_peak(lowered: Lowered, savers: dict[str, str] | None = None) -> int:
    nodes, specs = lowered.body.nodes, lowered.specs
    last_reader = {name: node.name for node in nodes for name in node.operands}
    lasting = {*(savers or ()), *lowered.body.outputs}
    live_bytes = peak_bytes = 0
    for name, _, operands in nodes:
        work = lowered.work[name]
        live_bytes += specs[name].size_bytes + (work.saved.extra_bytes if savers else 0)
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
