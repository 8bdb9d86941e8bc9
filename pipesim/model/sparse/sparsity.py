"""Where the non-zeros of a random sparse matrix lie.

Row lengths are drawn apart from everything else, so that an estimate can count the non-zeros of
each micro-batch without making the data.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pipesim.ops.tensors import Array, Csr, csr

_LARGEST_URN = 10**9
"""NumPy's limit for drawing without replacement."""


@dataclass(frozen=True)
class Pattern(ABC):
    @abstractmethod
    def lengths(self, generator: Generator, rows: int, width: int) -> Array:
        """The non-zeros of each row."""

    @abstractmethod
    def columns(self, generator: Generator, lengths: Array, width: int) -> Array:
        """Row after row."""

    def values(self, generator: Generator, count: int) -> Array:
        return 1 - generator.random(count, np.float32)  # never zero

    def matrix(self, generator: Generator, lengths: Array, width: int) -> Csr:
        starts = row_starts(lengths)
        columns = self.columns(generator, lengths, width).astype(starts.dtype)
        return csr(self.values(generator, len(columns)), columns, starts, width)


@dataclass(frozen=True)
class Uniform(Pattern):
    """Distinct places, spread evenly over the whole matrix."""

    density: float

    def lengths(self, generator: Generator, rows: int, width: int) -> Array:
        total = nonzeros(rows, width, self.density)
        if rows * width < _LARGEST_URN:
            return generator.multivariate_hypergeometric(np.full(rows, width), total)
        return np.minimum(generator.multinomial(total, np.full(rows, 1 / rows)), width)

    def columns(self, generator: Generator, lengths: Array, width: int) -> Array:
        return np.concatenate([distinct(generator, length, width) for length in lengths])


@dataclass(frozen=True)
class PowerLaw(Pattern):
    """MXNet's: rows fill from the left to 2, 4, 8, ... entries until the non-zeros run out.

    The rows after that have one entry each.
    """

    density: float

    def lengths(self, generator: Generator, rows: int, width: int) -> Array:
        doubling = np.minimum(2 ** np.minimum(np.arange(1, rows + 1), width.bit_length()), width)
        spare = nonzeros(rows, width, self.density) - rows
        lengths: Array = 1 + np.diff(np.minimum(np.cumsum(doubling - 1), spare), prepend=0)
        return lengths

    def columns(self, generator: Generator, lengths: Array, width: int) -> Array:
        starts = row_starts(lengths)
        columns: Array = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
        return columns

    def values(self, generator: Generator, count: int) -> Array:
        return generator.uniform(1.001, 3, count).astype(np.float32)


@dataclass(frozen=True)
class Bags(Pattern):
    """Lookups: each sample names some rows of a table, perhaps one twice, each with a weight."""

    fewest: int
    most: int

    def lengths(self, generator: Generator, rows: int, width: int) -> Array:
        return generator.integers(self.fewest, self.most, rows, endpoint=True)

    def columns(self, generator: Generator, lengths: Array, width: int) -> Array:
        return generator.integers(width, size=int(lengths.sum()))


DISTRIBUTIONS: dict[str, Callable[[float], Pattern]] = {"uniform": Uniform, "powerlaw": PowerLaw}


def nonzeros(rows: int, width: int, density: float) -> int:
    """Rounded down, but not for a rounding error: 100 x 0.29 is 28.999999999999996."""
    return int(round(rows * width * density, 6))


def row_starts(lengths: Array) -> Array:
    starts = np.concatenate([[0], np.cumsum(lengths)])
    return starts.astype(np.int32) if starts[-1] < 2**31 else starts


def distinct(generator: Generator, count: int, high: int) -> Array:
    return np.sort(generator.choice(high, count, replace=False, shuffle=False))
