"""Forward-only convolution and pooling over [batch, channels, *space], in any number of axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipesim.ops.base import Context, Kernel, Op, require, streaming
from pipesim.ops.forward_only.rearranging import Pad
from pipesim.ops.forward_only.reductions import bounds
from pipesim.ops.matmul import matmul_kernel
from pipesim.ops.tensors import Array, Spec


class WindowAxis(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    overhang: int = 0
    """Room past the padding for a last, partial window. An average never counts it."""

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def stops(self, size: int) -> int:
        return (self.before + size + self.after + self.overhang - self.reach) // self.stride + 1

    def covered(self, stops: int) -> int:
        return (stops - 1) * self.stride + self.reach


Window = tuple[WindowAxis, ...]


def _stops(window: Window, shape: tuple[int, ...]) -> tuple[int, ...]:
    stops = tuple(span.stops(size) for span, size in zip(window, shape[2:], strict=True))
    require(min(stops) > 0, f"its window is larger than its input, {list(shape)}")
    return stops


def _padded(x: Array, window: Window, fill: float = 0) -> Array:
    widths = [(span.before, span.after + span.overhang) for span in window]
    return np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill) if np.any(widths) else x


def _taps(padded: Array, window: Window, writeable: bool = False) -> Array:
    """A view as [batch, channels, *taps, *stops]."""
    space = tuple(range(2, padded.ndim))
    view = sliding_window_view(padded, [each.reach for each in window], space, writeable=writeable)
    steps = [each.stride for each in window] + [each.dilation for each in window]
    view = view[tuple(slice(None, None, step) for step in (1, 1, *steps))]
    return np.moveaxis(view, range(padded.ndim, view.ndim), space)


def _each_tap(taps: Array, window: Window) -> Iterator[Array]:
    for tap in np.ndindex(*(span.taps for span in window)):
        yield taps[(slice(None), slice(None), *tap)]


@dataclass(frozen=True)
class Convolution(Op):
    """Operands: the input, filters as [out, in / groups, *taps] and, optionally, a bias."""

    window: Window
    groups: int = 1

    def output(self, *operands: Spec) -> Spec:
        x, filters = operands[:2]
        out_channels, per_group = filters.shape[:2]
        self._check(operands, per_group * self.groups, out_channels)
        return x.reshaped(x.shape[0], out_channels, *_stops(self.window, x.shape))

    def _check(self, operands: Sequence[Spec], in_channels: int, out_channels: int) -> None:
        x, filters, *bias = operands
        require(
            x.is_float
            and x.shape[1] == in_channels
            and filters.shape[0] % self.groups == 0
            and filters.shape[2:] == tuple(span.taps for span in self.window)
            and all(each.shape == (out_channels,) for each in bias),
            f"{', '.join(map(str, operands))} do not go together in {self.groups} group(s)",
        )

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, filters, *bias = operands
        result = self._convolve(x, filters)
        if bias:
            result += bias[0].reshape(-1, *[1] * len(self.window))
        return result, None

    def _convolve(self, x: Array, filters: Array) -> Array:
        """One product for each sample, since unfolding multiplies its size by the taps."""
        stops = _stops(self.window, x.shape)
        rows = filters.reshape(self.groups, len(filters) // self.groups, -1)
        result = np.empty((len(x), *rows.shape[:2], math.prod(stops)), np.result_type(x, filters))
        for taps, out in zip(_taps(_padded(x, self.window), self.window), result, strict=True):
            columns = np.ascontiguousarray(taps).reshape(self.groups, rows.shape[2], -1)
            np.matmul(rows, columns, out=out)
        return result.reshape(len(x), len(filters), *stops)

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self._product(output, operands, output)

    def _product(self, stops: Spec, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        """An implicit product: the arithmetic of the unfolded input, without its traffic."""
        channels, *filter_shape = operands[1].shape
        sizes = stops.elements // channels, channels // self.groups, math.prod(filter_shape)
        moved_bytes = sum(each.size_bytes for each in (*operands, output))
        return [matmul_kernel(self.groups, *sizes, output.dtype)._replace(moved_bytes=moved_bytes)]


class TransposedConvolution(Convolution):
    """Filters are [in, out / groups, *taps]. Padding is cut from the result, or added if < 0."""

    def _space(self, shape: tuple[int, ...]) -> list[int]:
        pairs = zip(self.window, shape[2:], strict=True)
        return [span.covered(size) - span.before - span.after for span, size in pairs]

    def output(self, *operands: Spec) -> Spec:
        x, filters = operands[:2]
        out_channels = filters.shape[1] * self.groups
        self._check(operands, filters.shape[0], out_channels)
        return x.reshaped(x.shape[0], out_channels, *self._space(x.shape))

    def _convolve(self, x: Array, filters: Array) -> Array:
        rows = filters.reshape(self.groups, len(filters) // self.groups, -1)
        parts = rows.mT @ x.reshape(len(x), *rows.shape[:2], -1)
        parts = parts.reshape(len(x), -1, *filters.shape[2:], *x.shape[2:])
        space = map(WindowAxis.covered, self.window, x.shape[2:])
        result = np.zeros((*parts.shape[:2], *space), parts.dtype)
        targets = _each_tap(_taps(result, self.window, writeable=True), self.window)
        for target, part in zip(targets, _each_tap(parts, self.window), strict=True):
            target += part
        widths = ((0, 0), (0, 0), *((-each.before, -each.after) for each in self.window))
        return Pad(widths).forward(Context(), result)[0]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self._product(operands[0], operands, output)


@dataclass(frozen=True)
class Pool(Op):
    function: Literal["max", "mean"]
    window: Window
    counts_padding: bool = False

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        return x.reshaped(*x.shape[:2], *_stops(self.window, x.shape))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        if self.function == "max":
            return self._over_taps(np.maximum, _padded(x, self.window, bounds(x)[0])), None
        counted = _padded(np.ones((1, 1, *x.shape[2:]), x.dtype), self.window)
        if self.counts_padding:
            counted[(..., *(slice(-each.overhang or None) for each in self.window))] = 1
        totals = self._over_taps(np.add, _padded(x, self.window))
        return totals / self._over_taps(np.add, counted), None

    def _over_taps(self, combine: np.ufunc, padded: Array) -> Array:
        first, *others = _each_tap(_taps(padded, self.window), self.window)
        result = first.copy()
        for tap in others:
            combine(result, tap, out=result)
        return result

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        flops = output.elements * math.prod(span.taps for span in self.window)
        return [streaming("elementwise", flops, output, *operands)]
