"""How a weight that no checkpoint gives starts out."""

from collections.abc import Callable

import numpy as np

from pipesim.ops.tensors import Array

Initializer = Callable[["np.random.Generator", tuple[int, ...]], Array]


def normal(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    values = generator.standard_normal(shape, np.float32)
    values *= 0.02
    return values


def ones(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    return np.ones(shape, np.float32)


def zeros(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, np.float32)
