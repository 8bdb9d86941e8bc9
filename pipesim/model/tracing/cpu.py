"""How PyTorch's operators run in `verify`, for the stages and for the module itself."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipesim.model.tracing.calls import Tensor, aten, tensors_in
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array


class EagerMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against it would import the compiler."""
        return False


@contextmanager
def computing(precision: Any, context: Context | None = None) -> Iterator[None]:
    """Every float is in `precision`, whatever the code casts to, and on the CPU.

    A random draw depends only on the `context` and on its shape, so that no order of work changes
    it. Without a context, dropout drops nothing and other draws are constant.
    """
    with _default_dtype(precision), _Computing(precision, context):
        yield


@contextmanager
def fixed_host_draws() -> Iterator[Callable[[], bool]]:
    """Python's and NumPy's generators start alike each time. It gives whether either has drawn."""

    def position() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    python, numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    start = position()
    try:
        yield lambda: position() != start
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def widened(tensor: Tensor, precision: Any) -> Tensor:
    return tensor.to(_widened_type(tensor.dtype, precision))


def from_array(array: Array) -> Tensor:
    """It shares the array's memory where torch can."""
    array = np.asarray(array)
    is_shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_shareable else array.copy())


def to_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    array: Array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return array


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor = None, *_: Any, **__: Any) -> Tensor:
    """PyTorch's own takes only some formats and aligned widths, even on the meta device."""
    if offs is None:
        return a @ b
    if a.is_meta:
        groups = (len(offs),) if a.ndim == b.ndim else ()
        return a.new_empty((*groups, a.shape[-2], b.shape[-1]))
    runs = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, run] @ b[run] for run in runs])
    result = a.new_zeros((a.shape[-2], b.shape[-1]))
    for group, run in enumerate(runs):
        if a.ndim == 2:
            result[run] = a[run] @ b[group]
        else:
            result[:, run] = a[group] @ b[:, run]
    return result


@contextmanager
def _default_dtype(dtype: Any) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)


def _widened_type(dtype: Any, precision: Any) -> Any:
    if dtype.is_complex:
        return precision.to_complex()
    return precision if dtype.is_floating_point else dtype


def _on_cpu(setting: Any, precision: Any) -> Any:
    if isinstance(setting, torch.dtype):
        return _widened_type(setting, precision)
    return torch.device("cpu") if isinstance(setting, torch.device) else setting


class _Computing(EagerMode):
    def __init__(self, precision: Any, context: Context | None):
        super().__init__()
        self._precision, self._context = precision, context

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, precision = kwargs or {}, self._precision
        if op is aten._grouped_mm.default:
            return grouped_mm(*args, **kwargs)
        if op is aten.lift_fresh.default:
            return widened(args[0], precision)
        if op is aten.histc.default:  # code gives it integers off the CPU, which has no such kernel
            return op(args[0].to(precision), *args[1:], **kwargs).to(args[0].dtype)
        # The CPU's fused attention has the tag, but takes no dropout.
        is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if op is not aten.view.dtype:
            precision = torch.float64 if is_random else precision
            args = [_on_cpu(each, precision) for each in args]
            kwargs = {name: _on_cpu(each, precision) for name, each in kwargs.items()}
        return self._drawn(op, args, kwargs) if is_random else op(*args, **kwargs)

    def _drawn(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """In fp64 and in row order, so that neither the format nor the strides change the draw."""
        plain = [
            widened(each, torch.float64).contiguous() if torch.is_tensor(each) else each
            for each in args
        ]
        shapes = [tuple(each.shape) for each in tensors_in(args)] or args
        context = self._context
        place = context and (context.seed, context.step, context.first_sample)
        with torch.random.fork_rng([]), _default_dtype(torch.float64):
            torch.default_generator.manual_seed(zlib.crc32(repr((place, shapes)).encode()))
            results = [widened(each, self._precision) for each in tensors_in(op(*plain, **kwargs))]
        if self._context is None:
            results[0].fill_(1 if "bernoulli" in op.name() else 0.5)
        if op is aten.rrelu_with_noise.default:  # it keeps its slopes in its second argument
            args[1].copy_(plain[1])
        elif op._schema.is_mutable:
            return args[0].copy_(results[0])
        return results[0] if len(results) == 1 else tuple(results)
