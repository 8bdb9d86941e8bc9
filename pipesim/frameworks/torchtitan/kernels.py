"""The kernels of torchtitan's own models."""

from pipesim.cost.kernel_rules import eager
from pipesim.cost.profiles import Profile
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.ops.embeddings import Embedding
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.rotary import Rotary

_EAGER = Profile(
    "torchtitan",
    {Embedding: eager.embedding, Rotary: eager.rotary, CrossEntropy: eager.widened_cross_entropy},
    softmax="widened",
    fuses_accumulation=False,
    fp32_gradients=True,
    frees_gradients=True,
    copies_gathered_weights=True,
    gathers_inputs_again=False,
    uses_sdpa=True,
    non_reentrant_checkpoint=True,
    holds_sent_outputs=True,
    buffers_every_micro_batch=True,
)


def kernels(job: Job, graph: Graph, device: Device) -> Profile:
    return _EAGER
