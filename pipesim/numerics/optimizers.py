"""SGD and AdamW with PyTorch's default settings, and clipping."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pipesim.numerics.gradients import add_into, add_to_rows, scaled
from pipesim.ops.tensors import Array, Gradient, RowSparse, map_values, stored_values
from pipesim.scenario.runtime import Runtime
from pipesim.scenario.training import Training


class AdamState(NamedTuple):
    steps: int
    mean: Gradient
    """The moments of a table are zero in the rows that never had a gradient, and leave them out."""
    square: Gradient


class WeightDecay(NamedTuple):
    rate: float
    spares_vectors: bool
    """Megatron never decays norms or biases."""

    def rate_for(self, weight: Array) -> float:
        return 0.0 if self.spares_vectors and weight.ndim == 1 else self.rate


@dataclass
class Sgd:
    lr: float
    decay: WeightDecay
    writes_tables: bool = False
    """Whether a row-sparse update changes the table itself, since a copy of one is costly."""
    state: dict[str, AdamState] = field(default_factory=dict)

    def updated(self, name: str, weight: Array, gradient: Gradient) -> Array:
        rate = self.decay.rate_for(weight)
        if not isinstance(gradient, RowSparse):
            result: Array = (gradient + rate * weight if rate else gradient) * -self.lr
            result += weight
            return result
        is_in_place = self.writes_tables and weight.flags.writeable and not rate
        result = weight if is_in_place else weight * (1 - self.lr * rate)
        add_to_rows(result, gradient.rows, gradient.values, -self.lr)
        return result


@dataclass
class AdamW:
    lr: float
    decay: WeightDecay
    state: dict[str, AdamState] = field(default_factory=dict)

    BETAS = (0.9, 0.999)
    EPSILON = 1e-8

    def updated(self, name: str, weight: Array, gradient: Gradient) -> Array:
        first, second = self.BETAS
        mean = scaled(gradient, 1 - first)
        square = map_values(gradient, lambda values: values * (1 - second) * values)
        steps = 1
        if earlier := self.state.get(name):
            steps += earlier.steps
            mean = add_into(mean, scaled(earlier.mean, first))
            square = add_into(square, scaled(earlier.square, second))
        self.state[name] = AdamState(steps, mean, square)
        step: Array = np.sqrt(stored_values(square))
        step /= math.sqrt(1 - second**steps)
        step += self.EPSILON
        np.divide(stored_values(mean), step, out=step)
        step *= -self.lr / (1 - first**steps)
        result: Array = weight * (1 - self.lr * self.decay.rate_for(weight))
        add_into(result, replace(mean, values=step) if isinstance(mean, RowSparse) else step)
        return result


Optimizer = Sgd | AdamW


def make_optimizer(training: Training, runtime: Runtime, writes_tables: bool = False) -> Optimizer:
    decay = WeightDecay(training.decay_rate, runtime.decayed_weights == "matrices")
    if training.optimizer == "sgd":
        return Sgd(training.lr, decay, writes_tables)
    return AdamW(training.lr, decay)


def updates_only_touched_rows(training: Training) -> bool:
    """Adam's moments and weight decay move every row of a table, with a gradient or without."""
    return training.optimizer == "sgd" and not training.decay_rate


def clip_factor(norm: float, threshold: float | None) -> float:
    return 1.0 if threshold is None else min(1.0, threshold / (norm + 1e-6))
