"""The few constants that belong to a site, and their fit to its measured steps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations
from math import inf, isclose, log
from typing import NamedTuple

import numpy as np

from pipesim.calibration.fitting import FitProblem, Prior, Response, rounded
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
    far_spread: float
    """The same among the few sites that are far from their preset for this very reason."""


class Stall(NamedTuple):
    """A time that only adds. Its likely lengths do not grow with the runs, since a stall that was
    inferred from a large model's step would swamp a small one's."""

    likely_s: float
    far_s: float


_MEMORY = ("memory_efficiency", "reduction_efficiency", "scores_efficiency")
_TRAFFIC = ("link_efficiency", "network_efficiency")
_EVERYTHING = ("matmul_efficiency", "flash_efficiency", *_MEMORY, *_TRAFFIC, "launch_s")
_FACTORS = (
    SiteFactor(_EVERYTHING, 0.05, 0.25),
    SiteFactor(("matmul_efficiency",), 0.06, 0.2),
    SiteFactor(("sustained_clock",), 0.05, 0.3),
    SiteFactor(("flash_efficiency",), 0.12, 0.5),
    SiteFactor(_MEMORY, 0.25, 0.5),
    SiteFactor(("launch_s",), 0.25, 1),
    SiteFactor(("link_efficiency",), 0.2, 1),
    SiteFactor(("network_efficiency",), 0.3, 1),
)
_STALLS = {"block_s": Stall(2e-4, 2e-3), "step_s": Stall(0.005, 0.06)}
_LONGEST_STALL = 0.25
"""The largest share of a step that a stall's prior may cover."""
_ODDS_OF_FAR = 0.2
"""The prior odds that any one cause puts a site far from its preset."""
_MOST_FAR = 2
"""How many causes may get a wide prior together."""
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
        """A site that is far from its preset mostly has one cause, or two. Spreading the miss over
        all would fit its runs as well, but not its next. So only the likeliest get wide priors."""
        unchanged = np.repeat([1.0, 0.0], [len(_FACTORS), len(_STALLS)])
        unchanged_s = self.predicted_s(unchanged)
        usual, far = self._usual_and_far(abs(np.log(unchanged_s / self._measured_s).mean()))
        response = Response.of(self.predicted_s, usual, unchanged)
        slopes = (response.direct - response.inverse) / self._measured_s[:, None]
        misses = 1 - unchanged_s / self._measured_s

        def with_far(causes: tuple[int, ...]) -> list[Prior]:
            return [far[n] if n in causes else each for n, each in enumerate(usual)]

        def log_odds(causes: tuple[int, ...]) -> float:
            return len(causes) * log(_ODDS_OF_FAR) + _log_evidence(with_far(causes), slopes, misses)

        # Stalls only add, so they cannot be why a site is fast.
        suspects = range(len(usual) if misses.mean() > 0 else len(_FACTORS))
        sets = (combinations(suspects, size) for size in range(_MOST_FAR + 1))
        return with_far(max(chain.from_iterable(sets), key=log_odds))

    def _usual_and_far(self, mean_miss: float) -> tuple[list[Prior], list[Prior]]:
        tuning, usual, far = vars(self._device.tuning), [], []
        for names, spread, far_spread in _FACTORS:
            ceiling = inf if names[0].endswith("_s") else 1 / tuning[names[0]]
            least = mean_miss if names is _EVERYTHING else 0  # so that any site can be reached
            usual.append(Prior(1, spread, ceiling))
            far.append(Prior(1, max(far_spread, least), ceiling))
        counts = {"block_s": np.array(list(map(_blocks_run, self._setups))), "step_s": 1}
        for name, (likely_s, far_s) in _STALLS.items():
            longest_s = _LONGEST_STALL * float(np.min(self._measured_s / counts[name]))
            share = min(1, longest_s / far_s)
            usual.append(Prior(0, share * likely_s))
            far.append(Prior(0, share * far_s))
        return usual, far

    def predicted_s(self, values: Array) -> Array:
        if (key := values.tobytes()) not in self._known_s:
            device = self._device.tuned(self._constants(values))
            times_s = [step_time_s(each, costs_on(each, device)) for each in self._setups]
            self._known_s[key] = np.array(times_s)
        return self._known_s[key]

    def _constants(self, values: Array) -> Constants:
        tuning, found = vars(self._device.tuning), dict[str, float]()
        for (names, *_), factor in zip(_FACTORS, values.tolist(), strict=False):
            for name in names:
                value = found.get(name, tuning[name])
                found[name] = value / factor if name.endswith("_s") else value * factor
        found |= {name: min(1, value) for name, value in found.items() if not name.endswith("_s")}
        stalls_s = zip(_STALLS, values[len(_FACTORS) :].tolist(), strict=True)
        return found | {name: tuning[name] + time_s for name, time_s in stalls_s}


def _log_evidence(priors: Sequence[Prior], slopes: Array, misses: Array) -> float:
    """How likely the priors make these relative misses, were times linear in the constants."""
    effects = slopes * [each.spread for each in priors]
    covariance = effects @ effects.T + _RUN_ERROR**2 * np.eye(len(misses))
    pulls = np.linalg.solve(covariance, misses)
    return -float(misses @ pulls + np.linalg.slogdet(covariance)[1]) / 2


def _blocks_run(setup: Setup) -> float:
    """How many times one device runs a block in a step."""
    assert setup.graph
    blocks = sum(layer.is_block for layer in setup.graph.layers)
    return max(1, blocks * setup.job.step_micro_batches / setup.job.pipeline_ranks)
