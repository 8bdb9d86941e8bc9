"""What an operator must define.

Weights are operands like any other. One `backward` therefore serves both halves of a split
backward pass: asked for the activations it is the input gradient, and asked for the weights it is
the weight gradient.
"""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.ops.tensors import Array, Gradient, Spec

Wanted = Sequence[bool]
"""For each operand, whether its gradient is asked for."""

Gradients = Sequence[Gradient | None]


class ShapeError(ValueError):
    """The operands do not suit the operator. The graph adds the layer's name."""


class Kernel(NamedTuple):
    """One launch on a device. `kind` says which of the device's rates bounds it."""

    kind: str
    flops: float
    moved_bytes: float
    dtype: str
    shape: tuple[int, ...] = ()
    """`matmul`: batch, m, n, k. `attention`: batch, heads, seq, head width. Else: rows, width."""
    axis: str | None = None
    """Of the mesh, for a collective. Its `moved_bytes` is the size of the whole tensor."""


class Saved(NamedTuple):
    """What must stay in memory between an operator's forward and its backward."""

    operands: tuple[int, ...] = ()
    output: bool = False
    extra_bytes: int = 0


class Split(NamedTuple):
    """A dimension of which each rank along one axis of the mesh has an equal run."""

    axis: str
    ranks: int
    dim: int


class Crop(NamedTuple):
    """A dimension of which an operator is given only some entries."""

    dim: int
    length: int
    """Of the whole."""
    indices: Array


class Context(NamedTuple):
    """Where in a run an operator stands. Nothing in it depends on the stages or the schedule."""

    training: bool = False
    seed: int = 0
    step: int = 0
    first_sample: int = 0
    coordinate: Mapping[str, int] = {}
    """The device's place along each axis of the mesh."""
    site: str = ""
    """The layer and the node, for an operator that is random."""
    close_calls: list[tuple[Array, Array]] | None = None
    """Logits for which rounding could decide a token's experts, each with the choice first made.
    Runs that share this list cannot differ by such a token."""
    crops: tuple[Crop, ...] = ()
    """For a context-parallel rank, which of a sample's tokens it has."""

    def positions(self, seq: int) -> Array:
        """In its sample, of each token of a [batch, seq, width] tensor."""
        return self.crops[0].indices if self.crops else np.arange(seq)

    def keep_mask(self, shape: Sequence[int], rate: float, splits: Sequence[Split] = ()) -> Array:
        """A dropout mask in which each sample has its own random stream.

        A rank takes its part of the whole tensor's mask, so that sharding changes no result.
        """
        stream = (self.seed, self.step, zlib.crc32(self.site.encode()))
        if not (splits or self.crops):
            return _draw_mask(stream, self.first_sample, tuple(shape), rate)
        whole, own = list(shape), [slice(None)] * len(shape)
        for axis, ranks, dim in splits:
            whole[dim] *= ranks
            start = self.coordinate[axis] * shape[dim]
            own[dim] = slice(start, start + shape[dim])
        for crop in self.crops:
            whole[crop.dim] = crop.length
        mask = _draw_shared_mask(stream, self.first_sample, tuple(whole), rate)
        for crop in self.crops:
            mask = mask.take(crop.indices, crop.dim)
        return mask[tuple(own)]


def _draw_mask(stream: tuple[int, ...], first: int, shape: tuple[int, ...], rate: float) -> Array:
    mask = np.empty(shape, bool)
    draw = _draw_small_sample if mask[0].size <= _SMALL_SAMPLE else _draw_sample
    for row in range(shape[0]):
        mask[row] = draw((*stream, first + row), shape[1:], rate)
    return mask


def _draw_sample(stream: tuple[int, ...], shape: tuple[int, ...], rate: float) -> Array:
    return np.random.default_rng(stream).random(shape, np.float32) >= rate


_SMALL_SAMPLE = 256
_draw_small_sample = lru_cache(maxsize=2**13)(_draw_sample)
"""Seeding takes longer than drawing these, and the reference and each pass ask for the same."""
_draw_shared_mask = lru_cache(maxsize=1)(_draw_mask)
"""The ranks of a group ask for it one after another."""


def streaming(kind: str, flops: float, *tensors: Spec) -> Kernel:
    """A kernel that reads or writes each of these tensors once. The first gives its shape."""
    first = tensors[0]
    moved_bytes = sum(tensor.size_bytes for tensor in tensors)
    return Kernel(kind, flops, moved_bytes, first.dtype, (first.rows, *first.shape[-1:]))


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def require_floats(x: Spec) -> None:
    require(x.is_float, f"it needs values, but its input is {x}")


@dataclass(frozen=True)
class Op(ABC):
    """An operator's settings. It holds no state, and never writes to an array that it is given.

    A subclass with settings of its own is a frozen dataclass too.
    """

    @property
    def kind(self) -> "type[Op]":
        """Whose name and kernel rules it has. A sharded operator has those of the plain one."""
        return type(self)

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.kind.__name__).lower()

    @property
    def is_random(self) -> bool:
        """Whether it draws a mask, for which it needs `Context.site`."""
        return False

    @property
    def is_module_call(self) -> bool:
        """Whether the host enters a submodule for it, beyond launching its kernels."""
        return True

    @property
    def is_rounded(self) -> bool:
        """Whether a run in a 16-bit format rounds its results. Traced code may stay in fp32."""
        return True

    @abstractmethod
    def output(self, *operands: Spec) -> Spec:
        """The result's shape and format. Raises ShapeError."""

    @abstractmethod
    def forward(self, context: Context, *operands: Any) -> tuple[Any, Any]:
        """The result, and whatever `backward` will need."""

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        """The gradient of each wanted operand. A forward-only operator leaves this out."""
        raise NotImplementedError(f"{self.name} is forward-only")

    @property
    def differentiable(self) -> bool:
        return type(self).backward is not Op.backward

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        """The forward pass when fully fused. By default, one pass over memory."""
        return [streaming("elementwise", output.elements, output, *operands)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        """The kernels of `backward`. By default, one pass over memory for each wanted operand."""
        saved = self.saved_for_backward(operands, output)
        reread = [operands[index] for index in saved.operands][:1] + [output] * saved.output
        return [
            streaming("elementwise", 2 * output.elements, output, operand, *reread)
            for operand, is_wanted in zip(operands, wanted, strict=True)
            if is_wanted
        ]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved()

    def saved_for_gradients(self, operands: Sequence[Spec], output: Spec, wanted: Wanted) -> Saved:
        """Where only some operands need a gradient, autograd may save less."""
        return self.saved_for_backward(operands, output)

    def sparse_gradient_rows(self, operands: Sequence[Spec]) -> int | None:
        """How many rows of its second operand get a gradient, repeats included. None for all."""
        return None
