"""What one operator launches and saves. A framework's rules start from the operator's own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import Kernel, Op, Saved
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.matmul import Linear
from pipesim.ops.tensors import Spec


class Site(NamedTuple):
    """An operator where it stands in a layer."""

    op: Op
    operands: Sequence[Spec]
    output: Spec
    of_inputs: Sequence[bool]
    of_weights: Sequence[bool]
    """For each operand, whether that half of the backward pass works out its gradient."""
    readers: Sequence[Op] = ()
    source: Op | None = None
    """What made its first operand, unless that is an input of the layer."""


class Work(NamedTuple):
    forward: Sequence[Kernel] = ()
    input_grad: Sequence[Kernel] = ()
    weight_grad: Sequence[Kernel] = ()
    saved: Saved = Saved()
    forward_scratch_bytes: int = 0
    backward_scratch_bytes: int = 0
    """Beyond the results of each pass. Negative where a result takes an operand's place."""
    is_rebuilt: bool = False
    """The output is computed again in backward, so the first operand is saved in its place."""


Rule = Callable[[Site, Work], Work]

PER_EXPERT, HOST_SYNC = "per_expert", "host_sync"
"""Kinds that mark overheads and do no work. The first entry of their shape counts experts."""


def own_work(site: Site) -> Work:
    """Fully fused, as the operator describes itself."""
    op, operands, output = site[:3]
    of_inputs, of_weights = (
        op.gradient_kernels(operands, output, wanted) if any(wanted) else []
        for wanted in (site.of_inputs, site.of_weights)
    )
    if isinstance(op, Linear | GroupedLinear):  # this matmul runs down the columns of both operands
        of_weights = [
            each._replace(kind="matmul_transposed") if each.kind == "matmul" else each
            for each in of_weights
        ]
    wanted = [*map(any, zip(site.of_inputs, site.of_weights, strict=True))]
    saved = op.saved_for_gradients(operands, output, wanted)
    return Work(op.kernels(operands, output), of_inputs, of_weights, saved)


def memory_bound(kind: str, over: Spec, *passes: float) -> list[Kernel]:
    """A kernel for each entry of `passes`, which reads and writes that many such tensors.

    A fill or a sum is 1, `x * 2` is 2, and `x * y` is 3.
    """
    return [Kernel(kind, over.elements, each * over.size_bytes, over.dtype) for each in passes]


def per_expert(experts: int) -> list[Kernel]:
    """Marks a kernel that is really launched once for each expert, from within one call."""
    return [Kernel(PER_EXPERT, 0, 0, "fp32", (experts - 1,))] if experts > 1 else []


def in_fp32(spec: Spec) -> Spec:
    return spec if ITEM_BYTES[spec.dtype] >= 4 else Spec(spec.shape, "fp32")


def casts(narrow: Spec) -> tuple[list[Kernel], list[Kernel]]:
    """To fp32, and back. A tensor that is that wide already needs neither."""
    if in_fp32(narrow) is narrow:
        return [], []
    return memory_bound("strided", narrow, 3), memory_bound("elementwise", narrow, 3)
