"""Kernel profiles: what each framework fuses, what it saves, and how slow its host code is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipesim.cost.kernel_rules import fused
from pipesim.cost.kernel_rules.unfused_attention import Softmax
from pipesim.cost.kernel_rules.work import Rule
from pipesim.hardware.device import Device
from pipesim.hardware.tuning import fitted
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.ops.attention import Attention
from pipesim.ops.base import Op
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.norms import RmsNorm
from pipesim.ops.rotary import Rotary


class Overheads(NamedTuple):
    """A profile's fitted constants. The defaults are those of an ideal runtime."""

    forward_dispatch: float = 1.0
    """Host time for each kernel of a forward pass, in bare launches."""
    backward_dispatch: float = 1.0
    """The same for a backward pass."""
    hooked_dispatch: float = 1.0
    """The forward's, where hooks intercept every saved tensor."""
    opening_launches: float = 0.0
    """What the host does before a pass over a stage's blocks gets going, in bare launches."""
    collective_launches: float = 0.0
    """What the host spends in `torch.distributed` on each of a layer's collectives."""
    expert_launches: float = 0.0
    """What the host spends on each further expert of a grouped matmul or cast, in bare launches."""
    sync_launches: float = 0.0
    """How long the device idles once the host has read the experts' counts, in bare launches."""
    exchange_s: float = 0.0
    """What a pipeline transfer that does not overlap costs in synchronising."""
    loss_s: float = 0.0
    """How long a trainer stops the device to fetch a micro-batch's targets and report its loss."""
    tensor_overlap_cost: float = 0.0
    """The share of overlapped tensor traffic's time that compute loses all the same."""
    data_overlap_cost: float = 0.0
    """The same for other traffic, such as the replicas' at the ends of a step."""
    zero_overlap_cost: float = 0.0
    """The same for the collectives of each layer under ZeRO, of their time on the node's link."""


@dataclass(frozen=True)
class Profile:
    name: str
    rules: Mapping[type[Op], Rule] = field(default_factory=dict)
    """By `Op.kind`. An operator without one runs fully fused."""
    overheads: Overheads = field(default_factory=Overheads)
    vocab_multiple: int = 1
    merges_projections: bool = False
    """Matmuls of one input are one matmul: queries with keys and values, gate with up."""
    softmax: Softmax = "fused"
    """In unfused attention."""
    fuses_accumulation: bool = True
    """Megatron's `gradient_accumulation_fusion`: the matmul adds to the micro-batches' sum."""
    fp32_gradients: bool = False
    """For bf16 weights."""
    copies_to_main_grad: bool = False
    """The optimizer copies 16-bit gradients to an fp32 `main_grad`, then unscales and clips it."""
    frees_gradients: bool = False
    """As after `zero_grad(set_to_none=True)`: gradients exist only from the first backward."""
    buckets_gradients: bool = False
    """Replicas all-reduce a lasting copy of the gradients, as `DistributedDataParallel` does."""
    scatters_gradients: bool = True
    """Under ZeRO 1 and 2. Otherwise replicas all-reduce them, and each keeps its share."""
    hides_backward_collectives: bool = False
    """Even without `overlap`, a sharded matmul's backward runs beside its collectives."""
    non_reentrant_checkpoint: bool = False
    """PyTorch's `use_reentrant=False`: its hooks are slow on the host, but it stops early."""
    holds_sent_outputs: bool = False
    """A stage's inputs and outputs stay allocated until its backward pass."""
    buffers_every_micro_batch: bool = False
    """A pipeline stage allocates all of a step's receive buffers once, and never frees them."""
    loss_chunks: int = 1
    """The head and the cross-entropy run on this many slices of the tokens, one after another."""
    stops_for_loss: bool = False
    """The trainer synchronises with the device to report each micro-batch's loss."""
    casts_weights_once: bool = False
    """In fp8, as Transformer Engine does. Otherwise the casts are torchao's."""
    placeholder_gradients: bool = False
    """For each shape of matrix, a 16-bit stand-in for its gradient stays allocated."""
    gathers_inputs_again: bool = True
    """Under sequence parallelism, a matmul keeps only its shard of the tokens for backward."""
    uses_stock_kernels: bool = False
    """Matmuls and attention are those that PyTorch picks, and not the chip vendor's tuned ones."""
    flash: str = "flash"
    """The generation of kernel that `runtime.attention: flash` gets."""
    pads_heads: bool = True
    """Fused attention takes any head width. Transformer Engine runs odd ones unfused."""
    copies_gathered_weights: bool = False
    """FSDP gathers a layer's weights into one buffer, and copies each out of it."""
    keeps_only_matmuls: bool = False
    """Under `recompute: selective`, all but the matmuls runs again, as JAX's policies have it."""
    is_torch_compiled: bool = False
    """Blocks run as generated code, without Python's modules and hooks."""

    @property
    def is_eager(self) -> bool:
        """Whether autograd runs it an operator at a time, as opposed to a compiled graph."""
        return self.name != COMPILED.name


COMPILED = Profile("compiled")
_XLA = replace(
    COMPILED,
    rules=fused.POINTWISE,
    merges_projections=True,
    gathers_inputs_again=False,
    non_reentrant_checkpoint=True,
    keeps_only_matmuls=True,
)
_COMPILERS = {"tpu": _XLA, "ipu": COMPILED}
_FUSED_BY_INDUCTOR = (RmsNorm, Rotary, Attention, CrossEntropy)
"""Eager code has chains of kernels for these."""
_LOSS_CHUNKS = 8
"""The default of torchtune's chunked loss."""


def profile_for(job: Job, graph: Graph, device: Device) -> Profile:
    """The framework's kernels with their fitted constants. TPUs and IPUs run compiled graphs."""
    profile = _COMPILERS.get(device.kind) or job.framework.kernels(job, graph, device)
    constants = fitted()["constants"]
    if device.kind == "tpu":
        profile = replace(profile, overheads=Overheads(**constants["xla"]))
    elif profile.is_eager:
        overheads = Overheads(**constants["framework"] | constants.get(profile.name, {}))
        profile = replace(profile, overheads=overheads)
    profile = _with_loss_kernel(profile, job.runtime.cross_entropy)
    if job.runtime.compile and profile.is_eager:
        return _torch_compiled(profile, job.runtime.cross_entropy)
    return profile


def _torch_compiled(profile: Profile, cross_entropy: str) -> Profile:
    """Inductor makes one kernel of each chain between matmuls. It leaves a custom loss alone."""
    rules = {op: rule for op, rule in profile.rules.items() if op not in _FUSED_BY_INDUCTOR}
    if cross_entropy == "fused":
        rules[CrossEntropy] = profile.rules[CrossEntropy]
    return replace(profile, rules=rules | fused.POINTWISE, softmax="fused", is_torch_compiled=True)


def _with_loss_kernel(profile: Profile, cross_entropy: str) -> Profile:
    rules = dict(profile.rules)
    if cross_entropy != "fused":
        rules.setdefault(CrossEntropy, fused.cross_entropy)
    elif profile.is_eager:
        rules[CrossEntropy] = fused.cross_entropy_in_place
    chunks = _LOSS_CHUNKS if cross_entropy == "chunked" else 1
    return replace(profile, rules=rules, loss_chunks=chunks)
