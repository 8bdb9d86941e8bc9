"""Linear layers in fp8, as Transformer Engine and torchao run them.

All three matmuls of a layer take quantized operands and give 16-bit results:

    forward       cast x          y  = x  @ w
    input_grad    cast dy         dx = dy @ w
    weight_grad                   dw = dy @ x

Each cast is a pass over memory, which is why small layers gain far less than the rates promise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from pipesim.cost.kernel_rules.work import Site, Work, memory_bound, per_expert
from pipesim.cost.profiles import Profile
from pipesim.formats import SCALED_FP8
from pipesim.hardware.device import Device
from pipesim.hardware.quantization import quantized_matmul
from pipesim.job import Job
from pipesim.model.graph import Body, Graph, Layer
from pipesim.ops.attention import Attention
from pipesim.ops.base import Kernel, Op, Saved
from pipesim.ops.collectives import GatherFromSequenceRegion, ReduceScatterToSequenceRegion
from pipesim.ops.expert_parallel import Combine, Dispatch
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.matmul import Linear
from pipesim.ops.routing import RouterLinear
from pipesim.ops.tensors import Spec

_ALIGNMENT = 16
"""A weight's sizes must be multiples of this. Other layers stay in 16 bits."""


class Fp8(NamedTuple):
    dtype: str
    """Of the matmul kernels."""
    recipe: str
    is_transformer_engine: bool
    """It casts the weights once a step, and saves the quantized input. torchao casts them in
    every pass, and saves the input as it came."""
    is_fused: bool
    """Whether a cast is one kernel, and not a chain of PyTorch's."""
    copies: int
    """2 where the gradients' matmuls need a transposed copy, or one with scales of its own."""
    is_deepseeks: bool
    """Its own framework also sends tokens to their experts, and saves a gate's inputs, in fp8."""

    @classmethod
    def of(cls, job: Job, device: Device, profile: Profile) -> Self | None:
        if (dtype := job.model.quantized) is None:
            return None
        recipe = job.runtime.fp8_recipe or "tensorwise"
        # Tensor cores with scales for blocks are also the first to read fp8 in either order.
        is_reusable = recipe == "tensorwise" and "mxfp8" in device.fp8_recipes
        return cls(
            dtype if recipe == "tensorwise" or dtype != "fp8" else SCALED_FP8,
            recipe,
            profile.casts_weights_once or not job.trains,
            profile.casts_weights_once or job.runtime.compile or not profile.is_eager,
            1 if is_reusable or not job.trains else 2,
            recipe == "blockwise" and job.framework.is_ideal,
        )

    def cast(self, tensor: Spec) -> list[Kernel]:
        """Scales for a whole tensor or its rows need a pass of their own, to find the amax."""
        written = self.copies * tensor.elements / tensor.size_bytes
        if not self.is_fused:  # abs and max; then widen, scale, clamp and narrow
            amax = memory_bound("elementwise", tensor, 2) + memory_bound("reduction", tensor, 1)
            return amax + memory_bound("elementwise", tensor, 3, 4, 4, 2 + written)
        casting = memory_bound("elementwise", tensor, 1 + written)
        if self.recipe in ("tensorwise", "rowwise"):
            return memory_bound("elementwise", tensor, 1) + casting
        # The scales are then laid out as the tensor cores read them.
        return casting + memory_bound("elementwise", tensor, 1 / 16)

    @property
    def casts_before_gather(self) -> bool:
        """Whether sequence parallelism gathers in fp8. With a scale for each row, it cannot."""
        return self.recipe != "rowwise"


def is_quantized(graph: Graph, layer: Layer) -> bool:
    """A transformer's embedding and head stay in 16 bits."""
    if layer.is_block or any(node.op.kind is Attention for node in layer.body.nodes):
        return True
    return not any(each.is_block for each in graph.layers)


def gathered_share(job: Job, graph: Graph) -> float:
    """ZeRO gathers matrices in fp8, unless their scales differ between the two copies."""
    if not job.model.quantized or job.runtime.fp8_recipe in ("rowwise", "mxfp8"):
        return 1.0
    names = {name for layer in graph.layers if is_quantized(graph, layer) for name in layer.weights}
    specs = (graph.weights[name].spec for name in names)
    spared_bytes = sum(spec.size_bytes - spec.elements for spec in specs if len(spec.shape) > 1)
    return 1 - spared_bytes / max(1, sum(each.spec.size_bytes for each in graph.weights.values()))


def in_fp8(site: Site, work: Work, fp8: Fp8) -> Work:
    op = site.op
    if _is_linear(op):
        is_aligned = not any(size % _ALIGNMENT for size in site.operands[1].shape[-2:])
        return _linear(site, work, fp8) if is_aligned else work
    if fp8.is_deepseeks and isinstance(op, Dispatch):  # the results come back in 16 bits
        return work._replace(forward=_sent_in_fp8(work.forward, site.output))
    if fp8.is_deepseeks and isinstance(op, Combine):
        return work._replace(input_grad=_sent_in_fp8(work.input_grad, site.output))
    if not fp8.casts_before_gather:
        return work
    if isinstance(op, GatherFromSequenceRegion) and all(map(_is_linear, site.readers)):
        return work._replace(forward=_sent_in_fp8(work.forward, site.output))
    # With scales for blocks, a gradient has two copies, and gathering both saves nothing.
    is_after_linear = isinstance(op, ReduceScatterToSequenceRegion) and _is_linear(site.source)
    if is_after_linear and fp8.recipe == "tensorwise":
        return work._replace(input_grad=_sent_in_fp8(work.input_grad, site.output))
    return work


def as_saved(body: Body, specs: Mapping[str, Spec], fp8: Fp8 | None) -> Mapping[str, Spec]:
    """The body's tensors, each in the format in which it would wait for the backward pass."""
    if not (fp8 and fp8.is_deepseeks):
        return specs
    halves = (node.name for node in body.nodes if node.name.endswith((".gate", ".up")))
    return {**specs, **{name: Spec(specs[name].shape, "uint8") for name in halves}}


def _is_linear(op: Op | None) -> bool:
    return isinstance(op, Linear | GroupedLinear) and not isinstance(op, RouterLinear)


def _sent_in_fp8(collectives: Sequence[Kernel], tensor: Spec) -> list[Kernel]:
    share = tensor.elements / tensor.size_bytes
    return [each._replace(moved_bytes=each.moved_bytes * share) for each in collectives]


def _linear(site: Site, work: Work, fp8: Fp8) -> Work:
    x, weight = site.operands[:2]
    forward, input_grad, weight_grad = (
        [quantized_matmul(k, fp8.dtype) if k.kind.startswith("matmul") else k for k in kernels]
        for kernels in work[:3]
    )
    # Under sequence parallelism, a rank casts its own tokens and then gathers the others'.
    own_x = _own_tokens(x, site.source, GatherFromSequenceRegion)
    reader = site.readers[0] if site.readers else None
    own_gradient = _own_tokens(site.output, reader, ReduceScatterToSequenceRegion)
    forward += fp8.cast(own_x if fp8.casts_before_gather else x)
    backward = input_grad if any(site.of_inputs) else weight_grad
    backward += fp8.cast(own_gradient if fp8.casts_before_gather else site.output)
    if fp8.is_transformer_engine and isinstance(site.op, GroupedLinear):
        each_expert = per_expert(weight.shape[0]) * len(fp8.cast(x))
        forward += each_expert
        backward += each_expert
    saved = work.saved
    if not fp8.is_transformer_engine:
        forward += fp8.cast(weight)
        weight_grad += fp8._replace(copies=1).cast(x)
    elif not (site.source and site.source.kind is Attention):  # attention saves it anyway
        saved = Saved(extra_bytes=own_x.elements)
    return work._replace(
        forward=forward,
        input_grad=input_grad,
        weight_grad=weight_grad,
        saved=saved,
        forward_scratch_bytes=work.forward_scratch_bytes + x.elements,
        backward_scratch_bytes=work.backward_scratch_bytes + fp8.copies * site.output.elements,
    )


def _own_tokens(
    tensor: Spec,
    neighbour: Op | None,
    boundary: type[GatherFromSequenceRegion | ReduceScatterToSequenceRegion],
) -> Spec:
    ranks = neighbour.ranks if isinstance(neighbour, boundary) else 1
    return tensor.reshaped(tensor.elements // ranks)
