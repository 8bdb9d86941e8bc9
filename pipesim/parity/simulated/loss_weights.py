"""How much each target and each round counted, where a step's loss or its gradient is wrong."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from pipesim.numerics.gradients import Accumulator
from pipesim.numerics.hooks import LossTerm, Place
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.ops.tensors import Array, Gradient, dense
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.measures import relative_error

_EXACT = 1e-9
"""The targets' weights are in fp64, so the slightest padding shows."""
_MOST_VALUES = 2**14
"""Of a weight whose gradient is kept for each round."""


class TargetWeights:
    """For one loss: what the summed loss of each micro-batch, or of each shard of one, counted."""

    def __init__(self) -> None:
        self._scores: dict[tuple[int, int, int], LossTerm] = {}

    def add(self, place: Place, score: LossTerm) -> None:
        self._scores[place.replica, place.micro_batch, score.shard] = score

    @property
    def unevenness(self) -> float:
        """In a right run, every target has the same weight."""
        shares = [score.share for score in self._scores.values() if score.targets]
        return float(np.std(shares) / np.mean(shares)) if shares else 0.0

    def as_auxiliary(self) -> Diagnosis | None:
        """For a balancing loss. However small its weight, its shares must add up to one."""
        total = sum(score.targets * score.share for score in self._scores.values())
        if math.isclose(total, 1, rel_tol=_EXACT):
            return None
        count = 1 + max(micro_batch for _, micro_batch, _ in self._scores)
        evidence = (
            f"The balancing loss counts {total:.4g} times, and there are {count} micro-batches."
        )
        return Diagnosis(Cause.AUX_LOSS_SCALED, evidence)

    def diagnosis(self) -> Diagnosis | None:
        """None unless the weights are wrong in a known way."""
        for (_, micro_batch, _), score in self._scores.items():
            if not (score.targets or math.isfinite(score.share)):
                evidence = f"A loss in micro-batch {micro_batch} has no targets to divide by."
                return Diagnosis(Cause.NOT_FINITE, evidence)
        keys = sorted(self._scores)
        shape = -1, 1 + max(shard for *_, shard in keys)
        counts, shares = (
            np.reshape([self._scores[key][field] for key in keys], shape) for field in (0, 1)
        )
        # Each has a row for each micro-batch and a column for each shard.
        in_batch = counts.sum(axis=1, keepdims=True)
        found, shards = counts * shares, counts.shape[1]
        by_target, by_batch = in_batch / max(1, counts.sum()), (in_batch > 0) / len(counts)

        def fits(batch_weights: Array, within_batch: Array) -> bool:
            return np.allclose(found, batch_weights * within_batch, rtol=_EXACT, atol=0)

        as_targets, equally = counts / np.maximum(1, in_batch), (counts > 0) / shards
        if fits(by_target, as_targets):
            return None
        if fits(by_batch, as_targets):
            return _equal_weights("Micro-batches", in_batch)
        if fits(by_target, equally) or fits(by_batch, equally):
            widest = counts[np.ptp(counts, axis=1).argmax()]
            return _equal_weights("The context shards of one micro-batch", widest)
        return None


def _equal_weights(parts: str, counts: Array) -> Diagnosis:
    spread = f"from {counts.min()} to {counts.max()} targets"
    return Diagnosis(Cause.MEAN_OF_MEANS, f"{parts} have {spread}, yet each has the same weight.")


class _WeightByRound(NamedTuple):
    by_round: list[Gradient]
    """What each round's backward passes gave."""
    found: Gradient
    wanted: Gradient


class RoundGradients:
    """What each call of the schedule gave to a few small weights, before anything scaled it."""

    def __init__(self, run: PipelinedRun, shared: Collection[str]):
        """`shared` weights are left out, since each of their stages may scale them."""
        self._run, self._job, graph = run, run.setup.job, run.blueprint.sharded.whole
        self._names: set[str] = set()
        if self._job.batch.rounds > 1:
            trained = (graph.needs_gradient & graph.weights.keys()) - set(shared)
            sizes = {name: graph.weights[name].spec.elements for name in trained}
            most = max(_MOST_VALUES, min(sizes.values(), default=0))
            self._names = {name for name, size in sizes.items() if size <= most}
        self._sums: defaultdict[tuple[int, int], Accumulator] = defaultdict(Accumulator)

    def add(self, place: Place, weight: str, gradient: Gradient) -> None:
        if weight in self._names:
            self._sums[place.micro_batch // self._job.micro_batches, place.rank].add(
                weight, gradient
            )

    def diagnosis(self, wanted: Mapping[str, Gradient], tolerance: float) -> Diagnosis | None:
        """None unless the run's gradient weighs the rounds otherwise than the reference's does."""
        probes = [self._probe(name, wanted[name]) for name in sorted(self._names & wanted.keys())]
        if not probes:
            return None
        by_round = zip(*(probe.by_round for probe in probes), strict=True)
        rounds = {n: each for n, each in enumerate(map(_flat, by_round)) if each.any()}
        if len(rounds) < 2:
            return None
        matrix = np.transpose([*rounds.values()])
        _, found, expected = zip(*probes, strict=True)
        totals = np.transpose([_flat(found), _flat(expected)])
        if not (np.isfinite(matrix).all() and np.isfinite(totals).all()):
            return None
        factors = np.linalg.lstsq(matrix, totals)[0]
        if max(map(relative_error, (matrix @ factors).T, totals.T)) > tolerance:
            return None
        weights = factors[:, 0] / factors[:, 1]
        if np.ptp(weights) <= math.sqrt(tolerance) * abs(weights).max():
            return None
        listed = ", ".join(f"{round(weight, 6) + 0:.4g}" for weight in weights[-8:].tolist())
        return Diagnosis(
            Cause.SAMPLES_REWEIGHTED,
            f"From call to call of the schedule, the samples count {'..., ' * (len(weights) > 8)}"
            f"{listed} times as much as in the reference. Each call has "
            f"{self._job.micro_batches} micro-batches.",
        )

    def _probe(self, name: str, wanted: Gradient) -> _WeightByRound:
        layout = self._run.blueprint.gradient_layout(name)
        ranks = range(layout.mesh.world_size)
        by_round = [
            layout.full([self._sums[index, rank].totals[name] for rank in ranks])[0]
            for index in range(self._job.batch.rounds)
        ]
        held = (part for rank in self._run.ranks for part in rank.raw(name))
        return _WeightByRound(by_round, sum(map(dense, held), np.zeros(wanted.shape)), wanted)


def _flat(gradients: Iterable[Gradient]) -> Array:
    return np.concatenate([np.ravel(dense(each)) for each in gradients], dtype=np.float64)
