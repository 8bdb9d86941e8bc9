"""The few constants that belong to a site, and their fit to its measured steps."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, isclose
from typing import NamedTuple

import numpy as np

from pipesim.calibration.fitting import FitProblem, Prior, rounded
from pipesim.calibration.kernel_fit import Constants
from pipesim.cost.layers import LayerCosts
from pipesim.cost.stages import StageCosts
from pipesim.hardware.cluster import Cluster
from pipesim.hardware.device import Device
from pipesim.ops.tensors import Array
from pipesim.simulation.setup import Setup


class SiteFactor(NamedTuple):
    """One way in which sites differ: a factor on the speed of some parts of a device."""

    constants: tuple[str, ...]
    """Each is a time, or else a share that cannot pass 1."""
    spread: float
    """Of the factor's logarithm, from one site to the next."""


_MEMORY = ("memory_efficiency", "reduction_efficiency", "scores_efficiency")
_TRAFFIC = ("link_efficiency", "network_efficiency")
_FACTORS = (
    SiteFactor(("matmul_efficiency", "flash_efficiency", *_MEMORY, *_TRAFFIC, "launch_s"), 0.1),
    SiteFactor(("matmul_efficiency",), 0.06),
    SiteFactor(("sustained_clock",), 0.08),
    SiteFactor(("flash_efficiency",), 0.25),
    SiteFactor(_MEMORY, 0.3),
    SiteFactor(("launch_s",), 0.4),
    SiteFactor(("link_efficiency",), 0.3),
    SiteFactor(("network_efficiency",), 0.5),
)
_STALLS_S = {"block_s": 5e-4, "step_s": 0.03}
"""Times that only add, each with a likely length. They do not grow with the runs, since a stall
that was inferred from a large model's step would swamp a small one's."""
_LIKELY_STALL = 0.05
"""At most, as a share of a step."""
_USUAL_MISS = 0.15
"""A site that is further than this from its preset has wider priors, in proportion."""
_RUN_ERROR = 0.03
"""How far one run may be from its site's rule."""
_ROUNDS = 8


def costs_on(setup: Setup, device: Device | None = None) -> StageCosts:
    """The same stages, costed anew: on that device, or on their own."""
    assert setup.graph
    cluster = Cluster.of(setup.job)
    if device:
        cluster = replace(cluster, devices=(device,) * len(cluster.devices))
    return StageCosts(LayerCosts(setup.job, setup.graph, cluster), setup.partition)


def step_time_s(setup: Setup, costs: StageCosts) -> float:
    return Setup.of(replace(setup.layout, costs=costs), setup.schedule).program.run().makespan_s


class SiteFit:
    """A device's constants as a vector: each factor, and then each stall's length."""

    def __init__(self, device: Device, setups: Sequence[Setup], measured_s: Array):
        self._device, self._setups, self._measured_s = device, setups, measured_s
        self._known_s: dict[bytes, Array] = {}

    def fit(self) -> Constants:
        """The constants that moved."""
        weights = np.full(len(self._setups), 1 / _RUN_ERROR)
        values = FitProblem(self.priors(), self._measured_s, weights).solve(
            self.predicted_s, _ROUNDS
        )
        before = vars(self._device.tuning)
        return {
            name: rounded(value)
            for name, value in self._constants(values).items()
            if not isclose(value, before[name], rel_tol=0.002, abs_tol=1e-8)
        }

    def priors(self) -> list[Prior]:
        unchanged_s = self.predicted_s(np.repeat([1.0, 0.0], [len(_FACTORS), len(_STALLS_S)]))
        miss = abs(np.log(unchanged_s / self._measured_s).mean())
        widening, tuning = max(1, miss / _USUAL_MISS), vars(self._device.tuning)
        priors = [
            Prior(1, widening * spread, inf if first.endswith("_s") else 1 / tuning[first])
            for (first, *_), spread in _FACTORS
        ]
        counts = {"block_s": np.array(list(map(_blocks_run, self._setups))), "step_s": 1}
        for name, likely_s in _STALLS_S.items():
            shortest_s = float(np.min(self._measured_s / counts[name]))
            priors.append(Prior(0, min(likely_s, _LIKELY_STALL * shortest_s)))
        return priors

    def predicted_s(self, values: Array) -> Array:
        if (key := values.tobytes()) not in self._known_s:
            device = self._device.tuned(self._constants(values))
            times_s = [step_time_s(each, costs_on(each, device)) for each in self._setups]
            self._known_s[key] = np.array(times_s)
        return self._known_s[key]

    def _constants(self, values: Array) -> Constants:
        tuning, found = vars(self._device.tuning), dict[str, float]()
        for (names, _), factor in zip(_FACTORS, values.tolist(), strict=False):
            for name in names:
                value = found.get(name, tuning[name])
                found[name] = value / factor if name.endswith("_s") else value * factor
        found |= {name: min(1, value) for name, value in found.items() if not name.endswith("_s")}
        stalls_s = zip(_STALLS_S, values[len(_FACTORS) :].tolist(), strict=True)
        return found | {name: tuning[name] + time_s for name, time_s in stalls_s}


def _blocks_run(setup: Setup) -> float:
    """By one device in a step."""
    assert setup.graph
    blocks = sum(layer.is_block for layer in setup.graph.layers)
    return max(1, blocks * setup.job.step_micro_batches / setup.job.pipeline_ranks)
