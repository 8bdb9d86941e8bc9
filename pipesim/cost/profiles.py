"""Kernel profiles: what each framework fuses, what it keeps, and how slow its host code is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipesim.cost import eager, fused
from pipesim.cost.scores import Softmax
from pipesim.cost.work import Rule
from pipesim.hardware.device import Device
from pipesim.hardware.tuning import fitted
from pipesim.model.families import FAMILIES, Family
from pipesim.model.graph import Graph
from pipesim.ops.activations import ACTIVATIONS, Dropout, GeluTanh
from pipesim.ops.attention import Attention
from pipesim.ops.base import Op
from pipesim.ops.combining import Multiply
from pipesim.ops.embeddings import Embedding, Rotary
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.norms import RmsNorm
from pipesim.scenario.runtime import Runtime


class Overheads(NamedTuple):
    """A profile's fitted constants. The defaults are those of an ideal runtime."""

    forward_dispatch: float = 1.0
    """Host time for each kernel of a forward pass, in bare launches."""
    backward_dispatch: float = 1.0
    hooked_dispatch: float = 1.0
    """The forward's, where hooks intercept every kept tensor."""
    opening_launches: float = 0.0
    """What the host does before a pass over a stage's blocks gets going, in bare launches."""
    collective_launches: float = 0.0
    """What the host spends on each tensor-parallel collective beyond launching it."""
    exchange_s: float = 0.0
    """What a pipeline transfer that does not overlap costs in synchronising."""
    loss_s: float = 0.0
    """How long a trainer stops the device to fetch a micro-batch's targets and report its loss."""
    tensor_overlap_cost: float = 0.0
    data_overlap_cost: float = 0.0
    """The share of overlapped traffic's time that compute loses all the same."""
    straggle: float = 0.0
    """Relative deviation between the speeds of nodes."""


@dataclass(frozen=True)
class Profile:
    name: str
    rules: Mapping[type[Op], Rule] = field(default_factory=dict)
    """By exact operator type. An operator without one runs fully fused."""
    overheads: Overheads = field(default_factory=Overheads)
    vocab_multiple: int = 1
    merges_projections: bool = False
    """Products of one input are one product: queries with keys and values, gate with up."""
    softmax: Softmax = "fused"
    """In unfused attention."""
    fuses_accumulation: bool = True
    """A product adds its weight gradient straight to the sum over micro-batches."""
    fp32_gradients: bool = False
    """For bf16 weights."""
    widens_gradients: bool = False
    """The optimizer takes an fp32 copy of 16-bit gradients, and goes over it step by step."""
    frees_gradients: bool = False
    """Gradients exist only from a step's first backward pass."""
    buckets_gradients: bool = False
    """Replicas all-reduce a lasting copy of the gradients, as `DistributedDataParallel` does."""
    scatters_gradients: bool = True
    """Under ZeRO 1 and 2. Otherwise replicas all-reduce them, and each keeps its share."""
    hides_backward_collectives: bool = False
    """Even without `overlap`, a sharded product's backward runs beside its collectives."""
    recomputes_by_hooks: bool = False
    """That is slow on the host, but ends as soon as the last kept tensor is there."""
    holds_sent_outputs: bool = False
    buffers_every_micro_batch: bool = False
    """A pipeline stage allocates all of a step's receive buffers once, and never frees them."""
    loss_chunks: int = 1
    """The head and the cross-entropy run on this many slices of the tokens, one after another."""
    stops_for_loss: bool = False
    placeholder_gradients: bool = False
    """For each shape of matrix, a 16-bit stand-in for its gradient stays allocated."""

    @property
    def is_eager(self) -> bool:
        """Whether autograd runs it an operator at a time, as opposed to a compiled graph."""
        return self.name != _COMPILED.name


_COMPILED = Profile("compiled")
_PYTORCH = Profile(
    "pytorch",
    {Embedding: eager.embedding, CrossEntropy: eager.cross_entropy},
    softmax="stepwise",
    fuses_accumulation=False,
    frees_gradients=True,
    buckets_gradients=True,
    recomputes_by_hooks=True,
    holds_sent_outputs=True,
    buffers_every_micro_batch=True,
)
_MEGATRON = Profile(
    "megatron",
    {
        **{type(op): fused.activation for op in ACTIVATIONS.values()},
        Multiply: fused.gate,
        Dropout: fused.dropout,
        CrossEntropy: fused.cross_entropy,
        Embedding: eager.embedding,
        Rotary: eager.rotary,
        Attention: eager.packed_attention,
    },
    vocab_multiple=128,
    merges_projections=True,
    softmax="megatron",
    fp32_gradients=True,
    widens_gradients=True,
    hides_backward_collectives=True,
    stops_for_loss=True,
)
_TRANSFORMER_ENGINE = replace(
    _MEGATRON,
    rules={op: rule for op, rule in _MEGATRON.rules.items() if op is not Rotary},
    placeholder_gradients=True,
)
_PADDLE = replace(
    _MEGATRON,
    name="paddle",
    fp32_gradients=False,
    fuses_accumulation=False,
    hides_backward_collectives=False,
)
_DEEPSPEED = replace(_PADDLE, name="deepspeed", scatters_gradients=False)
_BY_FRAMEWORK = {
    "pytorch": _PYTORCH,
    "megatron": _MEGATRON,
    "deepspeed": _DEEPSPEED,
    "paddle": _PADDLE,
}
_LOSS_CHUNKS = 8
"""The default of torchtune's chunked loss."""


def profile_for(runtime: Runtime, graph: Graph, device: Device) -> Profile:
    profile = _BY_FRAMEWORK.get(running_framework(runtime, graph, device), _COMPILED)
    if profile is _PYTORCH and graph.transformer:
        profile = _hugging_face(FAMILIES[graph.transformer.family])
    if profile is _MEGATRON and device.transformer_engine:
        profile = _TRANSFORMER_ENGINE
    if profile.is_eager:
        constants = fitted()["constants"]
        overheads = Overheads(**constants["framework"] | constants.get(profile.name, {}))
        profile = replace(profile, overheads=overheads)
    return _with_loss_kernel(profile, runtime.cross_entropy)


def running_framework(runtime: Runtime, graph: Graph, device: Device) -> str:
    """Whose kernels run. A GPU job that names no framework gets the best one for its model."""
    if device.kind in ("tpu", "ipu"):
        return _COMPILED.name
    if device.kind == "gpu" and runtime.framework not in _BY_FRAMEWORK:
        return "megatron" if graph.transformer else "pytorch"
    return runtime.framework


def _with_loss_kernel(profile: Profile, cross_entropy: str) -> Profile:
    rules = dict(profile.rules)
    if cross_entropy != "fused":
        rules.setdefault(CrossEntropy, fused.cross_entropy)
    elif profile.is_eager:
        rules[CrossEntropy] = fused.cross_entropy_in_place
    chunks = _LOSS_CHUNKS if cross_entropy == "chunked" else 1
    return replace(profile, rules=rules, loss_chunks=chunks)


def _hugging_face(family: Family) -> Profile:
    rules: dict[type[Op], Rule] = {
        **_PYTORCH.rules,
        RmsNorm: eager.rms_norm,
        GeluTanh: eager.gelu_tanh,
        Rotary: eager.rotary,
        Attention: eager.packed_attention,
        CrossEntropy: eager.cross_entropy if family.is_encoder else eager.widened_cross_entropy,
    }
    # The rotary families follow Llama's code.
    return replace(_PYTORCH, rules=rules, softmax="widened" if family.rotary else "stepwise")
